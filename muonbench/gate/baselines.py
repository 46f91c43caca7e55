"""Whether a baseline can show that a record is no worse. One that can't would pass any model, so it is refused."""

from collections.abc import Callable, Collection, Iterator

from muonbench.errors import MuonbenchError
from muonbench.formats import identity
from muonbench.formats.record import Record
from muonbench.gate.thresholds import DEFAULT_DROP, Thresholds
from muonbench.reporting.leaderboard import protocol_label

RENEW = "To renew the baseline, run `muonbench attack` on the baseline's model with --out BASELINE --overwrite."

_PARTS: dict[str, Callable[[Record], str]] = {
    "images": lambda record: f"{record.data.given} images of {record.data.name} ({record.data.sha256[:8]})",
    "input size": lambda record: f"the input size {'×'.join(map(str, record.data.input_size or ()))}",
    "threats": lambda record: ", ".join(map(str, record.threats)),
    "corrupted images": lambda record: ", ".join(f"{each.title} ({each.sha256[:8]})" for each in record.averages),
    "mask": lambda record: f"the mask {record.protocol.mask.sha256[:8]}" if record.protocol.mask else "no mask",
    "errors that count": lambda record: record.protocol.criterion.describe(record.data.class_name) or "any mistake",
    identity.ATTACKS: lambda record: f"{protocol_label(record)} ({record.protocol.sha256[:8]})",
    identity.PLUGIN_CODE: lambda record: f"the plug-in code {(record.protocol.plugin_code or 'none')[:8]}",
}
"""How a message names the parts of a question that need more than their value."""


def _described(record: Record, part: str) -> str:
    return _PARTS[part](record) if part in _PARTS else f"the {part} {record.question[part] or 'none'}"


def require_comparable(record: Record, baseline: Record) -> None:
    """The two must answer one question."""
    if parts := identity.differences(baseline.question, record.question):
        raise MuonbenchError(
            f"the record and its baseline are not comparable: one has {_described(record, parts[0])}, the other"
            f" {_described(baseline, parts[0])}. Attack both alike"
        )


def _require_as_strong(record: Record, baseline: Record) -> None:
    ours = record.protocol
    theirs = baseline.protocol
    if ours.revision < theirs.revision:
        raise MuonbenchError(
            f"the record is from older attacks (revision {ours.revision}) than its baseline ({theirs.revision}), so it"
            " may be too high. Attack again with --overwrite, and with a muonbench no older than the baseline's"
        )
    if theirs.gradients_from and not ours.gradients_from:
        raise MuonbenchError(
            "the baseline's attacks had the gradients of a twin, and the record's had none, so it may be too high."
            " Attack again with --gradients-from, or make the baseline again without it"
        )
    if theirs.autoattack and not ours.autoattack:
        raise MuonbenchError(
            "AutoAttack ran whole on the baseline, and not on the record, so it may be too high. The record's warnings"
            " say what to mend"
        )


def unaccepted_flags(record: Record, accepted: Collection[str]) -> list[str]:
    return [flag for flag in record.unreliable_flags if flag not in accepted]


def _robust_counts(baseline: Record) -> Iterator[float]:
    """For each threat at each size, and for each curve, how many images could still be lost."""
    yield from (entry.survived.bit_count() for entry in baseline.outcomes)
    yield from (metric.count for metric in baseline.metrics.values() if metric.kind != "clean")
    yield from (sum(distance > 0 for distance in distances) for distances in baseline.distance.values())


def _require_something_to_lose(baseline: Record, thresholds: Thresholds) -> None:
    most = max(_robust_counts(baseline))
    # An allowance above the default is the user's own choice.
    if most <= 1 or 100 * most / baseline.samples <= min(thresholds.max_drop, DEFAULT_DROP):
        raise MuonbenchError(
            f"the baseline has at most {most:g} robust images of {baseline.samples:,}, so no model could fail against"
            " it. Attack both with --curve, which compares how small a change is enough, or at a smaller --eps"
        )


def require_usable(record: Record, baseline: Record, thresholds: Thresholds) -> None:
    require_comparable(record, baseline)
    _require_as_strong(record, baseline)
    if flags := unaccepted_flags(baseline, thresholds.accept):
        raise MuonbenchError(
            f"the baseline is unreliable ({', '.join(flags)}), so a comparison with it shows nothing."
            f" {' '.join(baseline.warnings)} Mend that and make the baseline again with --overwrite, or give"
            f" --accept {','.join(flags)}"
        )
    _require_something_to_lose(baseline, thresholds)


def warnings_about(baseline: Record, record: Record) -> Iterator[str]:
    if record.data.input_size and not baseline.data.input_size:
        yield f"The baseline does not say at which size its images were attacked, so that was not compared. {RENEW}"
    if record.protocol.plugin_code and baseline.protocol.plugin_code is None:
        yield f"The baseline does not hold the code of its plug-ins, so that was not compared. {RENEW}"
    if baseline.protocol.revision < record.protocol.revision:
        yield f"The attack got stronger since the baseline was made, so a drop may not be the model's. {RENEW}"
    if baseline.unreliable:
        yield f"The baseline is unreliable ({', '.join(baseline.unreliable_flags)}), which you have accepted."
