"""Tables for a person at a terminal: aligned and coloured there, and plain text in a pipe or under NO_COLOR."""

import os
import sys

from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from muonbench.errors import printable
from muonbench.reporting.table import Table

_WIDER_THAN_ANY_LINE = 10**4


def _text(text: str, style: str = "") -> Text:
    """A line must not start with two colons, which a CI runner would take for a command."""
    return Text(printable(text).replace("::", ": :"), style)


def print_table(table: Table) -> None:
    plain = not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR"))
    width = None if sys.stdout.isatty() else _WIDER_THAN_ANY_LINE
    console = Console(force_terminal=not plain, color_system=None if plain else "standard", width=width)
    grid = Grid(box=None, pad_edge=False, header_style="dim")
    best = table.best_cells()
    for title, numeric in zip(table.columns, table.numeric, strict=True):
        grid.add_column(_text(title), justify="right" if numeric else "left", overflow="fold")
    for number, row in enumerate(table.rows):
        styles = (
            "bold cyan" if (number, place) in best or number in table.answers else "" for place in range(len(row))
        )
        grid.add_row(*map(_text, row, styles))
    console.print(_text(table.title, "bold"))
    console.print(grid)
    for note in table.notes:
        console.print(_text(note), soft_wrap=True)
