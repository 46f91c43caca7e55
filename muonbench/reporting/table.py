"""A table as plain text cells, which each format escapes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

NONE = "–"


class Number(str):
    """A cell's text, with the value that it sorts by."""

    value: float

    def __new__(cls, text: str, value: float) -> "Number":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[index], Number) for row in self.rows) for index in range(len(self.columns))]


def whole(count: int) -> Number:
    return Number(str(count), count)


def percent(share: float) -> Number:
    return Number(f"{100 * share:.2f}", share)


def mean_and_spread(shares: Sequence[float]) -> str:
    if len(shares) < 2:
        return percent(shares[0]) if shares else NONE
    return Number(f"{100 * fmean(shares):.2f} ± {100 * stdev(shares):.2f}", fmean(shares))


def duration(seconds: float) -> Number:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return Number(f"{minutes // 60} h {minutes % 60:02d} min", seconds)
    return Number(f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.0f} s", seconds)


def yes_no(flag: bool) -> str:
    return "yes" if flag else "no"
