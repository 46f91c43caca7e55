"""Which of a model's classes a name stands for. Data sets, `--errors` and the gate's floors all ask here."""

import unicodedata
from collections.abc import Callable

from muonbench.errors import MuonbenchError, unknown


def composed(name: str) -> str:
    """macOS stores accents decomposed; a name is the same name either way."""
    return unicodedata.normalize("NFC", name)


def loose(name: str) -> str:
    return " ".join(composed(name).casefold().replace("_", " ").split())


def matcher(class_names: list[str]) -> Callable[[str], list[int]]:
    """A function that gives the labels that a name fits.

    The name may be a class's own, that in other letter case, the first of its synonyms (`tench, Tinca tinca`), or a
    label itself, unless the classes are named by numbers.
    """
    spellings: list[dict[str, list[int]]] = [{}, {}, {}]
    for label, name in enumerate(class_names):
        for known, key in zip(spellings, (composed(name), loose(name), loose(name.partition(",")[0])), strict=True):
            known.setdefault(key, []).append(label)
    numbered = any(name.isdecimal() for name in class_names)

    def labels_of(name: str) -> list[int]:
        keys = (composed(name), loose(name), loose(name))
        labels = next((known[key] for known, key in zip(spellings, keys, strict=True) if key in known), [])
        if not labels and not numbered and name.isdecimal() and int(name) < len(class_names):
            return [int(name)]
        return labels

    return labels_of


def named_class(name: str, class_names: list[str] | None) -> int:
    """The label of the class that a user has typed, by its name or its number."""
    if not class_names:
        if not (name.isdecimal() and len(name) < 10):
            raise MuonbenchError(f"the classes have no names, so {name!r} is none of them: give a number, from 0")
        return int(name)
    labels = matcher(class_names)(name)
    if not labels:
        raise unknown("class", name, class_names)
    if len(labels) > 1:
        raise MuonbenchError(f"{name!r} is the name of the classes {labels[0]} and {labels[1]}: give the number")
    return labels[0]
