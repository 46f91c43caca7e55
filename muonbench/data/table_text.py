"""From the text of a table to its headings and its rows."""

import csv
import io
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_text

_SEPARATORS = ",;\t|"
_PADDING = f"{_SEPARATORS} \r\n"
_MOST_TITLE_LINES = 100


class Row(NamedTuple):
    line: int
    """The line on which it starts."""
    cells: list[str]


class Cells(NamedTuple):
    headings: list[str] | None
    """None for a table without a header."""
    rows: list[Row]
    title_lines: int
    """The number of lines of a title or of comments above the rows."""


def plain(heading: str) -> str:
    """Without case, spaces or underscores."""
    return re.sub(r"[\W_]", "", heading.lower())


def _rough_cells(line: str) -> list[str]:
    """Before the separator is known. Only a line that has no other is split at its spaces."""
    cells = re.split(f"[{_SEPARATORS}]", line) if set(line) & set(_SEPARATORS) else line.split()
    return [cell.strip().strip('"') for cell in cells]


def _first_line(lines: list[str], files: Collection[str], labels: Collection[str], first_image: int | None) -> int:
    """The place of the header, or of the first row in a table without one. The lines above it are a title.

    `files` and `labels` are the headings that those two columns may have.
    """
    above = lines[: _MOST_TITLE_LINES if first_image is None else first_image]
    filled = [place for place, line in enumerate(above) if line.strip(_PADDING)]
    words = {place: set(map(plain, _rough_cells(above[place]))) for place in filled}
    with_files = [place for place in filled if not words[place].isdisjoint(files)]
    with_labels = [place for place in with_files if not words[place].isdisjoint(labels)]
    wide = [place for place in with_files if len(words[place]) > 2 and set(above[place]) & set(_SEPARATORS)]
    if with_labels or wide:
        return (with_labels or wide)[0]
    if first_image is None:
        uncommented = (place for place in filled if not above[place].startswith("#"))
        return next(uncommented, 0)
    as_wide = [place for place in filled if _is_as_wide(above[place], lines[first_image])]
    just_above = [place for place in filled[-1:] if len(words[place]) > 2 and not words[place].isdisjoint(labels)]
    return next(iter(as_wide or just_above), first_image)


def _is_as_wide(line: str, row: str) -> bool:
    """A spreadsheet pads a title with empty cells, and pandas leaves only the first heading empty."""
    separators = set(row) & set(_SEPARATORS)
    if separators and separators.isdisjoint(line):
        return False
    width = len(_rough_cells(row.rstrip(_PADDING)))
    return sum(map(bool, _rough_cells(line)[1:])) >= width - 1


def _separator(line: str, path: Path) -> str:
    masked = re.sub(r'"[^"]*"|\'', "x", line.strip("\r\n"))
    if not set(masked) & set(_SEPARATORS) and len(masked.split()) > 1:
        return " "
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]
    try:
        return sniffer.sniff(masked, _SEPARATORS).delimiter
    except csv.Error:
        raise MuonbenchError(
            f"{path} has no rows of file names and labels. It needs a header such as `file,label`"
        ) from None


def _split_rows(lines: list[str], start: int, separator: str, path: Path) -> list[Row]:
    trimmed = (f"{line.strip() if separator == ' ' else line.rstrip()}\n" for line in lines[start:])
    reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    number = start + 1
    try:
        for cells in reader:
            # A cell may have several lines, but not lines that are rows themselves.
            taken = lines[number : start + reader.line_num]
            if rows and any(line.partition('"')[0].count(separator) >= len(rows[0].cells) - 1 for line in taken):
                raise csv.Error("a quoted cell runs on over further rows")
            if "".join(cells).strip():
                rows.append(Row(number, [cell.strip() for cell in cells]))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise MuonbenchError(f"{path}, line {number}: a quote is not closed where its cell ends ({error})") from error
    return rows


def _is_data(rows: list[Row], names_an_image: Callable[[str], bool]) -> bool:
    """Whether the first row names an image in a column where the second does.

    Names with a suffix decide, if there are any: pandas's headings 0 and 1 would also fit the files 0.png and 1.png.
    """
    second = rows[1 if len(rows) > 1 else 0].cells
    pairs = [(one, other) for one, other in zip(rows[0].cells, second, strict=False) if "." in other]
    if with_suffixes := [one for one, other in pairs if names_an_image(other)]:
        return any(names_an_image(one) and not one.isdecimal() for one in with_suffixes)
    return any(names_an_image(one) and names_an_image(other) for one, other in zip(rows[0].cells, second, strict=False))


def _lacks_first_heading(
    headings: list[str], rows: list[Row], files: Collection[str], names_an_image: Callable[[str], bool]
) -> bool:
    """R gives its row names no heading, and CelebA's list gives its files none."""
    if any(len(row.cells) != len(headings) + 1 for row in rows):
        return False
    place = next((place + 1 for place, heading in enumerate(headings) if plain(heading) in files), 0)
    return names_an_image(rows[0].cells[place])


def read_cells(
    path: Path, files: Collection[str], labels: Collection[str], names_an_image: Callable[[str], bool]
) -> Cells:
    """A line that names an image is never taken for a header or a title."""
    lines = io.StringIO(read_text(path)).readlines()
    with_images = (
        place
        for place, line in enumerate(lines[:_MOST_TITLE_LINES])
        if any("." in cell and names_an_image(cell) for cell in _rough_cells(line))
    )
    first_image = next(with_images, None)
    start = _first_line(lines, files, labels, first_image)
    title = [line for line in lines[:start] if line.strip(_PADDING)]
    for place in range(start + 1, len(lines) if first_image is None else first_image):
        if not lines[place].startswith("#"):  # Comments may go on under a header that is one of them.
            break
        title.append(lines[place])
        lines[place] = ""
    separator = _separator("".join(lines[start : start + 1]), path)
    rows = _split_rows(lines, start, separator, path)
    headings = None if _is_data(rows, names_an_image) else rows.pop(0).cells
    if not rows:
        raise MuonbenchError(f"{path} has no rows under its header")
    if headings and _lacks_first_heading(headings, rows, files, names_an_image):
        headings = ["", *headings]
    width = len(headings or rows[0].cells)
    for row in rows:
        if any(row.cells[width:]):
            raise MuonbenchError(
                f"{path}, line {row.line} has more cells than the {'header' if headings else 'first row'}. Quote a"
                f" cell that has a {separator!r}"
            )
    return Cells(headings, rows, len(title))
