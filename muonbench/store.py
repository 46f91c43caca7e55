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
_SIGNATURE_BYTES = 2**25


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def slug(text: str) -> str:
    """`text` as part of a file name on any system."""
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:100] or "model"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MuonbenchError(f"cannot write {path}: {error.strerror or error}") from error


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def write_atomic(path: Path, content: bytes | str) -> None:
    partial = _sibling(path, f"{os.getpid()}.partial")
    with _writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def require_replaceable(path: Path, signature: str, what: str) -> None:
    """A file is replaced only if it is empty, or if the pattern `signature` shows that it is an earlier `what`."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not re.search(signature.encode(), file.read(_SIGNATURE_BYTES)):
                raise MuonbenchError(f"{path} exists and is not {what}, so it is kept. Delete it, or give another path")


@contextmanager
def atomic_folder(path: Path, replace: bool = True) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` only once it is whole.

    Without `replace`, that fails if anything has been put at `path` in the meantime.
    """
    partial, old = _sibling(path, f"{os.getpid()}.partial"), _sibling(path, "old")
    with _writing(path):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            if path.exists() and replace:
                shutil.rmtree(old, ignore_errors=True)
                path.rename(old)
            elif path.exists():
                path.rmdir()
            partial.rename(path)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Delete what a killed process was writing in `folder`. The caller holds the folder's lock."""
    for name in glob.glob(".*.partial", root_dir=folder):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()


@contextmanager
def locked(lock_file: Path, what: object) -> Iterator[None]:
    """Refuse a second process on `what`. The system frees the lock when its holder dies."""
    lock = FileLock(lock_file, timeout=0)
    with _writing(lock_file):
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"another process is working on {what}; wait for it, or point --out at another folder") from None
    try:
        yield
    finally:
        lock.release()
