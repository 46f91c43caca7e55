"""What the labels alone show about whether they are those of a model."""

import math
import re
from collections import Counter
from difflib import get_close_matches
from statistics import median

from muonbench.data.class_names import spelling
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.formats.columns import FIRST, columns_flag

_MOST_LISTED = 30
_LIKENESS = 0.8
"""Two names are alike if they share this much of their letters."""


def advice_to_count_from(data: Split, first: int) -> str:
    """A caller's own tensors and loaders have no options."""
    if data.source:
        return f"Give {columns_flag(data.columns | {FIRST: str(first)})}"
    if not data.class_names:
        return f"Subtract {first} from each label" if first > 0 else f"Add {-first} to each label"
    return f"Give each class the number in its name as its label, counting from {first}"


def likely_meant(name: str, names: list[str]) -> str | None:
    """The one of `names` of which `name` may be a misspelling. Another number makes another class."""
    digits = re.findall(r"\d+", name)
    others = {spelling(each): each for each in names if each != name and re.findall(r"\d+", each) == digits}
    nearest = get_close_matches(spelling(name), others, 1, _LIKENESS)
    return others[nearest[0]] if nearest else None


def images_by_name(data: Split) -> dict[str, int]:
    counts = Counter(data.images.labels.tolist())
    return {name: counts[label] for label, name in enumerate(data.class_names or [])}


def _oddest_first(counts: dict[str, int]) -> list[str]:
    """A stray class has an unusual number of images, a name of an unusual form, or a name like a larger class's."""

    def form(name: str) -> str:
        return re.sub(r"[^\W\d]+(?:[ -][^\W\d]+)*", "a", re.sub(r"\d+", "0", name))

    usual_count = median(counts.values())
    forms = Counter(map(form, counts))
    oddness = {
        name: abs(math.log((count + 1) / (usual_count + 1))) + (forms[form(name)] == 1)
        for name, count in counts.items()
    }
    for name in sorted(oddness, key=oddness.__getitem__, reverse=True)[: 10 * _MOST_LISTED]:
        meant = likely_meant(name, list(counts))
        if meant and counts[meant] >= counts[name]:
            oddness[name] += 1
    return sorted(oddness, key=oddness.__getitem__, reverse=True)


def list_classes(data: Split) -> str:
    """Each with its number of images. Those that look most like a stray or a misspelling come first."""
    counts = images_by_name(data)
    listed = ", ".join(f"{name!r} ({counts[name]:,})" for name in _oddest_first(counts)[:_MOST_LISTED])
    return listed + (f" and {len(counts) - _MOST_LISTED:,} more" if len(counts) > _MOST_LISTED else "")


def counts_from_one(data: Split, classes: int) -> bool:
    """Whether the data's classes are bare numbers from 1 to the number of the model's classes."""
    if FIRST in data.columns or (data.sorted_classes and not all(map(str.isdecimal, data.class_names or ()))):
        return False
    numbers = data.class_numbers()
    present = [numbers.get(label, 0) for label in data.images.labels.unique().tolist()]
    return min(present) >= 1 and max(present) == classes


def require_fitting_labels(data: Split, classes: int) -> None:
    """Refuses labels for which a model with so many classes has no output."""
    highest = int(data.images.labels.max())
    if data.sorted_classes and max(data.classes, highest + 1) > classes:
        raise MuonbenchError(
            f"{data.name} has {len(data.class_names or [])} classes, but the model has {classes}. Correct a misspelt"
            f" class, or remove a stray one. The classes, with the oddest first, are {list_classes(data)}"
        )
    if highest >= classes:
        advice = "Labels must count from 0"
        if counts_from_one(data, classes):
            advice = f"The labels seem to count from 1. {advice_to_count_from(data, 1)}"
        raise MuonbenchError(f"the label {highest} is out of range: the model has {classes} classes. {advice}")


def doubt_about_labels(data: Split, classes: int) -> str | None:
    """Why the labels may not be those of a model with so many classes, if there is a reason."""
    if not (data.sorted_classes and data.class_names):
        return None
    names = data.class_names
    numbers = [number for _, number in sorted(data.class_numbers().items())]
    advice = "Give `muonbench import` the names in the order of the model's outputs, with --class-names."
    if numbers and data.source and max(numbers) <= classes:
        first = min(1, min(numbers))
        option = columns_flag(data.columns | {FIRST: str(first)})
        advice += f" If the model's outputs follow the numbers, from {first} on, give {option} instead."
    if len(names) < classes:
        return f"The data has {len(names)} classes and the model {classes}, so labels may be shifted. {advice}"
    if numbers != sorted(numbers):
        return f"The classes are numbered, but labels follow their text order ({', '.join(names[:4])}, ...). {advice}"
    return None
