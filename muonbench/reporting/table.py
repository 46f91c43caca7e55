"""A table as plain text cells, which each format escapes in its own way."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

NONE = "–"


class Number(str):
    """A cell's text, with the value that it sorts by."""

    value: float

    def __new__(cls, text: str, value: float) -> "Number":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


class Accuracy(Number):
    """A number of which the highest in its column is the best."""


class Linked(str):
    """A cell's text, with the address that it leads to."""

    address: str

    def __new__(cls, text: str, address: str) -> "Linked":
        cell = super().__new__(cls, text)
        cell.address = address
        return cell


class ColumnNote(str):
    """A note that explains one column, and is left out with it."""

    column: str

    def __new__(cls, text: str, column: str) -> "ColumnNote":
        note = super().__new__(cls, text)
        note.column = column
        return note


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    rivals: list[bool] = field(default_factory=list)
    """Which rows compete for the best accuracy of a column. An unreliable one does not."""
    kind: str = "table"
    answers: list[int] = field(default_factory=list)
    """The rows that a reader looks for first."""

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[index], Number) for row in self.rows) for index in range(len(self.columns))]

    def best_cells(self) -> set[tuple[int, int]]:
        """Rows and columns."""
        best = set()
        for column in range(len(self.columns)):
            cells = {row: self.rows[row][column] for row, competes in enumerate(self.rivals) if competes}
            values = {row: cell.value for row, cell in cells.items() if isinstance(cell, Accuracy)}
            best |= {
                (row, column) for row, value in values.items() if len(values) > 1 and value == max(values.values())
            }
        return best

    def with_columns(self, wanted: Sequence[str]) -> "Table":
        """Those of `wanted` that it has, in that order. If it has none, it stays as it is."""
        keys = [column_key(column) for column in self.columns]
        places = [keys.index(key) for key in map(column_key, wanted) if key in keys]
        if not places:
            return self
        rows = [[row[place] for place in places] for row in self.rows]
        columns = [self.columns[place] for place in places]
        notes = [note for note in self.notes if not isinstance(note, ColumnNote) or note.column in columns]
        return replace(self, columns=columns, rows=rows, notes=notes)

    def without_blank_columns(self) -> "Table":
        blank = ([row[place] in (NONE, "") for row in self.rows] for place in range(len(self.columns)))
        return self.with_columns(
            [name for name, own in zip(self.columns, blank, strict=True) if not (own and all(own))]
        )

    def renamed(self, names: Mapping[str, str]) -> "Table":
        rows = [[cell if isinstance(cell, Number) else renamed(cell, names) for cell in row] for row in self.rows]
        return replace(self, columns=[renamed(column, names) for column in self.columns], rows=rows)


def column_key(column: str) -> str:
    """The same for `L∞` and `linf`, and for `Best known` and `best-known`."""
    return re.sub(r"[\s_-]", "", column.lower().replace("∞", "inf"))


def renamed(text: str, names: Mapping[str, str]) -> str:
    """A name is replaced where it is the whole text, or stands before a bracket. So a row keeps its flags."""
    for old in sorted(names, key=len, reverse=True):
        if text == old or text.startswith(f"{old} ("):
            new = names[old] + text.removeprefix(old)
            return Linked(new, text.address) if isinstance(text, Linked) else new
    return text


def whole(count: int) -> Number:
    return Number(str(count), count)


def percent(share: float) -> Number:
    return Accuracy(f"{100 * share:.2f}", share)


def mean_and_spread(shares: Sequence[float]) -> str:
    if len(shares) < 2:
        return percent(shares[0]) if shares else NONE
    return Accuracy(f"{100 * fmean(shares):.2f} ± {100 * stdev(shares):.2f}", fmean(shares))


def duration(seconds: float) -> Number:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return Number(f"{minutes // 60} h {minutes % 60:02d} min", seconds)
    return Number(f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.0f} s", seconds)


def yes_no(flag: bool) -> str:
    return "yes" if flag else "no"
