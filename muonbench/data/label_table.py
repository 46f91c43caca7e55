"""A `.csv` of image files and their labels."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from muonbench.data.class_names import labeller, numbers_by_label, spelling
from muonbench.data.files import Files
from muonbench.data.folders import files_under, has_image_suffix, is_image
from muonbench.data.images import Split, check_labels
from muonbench.data.table_rows import Table, read_table
from muonbench.errors import MuonbenchError, some
from muonbench.formats.class_names import composed
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.places import hidden

_NUMBER = re.compile(r"-?\d{1,18}(?:[.,]\d*)?(?:[eE][+-]\d\d?)?")
"""As spreadsheets, pandas and `numpy.savetxt` write one."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


class _Row(NamedTuple):
    where: str
    file: str
    label: str


class _Finder:
    """A file is named by its path from `home`. Failing that, it may be the only one under `home` with that ending."""

    def __init__(self, home: Path) -> None:
        self.home = home

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in files_under(self.home):
            for name in {path.name, path.stem}:
                index.setdefault(composed(name).casefold(), []).append(path)
        return index

    def _matches(self, cell: str) -> list[Path]:
        name = cell.replace("\\", "/")
        if os.path.isfile(self.home / name):
            return [self.home / name]
        *folders, last = composed(name).casefold().removeprefix("./").split("/")
        ending = "/".join(["", *folders])
        paths = self._by_name.get(last, [])
        if PureWindowsPath(name).root:  # From the machine on which the table was made, and its folder still whole.
            inside = {path: composed(path.relative_to(self.home).as_posix()).casefold() for path in paths}
            return [path for path in paths if f"{ending}/{last}".endswith(f"/{inside[path]}")]
        return [path for path in paths if composed(f"/{path.parent.as_posix()}").casefold().endswith(ending)]

    def names_an_image(self, cell: str) -> bool:
        """A name such as `1.jpg` counts even if that file is missing."""
        return has_image_suffix(cell) or (bool(cell) and any(map(is_image, self._matches(cell))))

    def find(self, row: _Row) -> Path:
        matches = self._matches(row.file)
        if len(matches) != 1:
            fault = f"could be any of {len(matches)} files" if matches else "is not a file"
            raise MuonbenchError(f"{row.where}: {row.file!r} {fault} under {self.home}. Give its path from that folder")
        return matches[0]

    def public_name(self, file: Path) -> str:
        name = file.relative_to(self.home) if file.is_relative_to(self.home) else Path(hidden(str(file)))
        return composed(name.as_posix())


def _read_rows(
    table: Table, split: str, class_names: list[str] | None, columns: Mapping[str, str]
) -> tuple[list[_Row], list[int] | None, str]:
    """All rows; the places of those in `split`, if the table has splits; and an account of what was read."""
    file = table.file_column(columns.get("file"))
    label_columns, labels = table.labels(columns.get("label"), file, class_names)
    name, colon, value = columns.get("split", "").partition(":")
    if name.lower() == "none":
        column = None
    else:
        column = table.named(name) if name else table.split_column([file, *label_columns])
    chosen = table.rows_of(column, value if colon else None, split) if column else None
    rows = [_Row(table.where(row), *cells) for row, cells in enumerate(zip(table.columns[file], labels, strict=True))]
    for row in rows:
        if not (row.file and row.label):
            raise MuonbenchError(f"{row.where} has no {'label' if row.file else 'file name'}: fill it in or delete it")
        if _CONTROL_CHARACTER.search(row.label):
            raise MuonbenchError(f"{row.where} has the label {row.label!r}: take out its line break, tab or other code")
    taken = (
        f"the {len(chosen):,} of its {len(rows):,} rows that {column} marks" if chosen else f"all {len(rows):,} rows"
    )
    account = f"Read {taken}, with files from {file} and labels from {some(label_columns)}."
    if unused := [each for each in table.columns if each not in (file, column, *label_columns)]:
        account += f" Not used: {', '.join(unused)}."
    if table.title_lines:
        account += f" Lines above the rows, taken for a title or a comment: {table.title_lines}."
    return rows, chosen, account


def _indices(rows: list[_Row]) -> dict[str, int]:
    """The labels that are whole numbers."""
    numbers = {row.label: float(row.label.replace(",", ".")) for row in rows if _NUMBER.fullmatch(row.label)}
    return {label: int(number) for label, number in numbers.items() if number.is_integer()}


def _require_one_way(rows: list[_Row], indices: dict[str, int]) -> None:
    """This is for labels that are not all numbers. The refusal shows a row that is written in the rarer way."""
    numbered = [row for row in rows if row.label in indices]
    if numbered:
        named = [row for row in rows if row.label not in indices]
        rarer, usual = sorted((named, numbered), key=len)
        raise MuonbenchError(
            f"{rarer[0].where} has the label {rarer[0].label!r}, and other rows labels such as {usual[0].label!r}. That"
            " mixes numbers with names: write each label in one way"
        )
    usual_spellings: dict[str, str] = {}
    for name, _ in Counter(composed(row.label) for row in rows).most_common():
        usual_name = usual_spellings.setdefault(spelling(name), name)
        if usual_name != name:
            where = next(row.where for row in rows if composed(row.label) == name)
            raise MuonbenchError(
                f"{where} has the label {name!r}, and other rows {usual_name!r}. That spells one class in two ways:"
                " write each label in one way"
            )


def read_label_table(
    path: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None, columns: Mapping[str, str]
) -> Split:
    """Labels are class indices, or names. Names follow `class_names`, else their text order."""
    finder = _Finder(path.parent)
    rows, chosen, account = _read_rows(read_table(path, columns, finder.names_an_image), split, class_names, columns)
    indices = _indices(rows)
    by_index = all(row.label in indices for row in rows) and not any(name.isdecimal() for name in class_names or ())
    names = class_names
    if by_index and set(indices.values()) == {-1, 1}:
        raise MuonbenchError(f"{path} has the labels -1 and 1. Write 0 for -1, or import with --class-names=-1,1")
    if by_index:
        check_labels(min(indices.values()), max(indices.values()))
    elif not class_names:
        _require_one_way(rows, indices)
        names = sorted({composed(row.label) for row in rows})
    label_of = labeller(names or [])
    taken = [rows[place] for place in chosen] if chosen else rows
    found: dict[str, tuple[Path, int]] = {}
    for row in taken:
        file = finder.find(row)
        label = indices[row.label] if by_index else label_of(row.label, row.where)
        if found.setdefault(finder.public_name(file), (file, label))[1] != label:
            raise MuonbenchError(f"{row.where}: {row.file!r} has another label on an earlier line. Keep one of them")
    if len(found) < len(taken):
        account += f" Rows that repeat an earlier one, and count once: {len(taken) - len(found):,}."
    classes = len(names) if names else 1 + max(indices.values())
    images = Files.shuffled(found, preprocessing)
    data = Split(path.stem, images, classes, split if chosen else "all", names, account=account)
    data.sorted_classes = not (class_names or by_index)
    if class_names and not by_index:
        data.numbers = numbers_by_label(sorted({row.label for row in taken}), label_of)
    return data
