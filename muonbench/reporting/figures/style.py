"""What the figures share."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Figures = Iterator[tuple[str, str, Figure]]
"""Each with its file name and its caption."""

MAX_PANELS = 24
STYLE: Any = {
    "text.parse_math": False,  # A name may hold a dollar sign.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.framealpha": 0.6,
}
_OWN = {"Muon": "#0072b2", "SGD": "#d55e00", "AdamW": "#009e73", "SAM": "#cc79a7"}
_OTHERS = ("#e69f00", "#56b4e9", "#000000", "#7f7f7f", "#8c564b", "#9467bd", "#bcbd22", "#17becf")


def colours(labels: Iterable[str]) -> dict[str, str]:
    """An optimizer has the same colour in every figure."""
    others = cycle(_OTHERS)
    return {label: _OWN.get(label) or next(others) for label in sorted(set(labels))}


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((1 + 3.4 * columns, 2.9 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(axes: Axes, handles: dict[str, Any]) -> None:
    if 0 < len(handles) <= 12:
        # The space keeps a name that starts with an underscore, which matplotlib would drop.
        axes.legend(handles.values(), [f" {name}" for name in handles], fontsize=8)
