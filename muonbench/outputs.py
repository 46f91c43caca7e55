"""The one writer of every path that a user names.

An output replaces only what the same command wrote before, is locked while it is written, appears whole or not at all,
and names no folder of this machine.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from muonbench.errors import MuonbenchError
from muonbench.privacy import without_real_folders
from muonbench.store import file_digest, locked, sibling, write_synced, writing_to

LISTING = ".muonbench-files"
"""In a folder that has no manifest: the SHA-256 of each file that we wrote there."""
_PATIENCE_SECONDS = 120
_SIGNATURE_BYTES = 2**25


def _kept(path: Path, description: str) -> MuonbenchError:
    return MuonbenchError(f"{path} exists and is not {description}, so it is kept. Delete it, or give another path")


@dataclass(frozen=True)
class FileKind:
    description: str
    """As in "FILE exists and is not a report"."""
    signature: str | Callable[[Path], bool]
    """A pattern that every file of this kind holds, or a test of the file."""

    def require_replaceable(self, path: Path) -> None:
        """Call it before any long work, too."""
        if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or self._wrote(path))):
            raise _kept(path, self.description)

    def _wrote(self, path: Path) -> bool:
        if callable(self.signature):
            return self.signature(path)
        with path.open("rb") as file:
            return bool(re.search(self.signature.encode(), file.read(_SIGNATURE_BYTES)))


@dataclass(frozen=True)
class FolderKind:
    description: str
    """As in "FILE exists and is not one of the images of an earlier page"."""
    own_files: Callable[[Path], Collection[Path]]
    """The files that we wrote in such a folder, as far as it has no listing. Every other file is the user's."""
    listed: bool = True
    """Whether the folder gets a listing."""

    def files_in(self, folder: Path) -> set[Path]:
        """A listed file that the user has changed since is the user's."""
        if not (folder / LISTING).is_file():
            return set(self.own_files(folder))
        try:
            hashes = dict(json.loads((folder / LISTING).read_bytes()))
        except (TypeError, ValueError):
            hashes = {}
        listed = (path for path in _files(folder) if path.relative_to(folder).as_posix() in hashes)
        unchanged = {path for path in listed if hashes[path.relative_to(folder).as_posix()] == file_digest(path)}
        return unchanged | {folder / LISTING}

    def require_replaceable(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise _kept(path, "a folder")


def _files(folder: Path) -> list[Path]:
    """At any depth. A link counts as a file, and is not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        found += [Path(parent, name) for name in files]
        found += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
    return sorted(found)


def _public(content: str | bytes) -> bytes:
    return without_real_folders(content).encode() if isinstance(content, str) else content


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """It leaves no file behind."""
    lock_file = sibling(path, "lock")
    with locked(lock_file, path, _PATIENCE_SECONDS):
        try:
            yield
        finally:
            with suppress(OSError):  # On Windows, the release removes it.
                lock_file.unlink()


def _add_listing(folder: Path) -> None:
    hashes = {path.relative_to(folder).as_posix(): file_digest(path) for path in _files(folder)}
    write_synced(folder / LISTING, json.dumps(hashes, indent=1).encode())


def _copy_users_files(folder: Path, staged: Path, kind: FolderKind) -> None:
    ours = kind.files_in(folder)
    for path in _files(folder):
        if path in ours:
            continue
        copy = staged / path.relative_to(folder)
        if copy.is_file() and path.is_file() and file_digest(copy) == file_digest(path):
            continue
        if copy.exists():
            raise _kept(path, kind.description)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)


def _swap_folder(staged: Path, folder: Path) -> None:
    """No system renames onto a full folder, and Windows not even onto an empty one."""
    earlier = sibling(folder, "old")
    if folder.exists():
        folder.rename(earlier)
    staged.rename(folder)
    _remove(earlier)


def _finish_killed_swap(folder: Path) -> None:
    earlier = sibling(folder, "old")
    if earlier.is_dir() and not folder.exists():
        earlier.rename(folder)
    _remove(earlier)


@dataclass(frozen=True)
class _Part:
    path: Path
    prepare: Callable[[], None]
    """The last step that may fail or refuse."""
    put_in_place: Callable[[], object]


@dataclass
class Output:
    """Files and folders that belong together. `writing` makes one."""

    _held: ExitStack
    _parts: list[_Part] = field(default_factory=list)

    def _stage(self, path: Path) -> Path:
        """Locks `path`, and returns the hidden name under which its new content is made."""
        self._held.enter_context(_lock(path))
        staged = sibling(path, "partial")
        _remove(staged)  # A killed process may have left it.
        self._held.callback(_remove, staged)
        return staged

    def file(self, path: Path, content: str | bytes, kind: FileKind) -> None:
        """Text loses any absolute folder that it names. Bytes are written as they are."""
        kind.require_replaceable(path)
        with writing_to(path):
            staged = self._stage(path)
            write_synced(staged, _public(content))
        self._parts.append(_Part(path, partial(kind.require_replaceable, path), partial(staged.replace, path)))

    def folder(self, path: Path, kind: FolderKind) -> Path:
        """Returns an empty folder to fill. It takes the place of `path`, and the user's files there move with it."""
        kind.require_replaceable(path)
        if path.is_symlink() or path.name in ("", ".."):
            path = path.resolve()
        with writing_to(path):
            staged = self._stage(path)
            _finish_killed_swap(path)
            staged.mkdir()

        def prepare() -> None:
            if kind.listed:
                _add_listing(staged)
            if path.is_dir():
                _copy_users_files(path, staged, kind)

        self._parts.append(_Part(path, prepare, partial(_swap_folder, staged, path)))
        return staged

    def _commit(self) -> None:
        for part in self._parts:
            with writing_to(part.path):
                part.prepare()
        if len(self._parts) > 1:
            index = self._parts[-1].path
            with writing_to(index):
                index.unlink(missing_ok=True)
        for part in self._parts:
            with writing_to(part.path):
                part.put_in_place()


@contextmanager
def writing() -> Iterator[Output]:
    """Nothing changes unless the block ends well and every part has been written in full.

    Of several parts, the last must be the file that refers to the others, such as a page or a record. Its earlier
    version goes first and its new one comes last, so that not even a kill leaves it beside parts that are not its own.
    """
    with ExitStack() as held:
        output = Output(held)
        yield output
        output._commit()


def write(path: Path, content: str | bytes, kind: FileKind) -> None:
    """An output of one file."""
    with writing() as output:
        output.file(path, content, kind)


def append(path: Path, text: str) -> None:
    """For a file that other programs add to as well, as a CI job's summary. One write keeps the text in one piece."""
    with writing_to(path), path.open("ab", buffering=0) as file:
        file.write(_public(text))
