"""From the name of a class, as a folder or a table has it, to its label."""

import unicodedata
from collections.abc import Callable

from muonbench.errors import MuonbenchError


def composed(name: str) -> str:
    """macOS stores accents decomposed; a name is the same name either way."""
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    return " ".join(composed(name).casefold().replace("_", " ").split())


def labeller(class_names: list[str]) -> Callable[[str, object], int]:
    """A function of a name and of where it stands.

    The name may be a class's own, that in other letter case, the first of its synonyms (`tench, Tinca tinca`), or a
    label itself. A name that fits two classes is refused.
    """
    spellings: list[dict[str, list[int]]] = [{}, {}, {}]
    for label, name in enumerate(class_names):
        for known, key in zip(spellings, (composed(name), _loose(name), _loose(name.partition(",")[0])), strict=True):
            known.setdefault(key, []).append(label)
    numbered = any(name.isdecimal() for name in class_names)

    def label_of(name: str, where: object) -> int:
        keys = (composed(name), _loose(name), _loose(name))
        labels = next((known[key] for known, key in zip(spellings, keys, strict=True) if key in known), [])
        if not labels and not numbered and name.isdecimal() and int(name) < len(class_names):
            return int(name)
        if len(labels) != 1:
            fault = f"the name of {len(labels)}" if labels else "not one"
            raise MuonbenchError(
                f"{where}: {name!r} is {fault} of the {len(class_names)} classes ({', '.join(class_names[:3])}, ...)."
                " Rename it, or import the model with other --class-names"
            )
        return labels[0]

    return label_of
