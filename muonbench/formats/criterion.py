"""What a break is: which answers of the model count against each label."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from muonbench.errors import MuonbenchError, some
from muonbench.formats.class_names import named_class
from muonbench.options import listed

ANY = "*"

Mistake = tuple[int | None, int | None]
"""A true class and a predicted one, in which None stands for any."""
NamedMistake = tuple[int | str, int | str]
"""The same as a user gives it: a text is a class's name or `*`, and an integer is the number of an output."""


def _side(value: Any) -> int | str:
    if value is None or isinstance(value, str):
        return ANY if value is None else value.strip()
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{value!r} is neither a class's name nor its number") from None
    if number < 0 or isinstance(value, bool):
        raise ValueError(f"{value!r} is no class: they count from 0")
    return number


def _pair(item: Any) -> NamedMistake:
    sides = [_side(each) for each in (item.split(":") if isinstance(item, str) else listed(item))]
    if len(sides) != 2 or "" in sides:
        raise ValueError(f"cannot read the error {item!r}: write TRUE:PREDICTED, as in defect:ok or *:3")
    return sides[0], sides[1]


def _pairs(value: Any) -> list[NamedMistake] | None:
    """From `defect:ok,*:3`, or from a list of such texts or of pairs."""
    if value is None:
        return None
    items = value.items() if isinstance(value, Mapping) else listed(value)
    pairs = [_pair(each) for item in items for each in (item.split(",") if isinstance(item, str) else [item])]
    if not pairs:
        raise ValueError("the list is empty, so that no mistake would count. Leave it out to count every one")
    return pairs


NamedMistakes = Annotated[list[NamedMistake] | None, BeforeValidator(_pairs)]
"""The type of an option."""


def numbered_mistakes(named: Iterable[NamedMistake] | None, class_names: list[str] | None) -> list[Mistake] | None:
    """In one order and without repeats, so that one question has one spelling. None if every mistake counts."""

    def number(side: int | str) -> int | None:
        return side if isinstance(side, int) else None if side == ANY else named_class(side, class_names)

    pairs: set[Mistake] = set()
    for given in named or ():
        true, predicted = map(number, given)
        if true == predicted and true is not None:
            raise MuonbenchError(f"--errors {given[0]}:{given[1]} is no mistake, as it names one class twice")
        pairs.add((true, predicted))
    if not pairs or (None, None) in pairs:
        return None
    needed = (pair for pair in pairs if None in pair or pairs.isdisjoint({(pair[0], None), (None, pair[1])}))
    return sorted(needed, key=lambda pair: [-1 if side is None else side for side in pair])


@dataclass(frozen=True)
class Criterion:
    """By default, every wrong answer is a break."""

    errors: tuple[Mistake, ...] | None = None
    """If set, only these mistakes count."""
    reject_class: int | None = None
    """The output that means "rejected", which is no success for an attack."""

    @classmethod
    def of(cls, errors: Iterable[Mistake] | None, reject_class: int | None = None) -> "Criterion":
        return cls(tuple(errors) if errors else None, reject_class)

    @property
    def is_plain(self) -> bool:
        return self == EVERY_MISTAKE

    @property
    def on_clean_images(self) -> "Criterion":
        """To reject an image that nobody has touched is a mistake like any other."""
        return Criterion(self.errors)

    @property
    def true_classes(self) -> list[int]:
        """Those that a pair names. Against all other labels, the same answers count."""
        return sorted({true for true, _ in self.errors or () if true is not None})

    def counts(self, label: int | None, predicted: int) -> bool:
        """Whether this answer is a break. None stands for a label that is not among `true_classes`."""
        if predicted in (label, self.reject_class):
            return False
        pairs = self.errors or [(None, None)]
        return any(true in (None, label) and wrong in (None, predicted) for true, wrong in pairs)

    def applies_to(self, label: int) -> bool:
        """Whether some answer counts against this label."""
        return any(true in (None, label) and wrong != label for true, wrong in self.errors or [(None, None)])

    def labelled_classes(self, outputs: int) -> int:
        """How many of a model's outputs are real classes, as far as a last one only rejects."""
        return outputs - (self.reject_class == outputs - 1)

    def real_classes(self, outputs: int) -> list[int]:
        return [label for label in range(outputs) if label != self.reject_class]

    def require_outputs(self, outputs: int) -> None:
        """Refuses a class for which the model has no output."""
        if self.reject_class is not None and not self.reject_class < outputs > 2:
            raise MuonbenchError(
                f"the reject class {self.reject_class} must be one of the model's {outputs} outputs, counted from 0,"
                " beside at least two classes"
            )
        for named in (side for pair in self.errors or () for side in pair if side is not None):
            if named >= outputs:
                raise MuonbenchError(f"--errors names the class {named}, but the model has {outputs}, counted from 0")
            if named == self.reject_class:
                raise MuonbenchError(f"--errors names the reject class {named}, which is never a success for an attack")

    def require_labels(self, labels: Collection[int]) -> None:
        if self.reject_class in labels:
            raise MuonbenchError(f"the reject class {self.reject_class} is the label of some of the images")

    def spelt_errors(self, class_name: Callable[[int], str] = str, between: str = ":") -> list[str]:
        return [between.join(ANY if side is None else class_name(side) for side in pair) for pair in self.errors or ()]

    def describe(self, class_name: Callable[[int], str]) -> str:
        """For a title. It is empty for the plain criterion."""
        phrases = [f"only {some(self.spelt_errors(class_name, '→'))}"] if self.errors else []
        if self.reject_class is not None:
            phrases.append(f"reject class {self.reject_class}")
        return ", ".join(phrases)

    def notes(self) -> list[str]:
        """For the record."""
        if self.reject_class is None:
            return []
        return [f"Class {self.reject_class} means rejected: an error on a clean image, and no success for an attack."]


EVERY_MISTAKE = Criterion()
