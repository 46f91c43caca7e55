"""The folder of counterexamples beside a record, and whose it is.

A record that is copied, as over a baseline, still names the folder of the original, which the next attack replaces. So
the folder says which evaluation its images are from.
"""

import re
from contextlib import suppress
from pathlib import Path

from muonbench.errors import MuonbenchError
from muonbench.formats.record import Record
from muonbench.outputs import FolderKind

OWNER = ".evaluation"
"""This file holds the identity of the record."""
_SUFFIX = ".adversarial"


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(r".+-\d{5,}\.safetensors", path.name)]


COUNTEREXAMPLES = FolderKind("a file of counterexamples", _own_files)


def folder_for(record_path: Path) -> Path:
    """Where the counterexamples of a new record go. A folder that the user keeps other files in is refused."""
    folder = record_path.with_suffix(_SUFFIX)
    visible = {path for path in folder.glob("*") if not path.name.startswith(".")}
    if folder.is_file() or visible - COUNTEREXAMPLES.files_in(folder):
        raise MuonbenchError(f"{folder} holds more than counterexamples, so it is kept. Use another --out")
    return folder


def _owner(folder: Path) -> str | None:
    """Without the file that names it, a folder belongs to the record that it is named after."""
    with suppress(OSError, ValueError):
        return (folder / OWNER).read_text("utf-8")
    with suppress(MuonbenchError):
        return Record.load(folder.with_suffix(".json")).identity
    return None


def saved_folder(record_path: Path, record: Record) -> Path | None:
    """The folder that holds this record's own counterexamples, if there still is one."""
    if not record.counterexamples:
        return None
    folder = record_path.parent / Path(record.counterexamples).name
    return folder if folder.is_dir() and _owner(folder) in (None, record.identity) else None
