"""An image's size as people type it."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from muonbench.formats.manifest import MAX_SIDE
from muonbench.options import Flag


def _parse(value: Any) -> int | list[int] | None:
    """A square stays one number, as stored recipes have it."""
    if value is None:
        return None
    words = list(map(str, value)) if isinstance(value, list | tuple) else re.split(r"[x×,*]", str(value).lower())
    sides = [int(word) if word.strip().isdecimal() else 0 for word in words]
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(f"write a side such as 224, or HEIGHTxWIDTH such as 24x48, each from 1 to {MAX_SIDE}")
    return sides[0] if len(set(sides)) == 1 else sides


ImageSize = Annotated[int | list[int] | None, BeforeValidator(_parse), Flag("SIDE|HEIGHTxWIDTH")]


def height_and_width(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def format_size(size: Sequence[int]) -> str:
    """A height and a width, as --image-size takes them."""
    return "x".join(map(str, dict.fromkeys(size)))
