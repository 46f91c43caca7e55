"""Paths, locks and atomic writes: a reader sees a file whole or not at all."""

import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from muonbench.errors import Busy, MuonbenchError

CHECKPOINTS = Path("checkpoints")
RESULTS = Path("results")
WORK = ".muonbench-work"
_SLUG_BYTES = 180
"""Most file systems take 255 bytes for a name, and one character may take four."""


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def slug(text: str) -> str:
    """`text` as part of a file name on any system."""
    plain = re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:100]
    return plain.encode()[:_SLUG_BYTES].decode(errors="ignore") or "model"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Makes the folder of `path`, and turns a failure of the system into a refusal that names `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MuonbenchError(f"cannot write {path}: {error.strerror or error}") from error


def sibling(path: Path, suffix: str) -> Path:
    """A hidden name beside `path`, which fits the file system however long that of `path` is."""
    return path.with_name(f".{path.name[:24]}.{digest(path.name)[:8]}.{suffix}")


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, content: bytes | str) -> None:
    """For a file in a folder that is wholly ours. A path that the user names goes through `outputs`."""
    partial = sibling(path, f"{os.getpid()}.partial")
    with writing_to(path):
        try:
            write_synced(partial, content.encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete what a killed process was writing in `folder`. The caller holds the folder's lock."""
    for name in glob.glob(".*.partial", root_dir=folder):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()


@contextmanager
def locked(lock_file: Path, what: object, patience: float = 0) -> Iterator[None]:
    """Refuse a second process on `what`, after `patience` seconds. The system frees the lock when its holder dies."""
    lock = FileLock(lock_file, timeout=patience)
    with writing_to(lock_file):
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"another process is working on {what}; wait for it, or point --out at another folder") from None
    try:
        yield
    finally:
        lock.release()
