"""`--columns`: which column of a table, or which level of a folder, holds what."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from muonbench.errors import unknown
from muonbench.options import Flag, listed

ROLES = ("file", "label", "split")


def _by_role(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        pairs = [part.partition("=") for text in listed(value) for part in str(text).split(",")]
        if not all(name.strip() for _, _, name in pairs):
            raise ValueError("write it as file=NAME,label=NAME,split=NAME, or some of those")
        value = {role: name for role, _, name in pairs}
    roles = {str(role).strip().lower(): str(name).strip() for role, name in value.items()}
    for role in set(roles) - set(ROLES):
        raise unknown("role in --columns", role, ROLES)
    return roles


Columns = Annotated[dict[str, str], BeforeValidator(_by_role), Flag("file=NAME,label=NAME,split=NAME", repeats=True)]
