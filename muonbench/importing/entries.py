"""The small values that a checkpoint holds beside its weights, at any depth: arguments, configurations, transforms."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_DEEPEST = 8
_MOST_VALUES = 4
"""A larger tensor is not a value for each channel."""
_MOST_STEPS = 32
"""A longer list of tables is a history, and not a pipeline."""
_OF_CLASSES = re.compile(r"(?<![a-z])(class|classes|labels?)(?![a-z])")
_OF_THE_OPTIMISATION = re.compile(r"optimi[sz]er|scheduler|scaler|callbacks|loops|rng|random_state", re.IGNORECASE)


def words(name: str) -> list[str]:
    """Those of `IMG_SIZE`, `imgSize` or `img-size`, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)]


class Entry(NamedTuple):
    path: tuple[str, ...]
    value: Any
    """A number, a text, a switch, a list, or a table of class names."""
    is_tensor: bool = False

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def name(self) -> str:
        """The last part of its key, in snake case. A bare `size` says little without the part before it."""
        parts = self.key.split(".")
        return "_".join(words("_".join(parts[-2:] if parts[-1].lower() == "size" else parts[-1:])))

    @property
    def option(self) -> str:
        """The option of a constructor that it would be. timm's training script shortens one."""
        return "global_pool" if self.name == "gp" else self.name

    @property
    def context(self) -> set[str]:
        """The words of the tables that it lies in."""
        return set(words(self.key.rpartition(".")[0]))

    def __str__(self) -> str:
        shown = repr([round(each, 4) for each in self.value] if self.is_tensor else self.value)
        return f"{self.key}={shown if len(shown) <= 48 else shown[:45] + '...'}"


def _is_table_of_names(content: Mapping[Any, Any], key: str) -> bool:
    """Its key says so, or it has indices by name, or names by index."""
    if len(content) < 2 or not all(map(_is_plain, content.values())):
        return False
    if _OF_CLASSES.search("_".join(words(key))):
        return True
    if all(type(value) is int for value in content.values()):
        return set(content.values()) in (set(range(len(content))), set(range(1, len(content) + 1)))
    return all(str(index).isdecimal() and isinstance(name, str) for index, name in content.items())


def _is_small_array(content: Tensor | np.ndarray) -> bool:
    if isinstance(content, Tensor):
        is_real = content.layout == torch.strided and not (
            content.is_complex() or content.is_quantized or content.is_meta
        )
    else:
        is_real = content.dtype.kind in "biuf"
    return is_real and 0 < math.prod(content.shape) <= _MOST_VALUES


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | np.generic)


def _as_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_lists(each) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def _parts(content: Any) -> list[tuple[str, Any]]:
    """A step of a pipeline goes by its kind, as in `transforms.CenterCrop.size`."""
    if isinstance(content, Mapping):
        return [(str(key), value) for key, value in content.items()]
    if isinstance(content, list | tuple):
        steps = content if len(content) <= _MOST_STEPS else ()
        kinds = (
            step.get("type", place) if isinstance(step, Mapping) else type(step).__name__
            for place, step in enumerate(steps)
        )
        return list(zip(map(str, kinds), steps, strict=True))
    attributes = {} if isinstance(content, type) else getattr(content, "__dict__", {})
    return [(name, value) for name, value in attributes.items() if not name.startswith("_") and name != "training"]


def _entries(content: Any, path: tuple[str, ...], visited: dict[int, Any]) -> Iterator[Entry]:
    """`visited` keeps each object alive, so that no other gets its id."""
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):  # The header of a safetensors file holds only text.
            content = json.loads(content.replace("(", "[").replace(")", "]") if content.startswith("(") else content)
    if isinstance(content, Enum):
        content = content.value
    if isinstance(content, np.ndarray) and content.dtype.kind in "UO":
        content = content.tolist()
    if isinstance(content, Tensor | np.ndarray):
        if _is_small_array(content):
            yield Entry(path, content.flatten().tolist(), is_tensor=True)
    elif _is_plain(content):
        yield Entry(path, _as_lists(content))
    elif path and isinstance(content, Mapping) and _is_table_of_names(content, path[-1]):
        yield Entry(path, {key: _as_lists(value) for key, value in content.items()})
    elif len(path) < _DEEPEST and id(content) not in visited:
        visited[id(content)] = content
        for name, value in _parts(content):
            if not _OF_THE_OPTIMISATION.search(name):
                yield from _entries(value, (*path, name), visited)


def entries_of(content: Any) -> list[Entry]:
    """An entry that is empty says nothing, and is left out."""
    return [entry for entry in _entries(content, (), {}) if entry.path and entry.value not in ("", [])]
