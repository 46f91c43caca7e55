"""How the figures look, and how they become files."""

import io
import warnings
from collections.abc import Iterable
from itertools import cycle, product
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from muonbench.errors import printable

COLUMN_INCHES = 3.3
PAGE_INCHES = 6.75
"""Figures are drawn at their printed size: one column of a paper, or the width of its page."""
SCREEN_DPI = 220
STYLE: Any = {
    "text.parse_math": False,  # A name may hold a dollar sign.
    "font.size": 8,
    "axes.titlesize": 7,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "muonbench",
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's, which readers with any common colour blindness can tell apart."""
_MARKERS = "os^DvPX<>*h"
_DASHES = ("-", "--", ":", "-.")
_BUILT_IN = ("Muon", "SGD", "AdamW", "SAM")

SIGNATURE = r"muonbench figure|tEXtSoftware\x00Matplotlib(?! version)"
"""matplotlib itself adds its version, so a PNG file that names only the library is an earlier figure of ours too."""
_METADATA = {
    "png": {"Software": "muonbench figure"},
    "pdf": {"Creator": "muonbench figure", "CreationDate": None},
    "svg": {"Creator": "muonbench figure", "Date": None},
}


class Look(NamedTuple):
    color: str
    marker: str
    linestyle: str


def looks(labels: Iterable[str]) -> dict[str, Look]:
    """An optimizer has the same colour in every figure. When the colours run out, the dashes change."""
    names = sorted(set(labels))
    pairs = zip(product(_DASHES, _COLOURS), cycle(_MARKERS))
    every = [Look(colour, marker, dash) for (dash, colour), marker in pairs]
    reserved = {name: every[_BUILT_IN.index(name)] for name in names if name in _BUILT_IN}
    others = cycle(look for look in every if look not in reserved.values())
    return {name: reserved.get(name) or next(others) for name in names}


class StyledFigure(Figure):
    """A notebook shows it whether or not pyplot has been loaded. Build it within `matplotlib.rc_context(STYLE)`."""

    def content(self, form: str = "png", dpi: int = 150) -> bytes:
        for text in self.findobj(Text):
            text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
        file = io.BytesIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A name in another script still draws, as boxes.
            self.savefig(file, format=form, dpi=dpi, metadata=_METADATA[form])
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.content(dpi=130)
