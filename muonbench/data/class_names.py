"""From the name of a class, as a folder, a table or a loader has it, to its label."""

import html
import re
import unicodedata
from ast import literal_eval
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError
from muonbench.formats.class_names import loose, matcher
from muonbench.formats.documents import read_json, read_text
from muonbench.options import is_number


def spelling(name: str) -> str:
    """The same for two names that differ only by a slip of typing, or by the marks that an export put around one."""
    text = html.unescape(re.sub(r"</?[a-z]{1,6}/?>", "", name))
    printable = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", text)))
    return loose(printable.strip("*`'\"“”‘’ ").rstrip(". "))


def numbers_in(names: list[str]) -> list[int] | None:
    """The number of each class, if the names are numbered as `7`, `class_7` or `7_cat` are."""
    groups = [re.findall(r"[0-9]{1,18}", name) for name in names]
    one_pattern = len({re.sub(r"[0-9]+", "0", name) for name in names}) == 1
    if not (all(groups) and (one_pattern or all(name[:1].isdecimal() for name in names))):
        return None
    columns = ([int(number) for number in column] for column in zip(*groups, strict=False))
    return next((numbers for numbers in columns if len(set(numbers)) == len(names)), None)


def numbers_by_label(names: list[str], label_of: Callable[[str, object], int]) -> dict[int, int]:
    """For `Split.numbers`, of data whose classes have these `names`."""
    numbers = numbers_in(names) or []
    return {label_of(name, ""): number for name, number in zip(names, numbers, strict=False)}


@cache
def _synsets() -> dict[str, int]:
    from timm.data import ImageNetInfo

    return {name: label for label, name in enumerate(ImageNetInfo().label_names())}


def _is_imagenet(class_names: list[str]) -> bool:
    return loose(class_names[0]).startswith("tench") and loose(class_names[-1]).startswith("toilet")


def labeller(class_names: list[str]) -> Callable[[str, object], int]:
    """A function of a name and of where it stands.

    The name may be any that `matcher` knows, or an ImageNet synset. A name that fits two classes is refused.
    """
    labels_of = matcher(class_names)

    def label_of(name: str, where: object) -> int:
        labels = labels_of(name)
        if not labels and len(class_names) == 1000 and name in _synsets() and _is_imagenet(class_names):
            return _synsets()[name]
        if len(labels) != 1:
            fault = f"the name of {len(labels)}" if labels else "not one"
            advice = "Rename it, or import the model with other --class-names"
            if name.isdecimal() and int(name) == len(class_names):
                advice += ". If the classes count from 1, give --columns first=1"
            raise MuonbenchError(
                f"{where}: {name!r} is {fault} of the {len(class_names)} classes ({', '.join(class_names[:3])}, ...)."
                f" {advice}"
            )
        return labels[0]

    return label_of


def places(names: list[str], class_names: list[str]) -> list[int | None]:
    """The label of each of `names` among `class_names`, or None."""
    label_of = labeller(class_names)
    found = list[int | None]()
    for name in names:
        try:
            found.append(label_of(name, ""))
        except MuonbenchError:
            found.append(None)
    return found


def in_output_order(content: Any) -> list[str]:
    """From a list of names, or a table of names by index or of indices by name. Indices count from 0, or from 1."""
    if isinstance(content, Mapping):
        keys = ("id2label", "idx_to_class", "class_to_idx", "label2id", "class_names", "classes", "names", "labels")
        if inner := next((content[key] for key in keys if isinstance(content.get(key), Mapping | list)), None):
            return in_output_order(inner)
        by_index = all(str(key).isdecimal() for key in content) and not all(map(is_number, content.values()))
        pairs = [
            (str(key), value) if by_index else (str(value).removesuffix(".0"), key) for key, value in content.items()
        ]
        numbered = {int(index): name for index, name in pairs if index.isdecimal()}
        first = min(numbered, default=0)
        if first > 1 or sorted(numbered) != list(range(first, first + len(pairs))):
            raise MuonbenchError("the classes must be numbered 0, 1, 2 and so on, each once")
        content = [numbered[index] for index in sorted(numbered)]
    if not isinstance(content, list | tuple):
        raise MuonbenchError("the class names must be a list, or a table of names and indices")
    # Keras's table has a synset and a name for each class.
    return [str(name[-1] if isinstance(name, list | tuple) and name else name).strip() for name in content]


def read_class_names(path: Path) -> list[str]:
    """A name on each line, perhaps after its number; names between commas; or a list or table in JSON or Python."""
    text = read_text(path).strip()
    if not text:
        raise MuonbenchError(f"{path} is empty: it should have the class names")
    if text.startswith(("[", "{")):
        try:
            return in_output_order(read_json(path) if text.startswith("{") and '"' in text[:40] else literal_eval(text))
        except (ValueError, SyntaxError, RecursionError, MuonbenchError) as error:
            raise MuonbenchError(f"cannot read the class names in {path}: {error}") from error
    if path.suffix.lower() == ".json" or text.startswith("```"):
        raise MuonbenchError(f"{path} has {text.splitlines()[0]!r} above its class names: take that out")
    lines = [line.strip() for line in (text.splitlines() if "\n" in text else text.split(",")) if line.strip()]
    matches = [match for line in lines if (match := re.fullmatch(r"(\d+)(?:\s*[:.,;)=]\s*|\s+)(\D.*)", line))]
    # "1 euro" and "2 euro" are names, and not numbered lines.
    if len({match[2] for match in matches}) == len({match[1] for match in matches}) == len(lines):
        with suppress(MuonbenchError):
            return in_output_order({match[1]: match[2].strip("\"'") for match in matches})
    return lines
