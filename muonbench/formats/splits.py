"""What people call the splits of a data set, in the name of a folder or an array, or in a cell of a table."""

import re
from collections.abc import Iterable

from muonbench.errors import MuonbenchError

_WORDS = {
    "train": ("train", "training", "trn"),
    "test": ("test", "testing", "tst"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"),
}
_PREFERRED = {"train": ("train",), "test": ("test", "val")}


def exact_split(name: str) -> str | None:
    """`train`, `test` or `val`, if `name` is one word for it."""
    return next((split for split, words in _WORDS.items() if name.strip().lower() in words), None)


def named_split(name: str) -> str | None:
    """The same, if one word in `name` is, as in `training_set`, `seg_test` or `ValData2`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {exact_split(re.sub(r"(?i)(set|data|images|imgs)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def choose_split(names: Iterable[str], split: str, where: object, remedy: str) -> str:
    """The one of `names` that is `split`. The validation split serves where there is no test split."""
    names = list(dict.fromkeys(names))
    for wanted in _PREFERRED[split]:
        found = [name for name in names if named_split(name) == wanted]
        plain = [name for word in _WORDS[wanted] for name in found if name.lower() == word]
        if len(found) > 1 and not plain:
            raise MuonbenchError(f"{where} has more than one {wanted} split ({', '.join(found)}). {remedy}")
        if found:
            return (plain or found)[0]
    raise MuonbenchError(f"{where} has no {split} split among {', '.join(names)}. {remedy}")
