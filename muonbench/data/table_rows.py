"""The rows of a `.csv`, and which of its columns hold the file, the label and the split."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from muonbench.data.class_names import places
from muonbench.data.splits import choose_split, exact_split, named_split
from muonbench.errors import MuonbenchError, some, unknown
from muonbench.formats.documents import read_text

_HEADINGS = {
    "file": "file filename filepath path imagepath imgpath imagefile imagename image img fname imageid name id",
    "label": "label labelid labelindex classindex classidx classid target class classname labelname category y",
    "split": "split set subset",
}
"""For each column, the headings that it may have, without case, spaces or underscores. The earliest counts."""
_MAYBE_SPLIT = re.compile(r"fold|split|partition")
_SEPARATORS = ",;\t|"
_SWITCH = {"1": True, "true": True, "yes": True, "1.0": True, "0": False, "false": False, "no": False, "0.0": False}


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


@dataclass
class Table:
    path: Path
    lines: list[int]
    """The line on which each row starts."""
    columns: dict[str, list[str]]
    """The cells, by heading."""

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def refusal(self, cause: str, option: str) -> MuonbenchError:
        return MuonbenchError(
            f"{self.path} {cause}. Its columns are {', '.join(self.columns)}. Give --columns {option}"
        )

    def named(self, heading: str) -> str:
        """The heading that a user means."""
        if found := [each for each in self.columns if each == heading] or self.headed([_plain(heading)]):
            return found[0]
        raise MuonbenchError(f"{self.path}: {unknown('column', heading, self.columns)}")

    def headed(self, headings: list[str]) -> list[str]:
        return [each for heading in headings for each in self.columns if _plain(each) == heading]

    def file_column(self, given: str | None) -> str:
        if found := [self.named(given)] if given else self.headed(_HEADINGS["file"].split()):
            return found[0]
        raise self.refusal("needs a header such as `file,label`", "file=NAME,label=NAME")

    def labels(self, given: str | None, file: str, class_names: list[str] | None) -> tuple[list[str], list[str]]:
        """The columns that hold the labels, and each row's."""
        found = (
            [self.named(given)] if given else [each for each in self.headed(_HEADINGS["label"].split()) if each != file]
        )
        if not found:
            return self._one_hot(file)
        first = self.columns[found[0]]
        for other in found[1:]:
            if len(set(zip(first, self.columns[other], strict=True))) > min(
                len(set(first)), len(set(self.columns[other]))
            ):
                raise self.refusal(f"has other labels under {found[0]} than under {other}", "label=NAME")
        # An index may be in another order than the model's outputs. A name can't.
        names = ((each, sorted(set(self.columns[each]))) for each in found if class_names)
        by_name = (
            each
            for each, own in names
            if not any(map(str.isdecimal, own)) and None not in places(own, class_names or [])
        )
        return [chosen := next(by_name, found[0])], self.columns[chosen]

    def _one_hot(self, file: str) -> tuple[list[str], list[str]]:
        switches = [
            each
            for each, cells in self.columns.items()
            if each != file
            and set(map(str.lower, cells)) <= set(_SWITCH)
            and not _plain(each).startswith(("isval", "istrain", "istest"))
        ]
        if len(switches) < 2:
            raise self.refusal("has no column whose heading says that it is the label", "label=NAME")
        labels = [
            [each for each in switches if _SWITCH[self.columns[each][row].lower()]] for row in range(len(self.lines))
        ]
        for row in (row for row, own in enumerate(labels) if len(own) != 1):
            raise MuonbenchError(
                f"{self.where(row)} has {len(labels[row])} of the classes {some(switches)}. An image must have exactly"
                " one, or else --columns label=NAME must name the column of labels"
            )
        return switches, [own[0] for own in labels]

    def split_column(self, used: list[str]) -> str | None:
        """One that has such a heading or such values. A column that only may be the split is refused."""
        values = {each: set(cells) for each, cells in self.columns.items() if each not in used and any(cells)}
        found = [each for each in self.headed(_HEADINGS["split"].split()) if each in values]
        found += [
            each
            for each, own in values.items()
            if all(map(exact_split, own))
            or (re.match(r"is(val|test|train)", _plain(each)) and set(map(str.lower, own)) <= set(_SWITCH))
        ]
        doubtful = [
            each
            for each, own in values.items()
            if 1 < len(own) <= 20
            and (
                named_split(each)
                or _MAYBE_SPLIT.search(_plain(each))
                or sum(bool(named_split(v)) for v in own) > len(own) / 3
            )
        ]
        if len(found := list(dict.fromkeys(found))) > 1 or (doubtful and not found):
            advice = f"split={(found or doubtful)[0]}:VALUE to take the rows with that value, or split=none to take all"
            raise self.refusal(f"may have its split under {' or '.join(found or doubtful)}", advice)
        return found[0] if found else None

    def rows_of(self, column: str, test_value: str | None, split: str) -> list[int]:
        cells, option = [cell.lower() for cell in self.columns[column]], f"split={column}:VALUE for the test rows"
        if test_value is not None:
            wanted = [(cell == test_value.lower()) == (split == "test") for cell in cells]
            if test_value.lower() not in cells:
                raise self.refusal(f"has no {test_value!r} under {column}, but {some(sorted(set(cells)))}", option)
        elif set(cells) <= set(_SWITCH) and (marked := named_split(column)):
            wanted = [_SWITCH[cell] == ((marked == "train") == (split == "train")) for cell in cells]
        else:
            for row in (row for row, cell in enumerate(self.columns[column]) if not named_split(cell)):
                raise MuonbenchError(
                    f"{self.where(row)} has the split {cells[row]!r}: write train, val or test, or give --columns"
                    f" {option}"
                )
            names = self.columns[column]
            chosen = choose_split(
                {cell.lower(): cell for cell in names}.values(), split, self.path, f"Give --columns {option}"
            )
            wanted = [cell == chosen.lower() for cell in cells]
            for row in (
                row for row, name in enumerate(names) if named_split(name) == named_split(chosen) and not wanted[row]
            ):
                raise MuonbenchError(
                    f"{self.where(row)} has the split {names[row]!r}, and other rows {chosen!r}: write it one way"
                )
        if not any(wanted):
            raise self.refusal(f"has no row of the {split} split under {column}", option)
        return [row for row, flag in enumerate(wanted) if flag]


def _header(lines: list[str], given: Mapping[str, str]) -> int | None:
    """The place of the first line that has a heading for the files, best beside one for the labels."""
    wanted = [{_plain(given[role])} if role in given else set(_HEADINGS[role].split()) for role in ("file", "label")]
    cells = [set(map(_plain, re.split(f"[{_SEPARATORS}]", line))) for line in lines[:100]]
    both = (place for place, own in enumerate(cells) if all(own & headings for headings in wanted))
    return next(both, next((place for place, own in enumerate(cells) if own & wanted[0] and len(own) > 2), None))


def read_table(path: Path, given: Mapping[str, str]) -> Table:
    """A table without a header must have two columns: the file and the label."""
    lines = io.StringIO(read_text(path)).readlines()
    header = _header(lines, given)
    start = (
        next((place for place, line in enumerate(lines) if line.strip(f"{_SEPARATORS} \n")), 0)
        if header is None
        else header
    )
    sniffer, rows, number = csv.Sniffer(), list[tuple[int, list[str]]](), start + 1
    sniffer.preferred = ["\t", ";", "|", ","]
    try:
        separator = sniffer.sniff(re.sub(r'"[^"]*"|\'', "x", "".join(lines[start : start + 1])), _SEPARATORS).delimiter
    except csv.Error:
        raise MuonbenchError(
            f"{path} has no rows of file names and labels. It needs a header such as `file,label`"
        ) from None
    reader = csv.reader(map(str.rstrip, lines[start:]), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            # A cell may have several lines, but not lines that are rows themselves.
            taken = lines[number : start + reader.line_num]
            if rows and any(line.partition('"')[0].count(separator) >= len(rows[0][1]) - 1 for line in taken):
                raise csv.Error("a quoted cell runs on over further rows")
            if "".join(cells).strip():
                rows.append((number, [cell.strip() for cell in cells]))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise MuonbenchError(f"{path}, line {number}: a quote is not closed where its cell ends ({error})") from error
    headings = ["file", "label"] if header is None and len(rows[0][1]) == 2 and "." in rows[0][1][0] else rows.pop(0)[1]
    if not rows:
        raise MuonbenchError(f"{path} has no rows under its header")
    for number, cells in rows:
        if any(cells[len(headings) :]):
            raise MuonbenchError(
                f"{path}, line {number} has more cells than the header. Quote a cell that has a {separator!r}"
            )
    columns = {
        f"column {place + 1}" if not heading or heading in headings[:place] else heading: [
            cells[place] if place < len(cells) else "" for _, cells in rows
        ]
        for place, heading in enumerate(headings)
    }
    return Table(path, [number for number, _ in rows], columns)
