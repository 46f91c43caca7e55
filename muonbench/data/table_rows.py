"""The rows of a `.csv`, and which of its columns hold the file, the label and the split."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from muonbench.data.class_names import places
from muonbench.data.table_text import plain, read_cells
from muonbench.errors import MuonbenchError, some, unknown
from muonbench.formats.splits import choose_split, exact_split, named_split

_HEADINGS = {
    "file": "file filename filepath path imagepath imgpath imagefile imagename image img fname imageid name id",
    "label": "label labelid labelindex classindex classidx classid target class classname labelname category y",
    "split": "split set subset",
}
"""For each column, the headings that it may have, without case, spaces or underscores. The earliest counts."""
_MAYBE_SPLIT = re.compile(r"fold|split|partition")
_SWITCH = {"1": True, "true": True, "yes": True, "1.0": True, "0": False, "false": False, "no": False, "0.0": False}


@dataclass
class Table:
    path: Path
    lines: list[int]
    """The line on which each row starts."""
    columns: dict[str, list[str]]
    """The cells, by heading."""
    has_header: bool
    """Without one, the headings are `column 1`, `column 2` and so on."""
    title_lines: int
    names_an_image: Callable[[str], bool]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def refusal(self, cause: str, option: str) -> MuonbenchError:
        if self.has_header:
            return MuonbenchError(
                f"{self.path} {cause}. Its columns are {', '.join(self.columns)}. Give --columns {option}"
            )
        starts = ", ".join(f"{heading} with {cells[0]!r}" for heading, cells in self.columns.items())
        return MuonbenchError(
            f"{self.path} {cause}. It has no header, and starts {starts}. Give --columns"
            f" {option.replace('NAME', 'NUMBER')}"
        )

    def named(self, heading: str) -> str:
        """The column that a user means: by its heading, by its number or, without a header, by its first cell."""
        found = [each for each in self.columns if each == heading] or self.headed([plain(heading)])
        if not found and heading.isdecimal() and 1 <= int(heading) <= len(self.columns):
            found = [list(self.columns)[int(heading) - 1]]
        if not found and not self.has_header:
            found = [each for each, cells in self.columns.items() if cells[0] == heading]
            if len(found) != 1:
                raise self.refusal(f"has no column {heading!r}", "file=NAME,label=NAME")
        if not found:
            raise MuonbenchError(f"{self.path}: {unknown('column', heading, self.columns)}")
        return found[0]

    def headed(self, headings: list[str]) -> list[str]:
        return [each for heading in headings for each in self.columns if plain(each) == heading]

    def file_column(self, given: str | None) -> str:
        if given:
            return self.named(given)
        if found := self.headed(_HEADINGS["file"].split()):
            return found[0]
        found = [each for each, cells in self.columns.items() if "." in cells[0] and self.names_an_image(cells[0])]
        if self.has_header and len(found) != 1:
            raise self.refusal("needs a header such as `file,label`", "file=NAME,label=NAME")
        found = found or [each for each, cells in self.columns.items() if all(map(self.names_an_image, cells))]
        found = found or [each for each, cells in self.columns.items() if self.names_an_image(cells[0])]
        if len(found) > 1:  # Labels that are numbers may also be the names of files, but they repeat.
            found = [each for each in found if len(set(self.columns[each])) == len(self.lines)]
        if len(found) != 1:
            raise self.refusal("has more than one column that could name the images", "file=NAME,label=NAME")
        return found[0]

    def _label_columns(self, file: str) -> list[str]:
        if self.has_header:
            return [each for each in self.headed(_HEADINGS["label"].split()) if each != file]
        others = [each for each, cells in self.columns.items() if each != file and any(cells)]
        if len(others) > 1:
            others = [each for each in others if not all(map(exact_split, self.columns[each]))]
        if len(others) != 1:
            raise self.refusal("does not say which column has the labels", "label=NAME")
        return others

    def labels(self, given: str | None, file: str, class_names: list[str] | None) -> tuple[list[str], list[str]]:
        """The columns that hold the labels, and each row's."""
        found = [self.named(given)] if given else self._label_columns(file)
        if not found:
            return self._one_hot(file)
        first = self.columns[found[0]]
        for heading in found[1:]:
            other = self.columns[heading]
            if len(set(zip(first, other, strict=True))) > min(len(set(first)), len(set(other))):
                raise self.refusal(f"has other labels under {found[0]} than under {heading}", "label=NAME")
        # An index may be in another order than the model's outputs. A name can't.
        for heading in found if class_names else ():
            names = sorted(set(self.columns[heading]))
            if not any(map(str.isdecimal, names)) and None not in places(names, class_names or []):
                return [heading], self.columns[heading]
        return found[:1], first

    def _one_hot(self, file: str) -> tuple[list[str], list[str]]:
        switches = [
            each
            for each, cells in self.columns.items()
            if each != file
            and set(map(str.lower, cells)) <= set(_SWITCH)
            and not plain(each).startswith(("isval", "istrain", "istest"))
        ]
        if len(switches) < 2:
            raise self.refusal("has no column whose heading says that it is the label", "label=NAME")
        labels = []
        for row in range(len(self.lines)):
            marked = [each for each in switches if _SWITCH[self.columns[each][row].lower()]]
            if len(marked) != 1:
                raise MuonbenchError(
                    f"{self.where(row)} has {len(marked)} of the classes {some(switches)}. An image must have exactly"
                    " one, or else --columns label=NAME must name the column of labels"
                )
            labels += marked
        return switches, labels

    def split_column(self, used: list[str]) -> str | None:
        """One that has such a heading or such values. A column that only may be the split is refused."""
        values = {each: set(cells) for each, cells in self.columns.items() if each not in used and any(cells)}
        found = [each for each in self.headed(_HEADINGS["split"].split()) if each in values]
        found += [each for each, cells in values.items() if each not in found and _is_split(each, cells)]
        doubtful = [each for each, cells in values.items() if _may_be_split(each, cells)]
        if len(found) > 1 or (doubtful and not found):
            column = (found or doubtful)[0]
            advice = f"split={column}:VALUE to take the rows with that value, or split=none to take all"
            raise self.refusal(f"may have its split under {' or '.join(found or doubtful)}", advice)
        return found[0] if found else None

    def _rows_named(self, column: str, split: str, option: str) -> list[bool]:
        """Which rows have a word for `split` in this column."""
        names = self.columns[column]
        for row, name in enumerate(names):
            if not named_split(name):
                raise MuonbenchError(
                    f"{self.where(row)} has the split {name.lower()!r}: write train, val or test, or give --columns"
                    f" {option}"
                )
        spellings = {name.lower(): name for name in names}.values()
        chosen = choose_split(spellings, split, self.path, f"Give --columns {option}")
        for row, name in enumerate(names):
            if name.lower() != chosen.lower() and named_split(name) == named_split(chosen):
                raise MuonbenchError(
                    f"{self.where(row)} has the split {name!r}, and other rows {chosen!r}: write it one way"
                )
        return [name.lower() == chosen.lower() for name in names]

    def rows_of(self, column: str, test_value: str | None, split: str) -> list[int]:
        cells = [cell.lower() for cell in self.columns[column]]
        option = f"split={column}:VALUE for the test rows"
        if test_value is not None:
            wanted = [(cell == test_value.lower()) == (split == "test") for cell in cells]
            if test_value.lower() not in cells:
                raise self.refusal(f"has no {test_value!r} under {column}, but {some(sorted(set(cells)))}", option)
        elif set(cells) <= set(_SWITCH) and (marked := named_split(column)):
            wanted = [_SWITCH[cell] == ((marked == "train") == (split == "train")) for cell in cells]
        else:
            wanted = self._rows_named(column, split, option)
        if not any(wanted):
            raise self.refusal(f"has no row of the {split} split under {column}", option)
        return [row for row, flag in enumerate(wanted) if flag]


def _is_split(heading: str, values: set[str]) -> bool:
    is_switch = set(map(str.lower, values)) <= set(_SWITCH)
    return all(map(exact_split, values)) or (is_switch and plain(heading).startswith(("isval", "istest", "istrain")))


def _may_be_split(heading: str, values: set[str]) -> bool:
    if not 1 < len(values) <= 20:
        return False
    words_for_splits = sum(bool(named_split(value)) for value in values)
    return bool(named_split(heading) or _MAYBE_SPLIT.search(plain(heading))) or words_for_splits > len(values) / 3


def read_table(path: Path, given: Mapping[str, str], names_an_image: Callable[[str], bool]) -> Table:
    files, labels = ([plain(given[role])] if role in given else _HEADINGS[role].split() for role in ("file", "label"))
    usual = _HEADINGS["file"].split()  # The heading `image` does not name the file image.png.
    header, rows, title_lines = read_cells(
        path, files, labels, lambda cell: plain(cell) not in usual and names_an_image(cell)
    )
    headings = header or [""] * len(rows[0].cells)
    columns = {}
    for place, heading in enumerate(headings):
        name = heading if heading and heading not in headings[:place] else f"column {place + 1}"
        columns[name] = [row.cells[place] if place < len(row.cells) else "" for row in rows]
    return Table(path, [row.line for row in rows], columns, header is not None, title_lines, names_an_image)
