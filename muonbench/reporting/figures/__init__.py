"""The figures of a report. Each is drawn only where the sources have its data."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.text import Text

from muonbench.errors import printable
from muonbench.reporting.figures import accuracy, counterexamples, curves, tuning
from muonbench.reporting.figures.style import STYLE, Figures
from muonbench.reporting.report import Report


class Drawn(NamedTuple):
    name: str
    caption: str
    content: bytes
    inches: float
    """Its width, which is the one at which its text has the intended size."""


SIGNATURE = r"muonbench figure|tEXtSoftware\x00Matplotlib(?! version)"
"""matplotlib itself adds its version, so a PNG file that names only the library is an earlier figure of ours too."""
_METADATA = {
    "png": {"Software": "muonbench figure"},
    "pdf": {"Creator": "muonbench figure", "CreationDate": None},
    "svg": {"Creator": "muonbench figure", "Date": None},
}


def draw_all(report: Report, form: str = "png", only: Sequence[Callable[[Report], Figures]] = ()) -> list[Drawn]:
    drawn = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A name in another script still draws, as boxes.
        for draw in only or (accuracy.draw, curves.draw, tuning.draw, counterexamples.draw):
            for name, caption, figure in draw(report):
                for text in figure.findobj(Text):
                    text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
                content = io.BytesIO()
                figure.savefig(content, format=form, dpi=150, metadata=_METADATA[form])
                drawn.append(Drawn(name, caption, content.getvalue(), figure.get_figwidth()))
    return drawn
