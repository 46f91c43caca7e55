"""Options are declared once, as typed fields. Flags, keywords and TOML keys all come from that declaration.

The docstring under a field is the help text of its flag.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from muonbench.errors import unknown


@dataclass(frozen=True)
class Flag:
    """Goes in a field's `Annotated[...]`, where the field's name and type do not say all about its flag."""

    metavar: str | None = None
    name: str | None = None
    """If it is not the field's own."""
    repeats: bool = False


def listed(value: Any) -> Any:
    """One item, where a list of them may stand."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping | BaseModel) else [value]


def _plain(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def lower_keys(table: Any) -> Any:
    return {_plain(key): v for key, v in table.items()} if isinstance(table, dict) else table


class Options(BaseModel):
    """The base of all options that a user types: keys in any case, with - or _, and none that is unknown."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_in_any_case(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        exact = [field.alias or name for name, field in cls.model_fields.items()]
        spelt = {name.lower(): name for name in exact}
        for key in content:
            if key not in exact and _plain(key) not in spelt:
                raise unknown("option", _plain(key), exact)
        return {key if key in exact else spelt[_plain(key)]: value for key, value in content.items()}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
