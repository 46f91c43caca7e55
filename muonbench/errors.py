"""Refusals, and the wording that they share."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {
    *("muonbench", "torch", "torchvision", "timm", "transformers", "pyautoattack", "robustbench"),
    *("numpy", "scipy", "PIL", "pydantic", "pydantic_core", "safetensors", "filelock", "tqdm"),
    *("pytorch_optimizer", "tensorboard", "rich", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "sympy"),
}


class MuonbenchError(Exception):
    """The base of every refusal. Its message is complete without a traceback."""

    exit_code = 2


class Diverged(MuonbenchError):
    """The training loss or the weights stopped being finite."""

    exit_code = 1


class Interrupted(MuonbenchError):
    """A signal stopped the work after its state was saved."""

    exit_code = 143


class Contradictory(MuonbenchError):
    """A record disagrees with itself."""


class Busy(MuonbenchError):
    """Another process holds the lock on this work."""


def unknown(kind: str, name: str, valid: Iterable[str], advice: str = "") -> MuonbenchError:
    """The refusal of a name that is not among `valid`, with the nearest one that is."""
    names = sorted(valid)
    nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(names) or 'none'}." if len(names) <= 20 else ""
    return MuonbenchError(f"unknown {kind} {name!r}.{hint}{choices} {advice}".strip())


def some(names: list[Any]) -> str:
    return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def brief(error: BaseException) -> str:
    """Someone else's exception as one line of our message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def from_extra(module: str, extra: str, what: str) -> Any:
    """A module that only an optional dependency provides, or the one line that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MuonbenchError(
            f"{what} the extra `{extra}`: pip install 'muonbench[{extra}]' ({brief(error)})"
        ) from error


def is_library(module: str | None) -> bool:
    """Whether a module of this name is Python's, ours or a dependency's. All others are the user's code."""
    return str(module).partition(".")[0] in _LIBRARIES


def _users_line(error: BaseException) -> str | None:
    frames = [
        f"{Path(frame.f_code.co_filename).name}, line {line}"
        for frame, line in walk_tb(error.__traceback__)
        if "__name__" in frame.f_globals and not is_library(frame.f_globals["__name__"])
    ]
    return frames[-1] if frames else None


def located(error: BaseException) -> str:
    """`brief`, with the last line of the user's own code that ran before the error."""
    line = _users_line(error)
    return brief(error) + (f", at {line}" if line else "")


@contextmanager
def blaming_user_code(what: str) -> Iterator[None]:
    """An exception that passed through the user's code, such as a plug-in, becomes a refusal that names the line."""
    try:
        yield
    except MuonbenchError:
        raise
    except Exception as error:
        if _users_line(error) is None or type(error).__name__.endswith("MemoryError"):
            raise
        raise MuonbenchError(f"{what} failed: {located(error)}") from error


def printable(text: str) -> str:
    """`text` on one line and inert: without control characters, lone surrogates or a command to a CI runner."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"##(?=\w*\[)", "## ", plain)


def inert_json(value: Any, indent: int | None = None) -> str:
    """JSON in which a CI runner finds no command."""
    return json.dumps(value, indent=indent).replace("##", "#\\u0023")
