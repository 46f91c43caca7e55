"""The gate: does a record meet its floors, and is it as robust as its baseline?"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from muonbench.errors import MuonbenchError, unknown
from muonbench.records import UNRELIABLE, Record, members
from muonbench.reporting.leaderboard import protocol_label
from muonbench.reporting.stats import Change
from muonbench.specs.documents import validate
from muonbench.specs.threat import label
from muonbench.specs.thresholds import Thresholds

Status = Literal["pass", "fail", "inconclusive"]
_LISTED = 20
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    newly_broken: list[int] = field(default_factory=list)

    @property
    def text(self) -> str:
        more = f" and {len(self.newly_broken) - _LISTED} more" if len(self.newly_broken) > _LISTED else ""
        listed = ", ".join(map(str, self.newly_broken[:_LISTED]))
        return self.message + (f" Newly broken samples: {listed}{more}." if listed else "")


@dataclass(frozen=True)
class Verdict:
    model: str
    checks: list[Check]
    strict: bool

    @property
    def status(self) -> Status:
        statuses = {check.status for check in self.checks}
        return "fail" if "fail" in statuses else "inconclusive" if "inconclusive" in statuses else "pass"

    @property
    def failures(self) -> list[Check]:
        return [c for c in self.checks if c.status == "fail" or (self.strict and c.status == "inconclusive")]


def _require_comparable(record: Record, baseline: Record) -> None:
    ours, theirs = record.question, baseline.question
    for part, describe in (
        ("samples", lambda r: f"{r.samples} images of {r.data.name} ({r.data.sha256[:8]})"),
        ("threats", lambda r: ", ".join(map(str, r.threats))),
        ("protocol", lambda r: f"{protocol_label(r)} ({r.protocol.sha256[:8]})"),
    ):
        if ours[part] != theirs[part]:
            raise MuonbenchError(
                f"the record and its baseline are not comparable: one has {describe(record)}, the other"
                f" {describe(baseline)}. Attack both alike"
            )


def _trust(record: Record) -> Check:
    if flags := sorted(UNRELIABLE.intersection(record.flags)):
        return Check("trust", "fail", f"The evaluation is unreliable ({', '.join(flags)}). {' '.join(record.warnings)}")
    return Check("trust", "pass", " ".join(["No sign of gradient masking.", *record.warnings]))


def _floor(record: Record, metric: str, floor: float) -> Check:
    if metric not in record.masks:
        raise unknown("metric of this record", metric, record.masks)
    accuracy = 100 * record.masks[metric].bit_count() / record.samples
    met = accuracy >= floor - _ROUNDING
    message = f"{label(metric)} accuracy is {accuracy:.2f}%, {'at least' if met else 'under'} the floor of {floor:g}%."
    return Check(f"{metric} floor", "pass" if met else "fail", message)


def _compare(record: Record, baseline: Record, thresholds: Thresholds) -> Iterator[Check]:
    # Under one norm the union is that norm, and is no second chance of a false alarm.
    alpha = thresholds.alpha / (len(record.masks) - (len(record.headline) == 1))
    for metric, after in record.masks.items():
        before = baseline.masks[metric]
        change = Change.between(before, after)
        old, new = (100 * mask.bit_count() / record.samples for mask in (before, after))
        message = f"{label(metric)} went from {old:.2f}% to {new:.2f}% ({change.lost} lost, {change.gained} gained)"
        status: Status
        if new > old and metric != "clean" and record.model.weights_sha256 == baseline.model.weights_sha256:
            status, cause = "fail", ", but the weights are unchanged: the attack got weaker."
        elif old - new <= thresholds.max_drop + _ROUNDING:
            status, cause = "pass", f", within the allowed drop of {thresholds.max_drop:g}."
        elif change.p_drop < alpha:
            status, cause = "fail", f": more than {thresholds.max_drop:g} allowed, and real (p = {change.p_drop:.2g})."
        else:
            needed = change.samples_to_settle(record.samples, alpha)
            status = "inconclusive"
            cause = f", which may be chance (p = {change.p_drop:.2g}). About {needed:,} samples would settle it."
        yield Check(f"{metric} against baseline", status, message + cause, members(before & ~after))


def judge(record: Record, baseline: Record | None, thresholds: Thresholds) -> Verdict:
    for name, each in (("record", record), ("baseline", baseline)):
        if each and not each.complete:
            raise MuonbenchError(f"the {name} is incomplete: some samples errored or were not tried. Attack again")
    checks = [_trust(record), *(_floor(record, metric, floor) for metric, floor in thresholds.min.items())]
    if baseline:
        _require_comparable(record, baseline)
        checks += _compare(record, baseline, thresholds)
    elif "max_drop" in thresholds.model_fields_set and not thresholds.min:
        raise MuonbenchError("an allowed drop needs a baseline to compare with: give --baseline")
    return Verdict(record.model.name, checks, thresholds.strict)


def _record(source: Any) -> Record:
    return Record.load(source) if isinstance(source, str | Path) else getattr(source, "record", source)


def assert_robust(
    result: Any, baseline: Any = None, *, max_drop: float | None = None, strict: bool = False, **floors: float
) -> None:
    """For a test: `assert_robust(result, "baseline.json", union=35)`, with floors in percent.

    `result` and `baseline` are each what `evaluate` returned, a record, or a record's path.
    """
    __tracebackhide__ = True
    given = {"min": floors, "strict": strict} | ({} if max_drop is None else {"max_drop": max_drop})
    verdict = judge(_record(result), baseline and _record(baseline), validate(Thresholds, given, "assert_robust"))
    if verdict.failures:
        raise AssertionError("\n".join(check.text for check in verdict.failures))
