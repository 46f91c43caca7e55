"""What the figures share. They are drawn at their printed size: one column of a paper, or the width of its page."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from muonbench.reporting.table import renamed

Figures = Iterator[tuple[str, str, Figure]]
"""Each with its file name and its caption."""

MAX_PANELS, MAX_LEGEND = 24, 24
_COLUMN, _PAGE = 3.3, 6.75
"""In inches."""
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
_MARKERS, _DASHES = "os^DvPX<>*h", ("-", "--", ":", "-.")
_OWN = ("Muon", "SGD", "AdamW", "SAM")


class Look(NamedTuple):
    color: str
    marker: str
    linestyle: str


def looks(labels: Iterable[str]) -> dict[str, Look]:
    """An optimizer has the same colour in every figure. When the colours run out, the dashes change."""
    names = sorted(set(labels))
    every = [
        Look(colour, marker, dash)
        for (dash, colour), marker in zip(((d, c) for d in _DASHES for c in _COLOURS), cycle(_MARKERS))
    ]
    own = {name: every[_OWN.index(name)] for name in names if name in _OWN}
    others = cycle(look for look in every if look not in own.values())
    return {name: own.get(name) or next(others) for name in names}


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((_COLUMN if columns == 1 else _PAGE, 2.3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def set_title(axes: Axes, text: str) -> None:
    columns = axes.get_gridspec().ncols  # type: ignore[union-attr]
    axes.set_title(fill(text, 32 if columns > 2 else 50, max_lines=3))


def legend(figure: Figure, handles: Mapping[str, Any], names: Mapping[str, str]) -> None:
    """One for all panels, under them, where it can't cover any data."""
    if not 0 < len(handles) <= MAX_LEGEND:
        return
    room = int(16 * figure.get_figwidth())
    # The space keeps a name that starts with an underscore, which matplotlib would drop.
    texts = [fill(f" {renamed(name, names)}", room - 7, max_lines=3) for name in handles]
    columns = max(1, min(len(texts), room // (7 + max(map(len, texts)))))
    figure.legend(handles.values(), texts, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
    lines = sum(1 + text.count("\n") for text in texts)
    figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(lines / columns))
