"""A table as plain text cells, which each format escapes in its own way."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean, stdev
from typing import Self

NONE = "–"


class _Text(str):
    """Text that carries a fact beside it. A format that has no use for the fact takes it as any other text."""

    def __new__(cls, text: str, *_: object) -> Self:
        return super().__new__(cls, text)


class Number(_Text):
    """A cell's text, with the value that it sorts by."""

    def __init__(self, text: str, value: float) -> None:
        self.value = value


class Accuracy(Number):
    """A number of which the highest in its column is the best."""


class Linked(_Text):
    """A cell's text, with the address that it leads to."""

    def __init__(self, text: str, address: str) -> None:
        self.address = address


class Shortened(_Text):
    """A name whose options stand in other columns. It can still be renamed by its whole form."""

    def __init__(self, text: str, whole: str) -> None:
        self.whole = whole


class ColumnNote(_Text):
    """A note that explains one column, and is left out with it."""

    def __init__(self, text: str, column: str) -> None:
        self.column = column


class Qualifier(ColumnNote):
    """The heading of a column that tells apart rows of one name, and so is shown wherever that name's column is."""


class Grouped(str):
    """A column's heading under one that spans several, such as Clean under Best. As plain text it has both."""

    def __new__(cls, group: str, name: str) -> Self:
        return super().__new__(cls, f"{group} {name}")

    def __init__(self, group: str, name: str) -> None:
        self.group = group
        self.name = name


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
    blocks: Sequence[Hashable] = ()
    """For each row, what it shares with the neighbours that it competes with. Without any, all rows are one block."""
    context: Sequence[str] = ()
    """The columns that only describe a row. One that is the same in every row can become a note."""

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[index], Number) for row in self.rows) for index in range(len(self.columns))]

    @property
    def row_blocks(self) -> list[list[int]]:
        numbers = range(len(self.rows))
        return [list(block) for _, block in groupby(numbers, lambda row: self.blocks[row] if self.blocks else None)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper line of headings, each with its number of columns. It is empty if no column is in a group."""
        spans = [(group, len(list(columns))) for group, columns in groupby(self.columns, _group)]
        return spans if any(group for group, _ in spans) else []

    @property
    def headings(self) -> list[str]:
        """The line under `spans`."""
        return [column.name if isinstance(column, Grouped) else column for column in self.columns]

    def best_cells(self) -> set[tuple[int, int]]:
        """The row and the column of the highest accuracy in each column of each block."""
        best = set()
        for block in self.row_blocks if self.rivals else ():
            for column in range(len(self.columns)):
                cells = {row: self.rows[row][column] for row in block if self.rivals[row]}
                values = {row: cell.value for row, cell in cells.items() if isinstance(cell, Accuracy)}
                if len(values) > 1:
                    best |= {(row, column) for row, value in values.items() if value == max(values.values())}
        return best

    def with_columns(self, wanted: Sequence[str]) -> "Table":
        """Those of `wanted` that it has, in that order within each group. If it has none, it stays as it is."""
        keys = [column_keys(column) for column in self.columns]
        found = (place for key in map(column_key, wanted) for place in range(len(keys)) if key in keys[place])
        places = list(dict.fromkeys(found))
        if not places:
            return self
        groups = ["", *map(_group, self.columns)]
        places.sort(key=lambda place: groups.index(_group(self.columns[place])))
        return self._with_places(places)

    def _with_places(self, places: Sequence[int]) -> "Table":
        rows = [[row[place] for place in places] for row in self.rows]
        columns = [self.columns[place] for place in places]
        notes = [note for note in self.notes if not isinstance(note, ColumnNote) or note.column in columns]
        return replace(self, columns=columns, rows=rows, notes=notes)

    def _values(self, place: int) -> set[str]:
        return {row[place] for row in self.rows}

    def without_blank_columns(self) -> "Table":
        places = [place for place in range(len(self.columns)) if not self._values(place) <= {NONE, ""}]
        return self._with_places(places) if places else self

    def with_context_as_a_note(self) -> "Table":
        places = range(len(self.columns))
        constant = [place for place in places if self.columns[place] in self.context and len(self._values(place)) == 1]
        if not constant or len(self.rows) < 2:
            return self
        note = " ".join(f"{self.columns[place]}: {self.rows[0][place]}." for place in constant)
        narrower = self._with_places([place for place in places if place not in constant])
        return replace(narrower, notes=[note, *narrower.notes])

    def renamed(self, names: Mapping[str, str]) -> "Table":
        rows = [[cell if isinstance(cell, Number) else renamed(cell, names) for cell in row] for row in self.rows]
        columns = [renamed(column, names) for column in self.columns]
        return replace(self, columns=columns, rows=rows, context=[renamed(column, names) for column in self.context])


def _group(column: str) -> str:
    return column.group if isinstance(column, Grouped) else ""


def column_key(column: str) -> str:
    """The same for `L∞` and `linf`, and for `Best known` and `best-known`."""
    return re.sub(r"[\s_-]", "", column.lower().replace("∞", "inf"))


def column_keys(column: str) -> set[str]:
    """Every key by which --columns picks this column."""
    names = [column]
    if isinstance(column, Grouped):
        names.append(column.name)
    if isinstance(column, Qualifier):
        names.append(column.column)
    return set(map(column_key, names))


def renamed(text: str, names: Mapping[str, str]) -> str:
    """A name is replaced where it is the whole text, or stands before a bracket. So a row keeps its flags."""
    if isinstance(text, Shortened) and text.whole in names:
        return names[text.whole]
    for old in sorted(names, key=len, reverse=True):
        if text == old or text.startswith(f"{old} ("):
            new = names[old] + text.removeprefix(old)
            return Linked(new, text.address) if isinstance(text, Linked) else new
    if isinstance(text, Grouped):
        return Grouped(renamed(text.group, names), renamed(text.name, names))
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
