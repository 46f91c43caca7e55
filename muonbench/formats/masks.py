"""A value for each sample, packed for JSON: a set of samples as the bits of an integer, and distances as floats."""

import base64
import struct
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema


def _decode(value: Any) -> Any:
    return int.from_bytes(base64.b64decode(value, validate=True), "little") if isinstance(value, str) else value


def _encode(mask: int) -> str:
    return base64.b64encode(mask.to_bytes((mask.bit_length() + 7) // 8, "little")).decode()


Mask = Annotated[
    int, Field(ge=0), BeforeValidator(_decode), PlainSerializer(_encode), WithJsonSchema({"type": "string"})
]
"""A set of samples: bit i stands for sample i. Stored as base64 of its little-endian bytes."""


def _decode_floats(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    packed = base64.b64decode(value, validate=True)
    if len(packed) % 4:
        raise ValueError("its distances are cut short")
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def _encode_floats(values: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


Distances = Annotated[
    list[float], BeforeValidator(_decode_floats), PlainSerializer(_encode_floats), WithJsonSchema({"type": "string"})
]
"""One for each sample. Stored as base64 of little-endian float32 values."""


def within(distances: Iterable[float], radius: float | Fraction) -> int:
    """The mask of the distances that are at most `radius`, which is rounded to float32 as they are."""
    (limit,) = struct.unpack("f", struct.pack("f", radius))
    return to_mask(distance <= limit for distance in distances)


def to_mask(flags: Iterable[bool]) -> int:
    return int("".join("1" if flag else "0" for flag in flags)[::-1] or "0", 2)


def members(mask: int) -> list[int]:
    return [index for index, bit in enumerate(bin(mask)[:1:-1]) if bit == "1"]
