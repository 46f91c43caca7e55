"""A plot is described once, and laid out either as one figure for print or as one figure a panel for a page."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from muonbench.reporting.figures.style import COLUMN_INCHES, PAGE_INCHES, STYLE, Look, StyledFigure, looks
from muonbench.reporting.table import renamed

_MOST_PANELS = 24
_MOST_LEGEND_ENTRIES = 24
_PANEL_HEIGHT = 2.3
"""In inches."""

Series = Callable[[Axes, Look], Any]
"""Draws one method, and returns the artist that stands for it in the legend."""


@dataclass
class Panel:
    title: str
    x_label: str
    y_label: str
    """A metric's name comes first and the rest in brackets, so that --rename finds the name."""
    series: Mapping[str, Series]
    finish: Callable[[Axes], object] | None = None
    """Sets limits and ticks once the series are drawn."""


@dataclass
class Plot:
    name: str
    """The name of its file."""
    description: str
    panels: list[Panel]
    columns: int = 3
    other_series: Iterable[str] = ()
    """Those of related plots, so that a method has one look in them all."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What to show in place of a method's or a metric's name."""
    always_legend: bool = False

    @property
    def _series(self) -> list[str]:
        return list(dict.fromkeys(name for panel in self.panels for name in panel.series))

    @property
    def _titles_differ(self) -> bool:
        return len({panel.title for panel in self.panels}) > 1

    @property
    def caption(self) -> str:
        """It holds what the panels share, which would only be repeated in their titles or in a legend."""
        shared = [renamed(self._series[0], self.names)] if len(self._series) == 1 else []
        if self.panels[0].title and not self._titles_differ:
            shared.append(self.panels[0].title)
        sentences = [self.description]
        if shared:
            sentences.append(f"Shown: {'; '.join(shared)}.")
        if len(self.panels) > _MOST_PANELS:
            sentences.append(f"These are the first {_MOST_PANELS} of {len(self.panels)} panels.")
        return " ".join(sentences)

    def figure(self) -> StyledFigure:
        return self._draw(self.panels[:_MOST_PANELS])

    def parts(self) -> list[StyledFigure]:
        """A page arranges these to suit its width."""
        return [self._draw([panel]) for panel in self.panels[:_MOST_PANELS]]

    @matplotlib.rc_context(STYLE)
    def _draw(self, panels: Sequence[Panel]) -> StyledFigure:
        columns = min(self.columns, len(panels))
        rows = math.ceil(len(panels) / columns)
        width = COLUMN_INCHES if columns == 1 else PAGE_INCHES
        figure = StyledFigure((width, _PANEL_HEIGHT * rows), layout="constrained")
        palette = looks([*self._series, *self.other_series])
        handles: dict[str, Any] = {}
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            handles |= {name: draw(axes, palette[name]) for name, draw in panel.series.items()}
            axes.set(xlabel=renamed(panel.x_label, self.names), ylabel=renamed(panel.y_label, self.names))
            if self._titles_differ:
                axes.set_title(fill(panel.title, 32 if columns > 2 else 50, max_lines=3))
            if panel.finish:
                panel.finish(axes)
        if (len(self._series) > 1 or self.always_legend) and len(handles) <= _MOST_LEGEND_ENTRIES:
            self._add_legend(figure, dict(sorted(handles.items())))
        return figure

    def _add_legend(self, figure: StyledFigure, handles: Mapping[str, Any]) -> None:
        """One for all panels, under them, where it can't cover any data."""
        characters = int(18 * figure.get_figwidth())
        # The space keeps a name that starts with an underscore, which matplotlib would drop.
        texts = [fill(f" {renamed(name, self.names)}", characters - 11, max_lines=3) for name in handles]
        fits_one_line = sum(6 + len(text) for text in texts) <= characters
        columns = len(texts) if fits_one_line else max(1, characters // (7 + max(map(len, texts))))
        spacing = {"columnspacing": 0.9, "handlelength": 1.6, "handletextpad": 0.1}
        figure.legend(handles.values(), texts, loc="outside lower center", ncols=columns, frameon=False, **spacing)
        lines = sum(1 + text.count("\n") for text in texts)
        figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(lines / columns))
