"""A `.csv` of image files and their labels."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from muonbench.data.class_names import composed, labeller
from muonbench.data.files import Files
from muonbench.data.folders import files_under
from muonbench.data.images import Split, check_labels
from muonbench.data.table_rows import read_table
from muonbench.errors import MuonbenchError, some
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.places import hidden

_NUMBER = re.compile(r"-?\d{1,18}(?:[.,]\d*)?(?:[eE][+-]\d\d?)?")
"""As spreadsheets, pandas and `numpy.savetxt` write one."""


class _Row(NamedTuple):
    where: str
    file: str
    label: str


def _read_rows(
    path: Path, split: str, class_names: list[str] | None, columns: Mapping[str, str]
) -> tuple[list[_Row], list[int] | None, str]:
    """All rows; the places of those in `split`, if the table has splits; and an account of what was read."""
    table = read_table(path, columns)
    file = table.file_column(columns.get("file"))
    label_columns, labels = table.labels(columns.get("label"), file, class_names)
    name, colon, value = columns.get("split", "").partition(":")
    column = (
        None if name.lower() == "none" else table.named(name) if name else table.split_column([file, *label_columns])
    )
    chosen = table.rows_of(column, value if colon else None, split) if column else None
    rows = [_Row(table.where(row), *cells) for row, cells in enumerate(zip(table.columns[file], labels, strict=True))]
    for row in (row for row in rows if not (row.file and row.label)):
        raise MuonbenchError(f"{row.where} has no {'label' if row.file else 'file name'}: fill it in or delete it")
    taken = (
        f"the {len(chosen):,} of its {len(rows):,} rows that {column} marks" if chosen else f"all {len(rows):,} rows"
    )
    account = f"Read {taken}, with files from {file} and labels from {some(label_columns)}."
    if unused := [each for each in table.columns if each not in (file, column, *label_columns)]:
        account += f" Not used: {', '.join(unused)}."
    return rows, chosen, account


def _finder(home: Path) -> Callable[[_Row], Path]:
    """A file is named by its path from `home`. Failing that, it may be the only one under `home` with that ending."""

    @cache
    def by_name() -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in files_under(home):
            for name in {path.name, path.stem}:
                index.setdefault(composed(name).casefold(), []).append(path)
        return index

    def find(row: _Row) -> Path:
        name = row.file.replace("\\", "/")
        if (home / name).is_file():
            return home / name
        *folders, last = composed(name).casefold().removeprefix("./").split("/")
        matches = [
            path
            for path in by_name().get(last, [])
            if composed(f"/{path.parent.as_posix()}").casefold().endswith("/".join(["", *folders]))
        ]
        if len(matches) != 1:
            fault = f"could be any of {len(matches)} files" if matches else "is not a file"
            raise MuonbenchError(f"{row.where}: {row.file!r} {fault} under {home}. Give its path from that folder")
        return matches[0]

    return find


def _indices(rows: list[_Row]) -> dict[str, int]:
    """The labels that are whole numbers."""
    numbers = {row.label: float(row.label.replace(",", ".")) for row in rows if _NUMBER.fullmatch(row.label)}
    return {label: int(number) for label, number in numbers.items() if number.is_integer()}


def _spelling(name: str) -> str:
    """The same for two names that differ only by a slip of typing or of an export."""
    return "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).casefold().rstrip(". ")


def read_label_table(
    path: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None, columns: Mapping[str, str]
) -> Split:
    """Labels are class indices, or names. Names follow `class_names`, else their text order."""
    (rows, chosen, account), find = _read_rows(path, split, class_names, columns), _finder(path.parent)
    indices = _indices(rows)
    by_index = all(row.label in indices for row in rows) and not any(name.isdecimal() for name in class_names or ())
    names = class_names or (None if by_index else sorted({composed(row.label) for row in rows}))
    if not class_names and names and (indices or len(set(map(_spelling, names))) < len(names)):
        raise MuonbenchError(
            f"{path} mixes numbers with names, or spells one class in two ways ({', '.join(names[:6])}, ...): write"
            " each label in one way"
        )
    if by_index:
        check_labels(min(indices.values()), max(indices.values()))
    label_of = labeller(names or [])
    found: dict[str, tuple[Path, int]] = {}
    for row in [rows[place] for place in chosen] if chosen else rows:
        file, label = find(row), indices[row.label] if by_index else label_of(row.label, row.where)
        name = composed(
            (file.relative_to(path.parent) if file.is_relative_to(path.parent) else Path(hidden(str(file)))).as_posix()
        )
        if found.setdefault(name, (file, label))[1] != label:
            raise MuonbenchError(f"{row.where}: {row.file!r} has another label on an earlier line. Keep one of them")
    classes = len(names) if names else 1 + max(indices.values())
    images, kind = Files.shuffled(found, preprocessing), split if chosen else "all"
    return Split(path.stem, images, classes, kind, names, sorted_classes=not class_names, account=account)
