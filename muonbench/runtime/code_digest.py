"""A hash of the user's own code behind an object, and of the values that this code reads."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muonbench.errors import is_library

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype)
_MOST_OBJECTS = 200_000


def _is_foreign(module: str | None, own: set[str]) -> bool:
    """Whether it belongs to an installed package, other than the `own` packages that hold the plug-ins."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    return is_library(module) or (installed and str(module).partition(".")[0] not in own)


def _names(code: CodeType) -> list[str]:
    """The global and attribute names that `code`, and the functions inside it, use."""
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _read_by(function: FunctionType, own: set[str]) -> Iterator[Any]:
    names = _names(function.__code__)
    cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    for value in (*cells, *(function.__globals__[name] for name in names if name in function.__globals__)):
        if isinstance(value, ModuleType) and not _is_foreign(value.__name__, own):
            yield from (vars(value)[name] for name in names if name in vars(value))
        elif not isinstance(value, list | set):  # Outside an object, these are mostly logs that grow with each call.
            yield value


def _parts(value: Any, own: set[str]) -> Iterable[Any]:
    """What `value` is made of. An installed package's functions and classes count by their names alone."""
    match value:
        case Tensor():
            return [value.detach().cpu().double().numpy()] if value.layout == torch.strided else []
        case np.ndarray():
            return [hashlib.sha256(value.tobytes()).hexdigest()]
        case CodeType():
            return [value.co_code, *value.co_names, *value.co_consts]
        case ModuleType():
            return [value.__name__]
        case FunctionType() | type() if _is_foreign(value.__module__, own):
            return [value.__qualname__]
        case FunctionType():
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_read_by(value, own)]
        case type():
            private = ("__module__", "__doc__", "__firstlineno__", "__pydantic", "__signature__", "_abc_")
            return [*value.__bases__, *(item for name, item in vars(value).items() if not name.startswith(private))]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case dict():
            return [part for item in value.items() for part in item]
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        case torch.jit.ScriptModule():
            return [*(getattr(module, "code", "") for module in value.modules()), value.state_dict()]
    transparent = isinstance(value, nn.Module) or not _is_foreign(type(value).__module__, own)
    attributes = getattr(value, "__dict__", {}) if transparent else {}
    return [type(value), attributes, getattr(value, "__wrapped__", None)]


def code_digest(*roots: Any) -> str:
    """Follows classes, attributes, closures and globals from `roots`. It depends on Python's version."""
    sha, waiting = hashlib.sha256(), list(roots)
    seen: dict[int, Any] = {}
    own = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots}
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            sha.update(ascii(value).encode() + b",")
        elif id(value) not in seen:
            seen[id(value)] = value  # Holding it keeps its id from being used again.
            waiting += _parts(value, own)
    return sha.hexdigest()
