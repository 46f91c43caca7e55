"""`--columns`: which column of a table, or which level of a folder, holds what; and from where the labels count."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from muonbench.errors import unknown
from muonbench.options import Flag, listed

FIRST = "first"
"""The role whose value is the number of the class that is the model's first output."""
ROLES = ("file", "label", "split", FIRST)


def _by_role(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        pairs = [part.partition("=") for text in listed(value) for part in str(text).split(",")]
        if not all(name.strip() for _, _, name in pairs):
            raise ValueError("write it as file=NAME,label=NAME,split=NAME, or some of those")
        value = {role: name for role, _, name in pairs}
    roles = {str(role).strip().lower(): str(name).strip() for role, name in value.items()}
    for role in roles:
        if role not in ROLES:
            raise unknown("role in --columns", role, ROLES)
    if not re.fullmatch(r"-?[0-9]{1,9}", roles.get(FIRST, "0")):
        raise ValueError("first takes the number of the class that is the model's first output, such as first=1")
    return roles


Columns = Annotated[
    dict[str, str], BeforeValidator(_by_role), Flag("file=NAME,label=NAME,split=NAME,first=N", repeats=True)
]


def columns_flag(columns: Mapping[str, str]) -> str:
    """As a user would type it."""
    return "--columns " + shlex.quote(",".join(f"{role}={name}" for role, name in columns.items()))
