"""A record that `attack --overwrite` has set out to replace.

The record is kept until its successor is whole, so that a stop loses nothing. But the gate must not take it for the
result of the newer attack, so an empty file in the work folder marks it. That file is named after the record's content,
and so marks nothing once any other record is in its place.
"""

from pathlib import Path

from muonbench.errors import MuonbenchError
from muonbench.store import WORK, digest, file_digest, write_atomic


def _mark_name(record: Path, content: str) -> str:
    return f"{digest(record.name)[:12]}-{content}.superseded"


def _mark_of(record: Path) -> Path:
    return record.parent / WORK / _mark_name(record, file_digest(record)[:12])


def mark_superseded(record: Path) -> None:
    if record.is_file():
        write_atomic(_mark_of(record), "")


def mark_current(record: Path) -> None:
    for mark in (record.parent / WORK).glob(_mark_name(record, "*")):
        mark.unlink(missing_ok=True)


def require_current(record: Path) -> None:
    if record.is_file() and any(_mark_of(path).exists() for path in (record, record.resolve())):
        raise MuonbenchError(
            f"a newer attack on {record} has not finished, so the record there is that of an earlier one. Run that"
            " attack again. If the earlier record is the one that you want, run its own command without --overwrite"
        )
