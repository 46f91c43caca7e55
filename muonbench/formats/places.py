"""Paths in files that people publish.

An absolute path names its owner, so `/home/ada/photos` is stored as `[3f2a9c1d]/photos`. The user's own state folder
remembers which folder that hash stands for. Anyone else gives --dataset or --model.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer

from muonbench.errors import MuonbenchError
from muonbench.privacy import without_folders
from muonbench.store import digest, write_atomic

_HIDDEN = re.compile(r"\[([0-9a-f]{8})\]/(.*)")


def _memory(key: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "muonbench", "folders", key)


def hidden(value: Any, remember: bool = False) -> Any:
    """`value`, or the values of this table or list, with a hash for the folder of each absolute path."""
    if isinstance(value, dict):
        return {name: hidden(item, remember) for name, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, remember) for item in value]
    if not (isinstance(value, str) and os.path.isabs(value)):
        return value
    path = Path(value)
    key = digest(path.parent.as_posix())[:8]
    if remember:
        with suppress(MuonbenchError):  # Without a writable home, the user names the path again.
            write_atomic(_memory(key), os.fsencode(path.parent))
    return f"[{key}]/{path.name}"


def revealed(value: Any) -> Any:
    """Undoes `hidden`, for the folders that this user's state remembers."""
    if isinstance(value, dict):
        return {name: revealed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [revealed(item) for item in value]
    if isinstance(value, str) and (match := _HIDDEN.fullmatch(value)) and os.path.isfile(_memory(match[1])):
        return Path(os.fsdecode(_memory(match[1]).read_bytes()), match[2]).as_posix()
    return value


_STORED_HIDDEN = AfterValidator(revealed), PlainSerializer(lambda value: hidden(value, True), when_used="json")
Place = Annotated[str, *_STORED_HIDDEN]
"""A path that will be opened again: whole in memory, and hidden in the file."""
Arguments = Annotated[dict[str, Any], *_STORED_HIDDEN]
"""Options, any of which may be such a path."""
Described = Annotated[dict[str, Any], AfterValidator(hidden)]
"""Options that are only shown and compared, so that their paths stay hidden."""
Message = Annotated[str, AfterValidator(without_folders)]
