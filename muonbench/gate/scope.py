"""Whether a record has the mask and the list of errors that its floors were set for."""

import shlex

from muonbench.errors import MuonbenchError
from muonbench.formats.criterion import numbered_mistakes
from muonbench.formats.record import Record
from muonbench.gate.thresholds import Thresholds


def _errors_flag(record: Record) -> str:
    names = record.data.class_names
    pairs = record.protocol.criterion.spelt_errors(record.data.class_name if names else str)
    return shlex.join(["--errors", ",".join(pairs)])


def require_named_scope(record: Record, thresholds: Thresholds) -> None:
    """A gate that names a mask or a list of errors takes only records with the same."""
    protocol = record.protocol
    if thresholds.errors and numbered_mistakes(thresholds.errors, record.data.class_names) != protocol.errors:
        theirs = f"was made with {_errors_flag(record)}" if protocol.errors else "counts every mistake"
        raise MuonbenchError(f"the gate requires other --errors than the record's, which {theirs}. Give both the same")
    if thresholds.mask is not None:
        from muonbench.formats.regions import digest_for  # NumPy and Pillow would slow every other gate.

        if protocol.mask is None:
            raise MuonbenchError("the gate requires a mask, and the record has none. Attack again with that --mask")
        if digest_for(thresholds.mask, record.data) != protocol.mask.sha256:
            raise MuonbenchError("the gate requires another mask than the record's. Attack again with that --mask")


def require_floor_in_scope(record: Record, thresholds: Thresholds, floor: str, is_attacked: bool = True) -> None:
    """A floor that was set without a mask or a list of errors is about any change and any mistake."""
    protocol = record.protocol
    unnamed = []
    if protocol.mask and thresholds.mask is None and is_attacked:
        unnamed.append(shlex.join(["--mask", protocol.mask.source or "MASK"]))
    if protocol.errors and not thresholds.errors:
        unnamed.append(_errors_flag(record))
    if unnamed:
        raise MuonbenchError(
            f"the floor on {floor} is about any change and any mistake, and the record counts only some. Attack again"
            f" without a mask and a list of errors or, if it is meant for them, give the gate {' '.join(unnamed)}"
        )
