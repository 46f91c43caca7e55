"""A `.csv` of image files and their labels."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from muonbench.data.class_names import composed, labeller
from muonbench.data.files import Files
from muonbench.data.folders import SPLITS, files_under
from muonbench.data.images import Split, check_labels
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_text
from muonbench.formats.manifest import Preprocessing

_HEADINGS = {
    "file": "file filename filepath path imagepath imgpath imagefile imagename image img fname imageid name id",
    "label": "label labelid labelindex classindex classidx classid target class classname labelname category y",
    "split": "split set subset",
}
"""For each column, the headings that it may have, without case, spaces or underscores. The earliest counts."""
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"-?\d{1,18}(?:[.,]\d*)?(?:[eE][+-]\d\d?)?")
"""As spreadsheets, pandas and `numpy.savetxt` write one."""


class _Row(NamedTuple):
    where: str
    file: str
    label: str
    split: str


def _lines(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The lines that are not empty, each with its number."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise MuonbenchError(f"{path}, line {reader.line_num}: {error}") from error


def _columns(cells: list[str]) -> dict[str, int] | None:
    """The place of each column, if these cells are the header."""
    plain = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    places = {role: [plain.index(name) for name in names.split() if name in plain] for role, names in _HEADINGS.items()}
    return {role: own[0] for role, own in places.items() if own} if places["file"] and places["label"] else None


def _read_rows(path: Path) -> list[_Row]:
    """The separator is the one under which there is a header. Without a header, there must be two columns."""
    text = read_text(path)
    tables = [_lines(path, text, separator) for separator in _SEPARATORS]
    headed = ((top, lines[at + 1 :]) for lines in tables for at, line in enumerate(lines) if (top := _columns(line[1])))
    bare = (lines for lines in tables if lines and all(len(cells) == 2 for _, cells in lines) and "." in lines[0][1][0])
    columns, lines = next(headed, None) or ({"file": 0, "label": 1}, next(bare, []))
    if not lines:
        raise MuonbenchError(
            f"{path} has no rows of file names and labels. It needs a header such as `file,label`, with rows under it"
        )
    rows = []
    for number, cells in lines:
        own = {role: cells[place] if place < len(cells) else "" for role, place in columns.items()}
        rows.append(_Row(f"{path}, line {number}", own["file"], own["label"], own.get("split", "").lower()))
        if not (own["file"] and own["label"]):
            raise MuonbenchError(
                f"{rows[-1].where} has no {'label' if own['file'] else 'file name'}: fill it in or delete it"
            )
    return rows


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


def _of_split(path: Path, rows: list[_Row], split: str) -> list[_Row]:
    known = [name for names in SPLITS.values() for name in names]
    if stray := next((row for row in rows if row.split not in known), None):
        raise MuonbenchError(f"{stray.where} has the split {stray.split!r}: write train, val or test, or delete it")
    for name in SPLITS[split]:
        if own := [row for row in rows if row.split == name]:
            return own
    raise MuonbenchError(f"{path} has no {split} split: its split column needs {' or '.join(SPLITS[split])}")


def read_label_table(path: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None) -> Split:
    """Labels are class indices, or names. Names follow `class_names`, else their text order."""
    rows, find = _read_rows(path), _finder(path.parent)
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
    label_of, has_splits = labeller(names or []), any(row.split for row in rows)
    found: dict[str, tuple[Path, int]] = {}
    for row in _of_split(path, rows, split) if has_splits else rows:
        file, label = find(row), indices[row.label] if by_index else label_of(row.label, row.where)
        name = composed((file.relative_to(path.parent) if file.is_relative_to(path.parent) else file).as_posix())
        if found.setdefault(name, (file, label))[1] != label:
            raise MuonbenchError(f"{row.where}: {row.file!r} has another label on an earlier line. Keep one of them")
    classes = len(names) if names else 1 + max(indices.values())
    images, kind = Files.shuffled(found, preprocessing), split if has_splits else "all"
    return Split(path.stem, images, classes, kind, names, sorted_classes=not class_names)
