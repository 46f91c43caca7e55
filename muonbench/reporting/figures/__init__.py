"""The figures of a report. Each is drawn only where the sources have its data."""

import io
import warnings
from typing import NamedTuple

import matplotlib
from matplotlib.text import Text

from muonbench.errors import printable
from muonbench.reporting.figures import accuracy, counterexamples, curves
from muonbench.reporting.figures.style import STYLE
from muonbench.reporting.report import Report


class Drawn(NamedTuple):
    name: str
    caption: str
    png: bytes


def draw_all(report: Report) -> list[Drawn]:
    drawn = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A name in another script still draws, as boxes.
        for module in (curves, accuracy, counterexamples):
            for name, caption, figure in module.draw(report):
                for text in figure.findobj(Text):
                    text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
                png = io.BytesIO()
                figure.savefig(png, format="png", dpi=110, metadata={"Software": None})
                drawn.append(Drawn(name, caption, png.getvalue()))
    return drawn
