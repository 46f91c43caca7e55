"""Short hashes of single images, by which a model knows its training images under any name."""

import base64
import hashlib
from collections.abc import Iterable

import numpy as np

_BYTES = 6
"""Among a million training images, ten thousand others have a false match once in 28,000 evaluations."""
MOST_KEPT = 3_000_000
"""More would not fit in a manifest. Those that are kept are then a random sample, which still finds most leaks."""


def fingerprint(pixels: np.ndarray) -> bytes:
    """The hash of one uint8 image, (channels, height, width). Grey is the same in one channel and in three."""
    grey = len(pixels) == 3 and np.array_equal(pixels[0], pixels[1]) and np.array_equal(pixels[0], pixels[2])
    return hashlib.sha256((pixels[:1] if grey else pixels).tobytes()).digest()[:_BYTES]


def pack(fingerprints: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(fingerprints))[:MOST_KEPT])).decode()


def unpack(text: str) -> set[bytes]:
    joined = base64.b64decode(text)
    return {joined[start : start + _BYTES] for start in range(0, len(joined), _BYTES)}
