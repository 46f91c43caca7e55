"""The gate: does a record meet its floors, and is it as robust as its baseline?"""

import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any, Literal, NamedTuple

from muonbench.errors import MuonbenchError, printable, unknown
from muonbench.formats.documents import validate
from muonbench.formats.identity import same_model
from muonbench.formats.record import Record, members
from muonbench.formats.threat import Threat, format_radius, label, norm_name, parse_threats
from muonbench.gate.thresholds import Thresholds
from muonbench.reporting.classes import by_class
from muonbench.reporting.details import distance_text
from muonbench.reporting.leaderboard import protocol_label
from muonbench.reporting.stats import Change

log = logging.getLogger(__name__)

Status = Literal["pass", "fail", "inconclusive"]
WORST_CLASS = "worst-class"
_LISTED = 20
_ROUNDING = 1e-9
_RENEW = "To renew the baseline, run `muonbench attack` on the baseline's model with --out BASELINE --overwrite."


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    newly_broken: list[str] = field(default_factory=list)
    """The samples, by file and class as far as the record knows them."""

    @property
    def text(self) -> str:
        more = f" and {len(self.newly_broken) - _LISTED} more" if len(self.newly_broken) > _LISTED else ""
        listed = ", ".join(self.newly_broken[:_LISTED])
        return self.message + (f" Newly broken samples: {listed}{more}." if listed else "")


@dataclass(frozen=True)
class Verdict:
    model: str
    checks: list[Check]
    strict: bool
    warnings: list[str] = field(default_factory=list)
    """What the reader should know before the checks. None of it fails the gate."""
    next_step: str = ""
    """What to do about a failure."""
    command: str = "check"

    @property
    def status(self) -> Status:
        statuses = {check.status for check in self.checks}
        return "fail" if "fail" in statuses else "inconclusive" if "inconclusive" in statuses else "pass"

    @property
    def failures(self) -> list[Check]:
        return [c for c in self.checks if c.status == "fail" or (self.strict and c.status == "inconclusive")]


class Metric(NamedTuple):
    """One accuracy of a record."""

    title: str
    """With its radius, such as `L∞ 8/255`."""
    mask: int


def _metrics(record: Record, required: Iterable[Threat] = ()) -> dict[str, Metric]:
    """`clean`, each norm and `union`: at the `required` radii, and in the other norms at the record's largest."""
    attacked, chosen = {entry.threat: entry for entry in record.outcomes}, record.headline
    for threat in required:
        if threat not in attacked:
            raise MuonbenchError(
                f"the gate requires {threat}, but the record has {', '.join(map(str, attacked))}. Attack again with"
                f" --eps {threat.norm}={format_radius(threat.radius)}"
            )
        chosen[threat.norm] = attacked[threat]
    norms = {norm: Metric(str(entry.threat), entry.survived) for norm, entry in chosen.items()}
    titles, masks = zip(*norms.values(), strict=True)
    union = Metric(f"Union ({', '.join(titles)})", reduce(and_, masks))
    return {"clean": Metric("Clean", record.correct), **norms, "union": union}


def require_comparable(record: Record, baseline: Record) -> None:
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
    if flags := record.unreliable_flags:
        return Check("trust", "fail", f"The evaluation is unreliable ({', '.join(flags)}). {' '.join(record.warnings)}")
    threats = ", ".join(str(entry.threat) for entry in record.outcomes)
    masking = (
        "No sign of gradient masking."
        if record.tested_for_masking
        else "Gradient masking was not tested: that takes attacks with and without gradients, as in the suite fast."
    )
    return Check("trust", "pass", f"The evaluation is complete, under {threats}. {masking}")


def _floor(name: str, metrics: dict[str, Metric], floor: float, record: Record) -> Check:
    if name == norm_name(WORST_CLASS):
        name, worst = WORST_CLASS, min(by_class(record, metrics["union"].mask).values())
        title = f"For the worst class, {worst.name} ({worst.images} images), {metrics['union'].title}"
        accuracy = 100 * worst.share
    elif name in metrics:
        title, accuracy = metrics[name].title, 100 * metrics[name].mask.bit_count() / record.samples
    else:
        raise unknown("metric of this record", name, [*metrics, WORST_CLASS])
    met = accuracy >= floor - _ROUNDING
    message = f"{title} accuracy is {accuracy:.2f}%, {'at least' if met else 'under'} the floor of {floor:g}%."
    return Check(f"{name} floor", "pass" if met else "fail", message)


def _distance_floor(record: Record, floor: Threat) -> Check:
    if floor.norm not in record.distance:
        raise MuonbenchError(f"the record has no {label(floor.norm)} distances: attack again with --curve in that norm")
    attacked, median = record.headline[floor.norm].threat, record.median_distance[floor.norm]
    if floor.radius > attacked.radius:
        raise MuonbenchError(
            f"the floor {floor} lies beyond the attacked radius, {attacked}: attack with a larger --eps"
        )
    met = median >= float(floor.radius)
    side = "at least" if met else "under"
    message = f"The median distance is {distance_text(median, attacked)}, {side} the floor of {floor}."
    return Check(f"{floor.norm} distance floor", "pass" if met else "fail", message)


def _pairs(record: Record, baseline: Record) -> dict[str, tuple[str, int | None, int]]:
    """By the check's name: a title, the record's mask if it has one, and the baseline's, for every radius."""
    ours = {entry.threat: entry.survived for entry in record.outcomes}
    pairs: dict[str, tuple[str, int | None, int]] = {"clean": ("Clean", record.correct, baseline.correct)}
    for entry in baseline.outcomes:
        name = entry.norm if entry.threat in baseline.threats else f"{entry.norm} {entry.radius}"
        pairs[name] = (str(entry.threat), ours.get(entry.threat), entry.survived)
    return pairs | {"union": ("Union", record.masks["union"], baseline.masks["union"])}


def _compare(record: Record, baseline: Record, thresholds: Thresholds) -> Iterator[Check]:
    pairs, allowed = _pairs(record, baseline), thresholds.max_drop
    # Under one norm the union is that norm, and is no second chance of a false alarm.
    alpha = thresholds.alpha / (len(pairs) - (len(record.headline) == 1))
    unchanged = same_model(record.model, baseline.model)
    # Equal weights, which are all that an older record shows, may have been behind another defence.
    certain = unchanged and bool(
        (record.model.identity and baseline.model.identity) or record.correct == baseline.correct
    )
    for name, (title, after, before) in pairs.items():
        if after is None:
            yield Check(
                f"{name} against baseline", "inconclusive", f"The baseline has {title}, and the record has not."
            )
            continue
        change = Change.between(before, after)
        old, new = (100 * mask.bit_count() / record.samples for mask in (before, after))
        message = f"{title} went from {old:.2f}% to {new:.2f}% ({change.lost} lost, {change.gained} gained)"
        status: Status
        if unchanged and name != "clean" and Change.between(after, before).p_drop < alpha:
            status, cause = "fail", ", but the model is unchanged: the attack got weaker."
        elif old - new <= allowed + _ROUNDING:
            status, cause = "pass", f", within the allowed drop of {allowed:g}."
        elif change.p_drop < alpha:
            status, cause = "fail", f": more than {allowed:g} allowed, and real (p = {change.p_drop:.2g})."
            cause += f" The model is unchanged, so the attack got stronger. {_RENEW}" * (certain and name != "clean")
        elif certain:
            status, cause = (
                "pass",
                ". The model is unchanged, and so few verdicts can differ by the seed or the device.",
            )
        else:
            needed = change.samples_to_settle(record.samples, alpha)
            status = "inconclusive"
            cause = f", which may be chance (p = {change.p_drop:.2g}). About {needed:,} samples would settle it."
        yield Check(
            f"{name} against baseline",
            status,
            message + cause,
            [*map(record.data.sample_name, members(before & ~after))],
        )


def _warnings(record: Record, baseline: Record | None, thresholds: Thresholds) -> Iterator[str]:
    if not (baseline or thresholds.min or thresholds.min_distance):
        yield "No threshold is set, so any accuracy passes. Give --min or --baseline, or set them in [tool.muonbench]."
    yield from () if record.unreliable else record.warnings
    if baseline and baseline.unreliable:
        yield f"The baseline is unreliable ({', '.join(baseline.unreliable_flags)}), so it may be too high. {_RENEW}"
    if baseline and baseline.protocol.revision < record.protocol.revision:
        yield f"The attack got stronger since the baseline was made, so a drop may not be the model's. {_RENEW}"
    if baseline and baseline.protocol.revision > record.protocol.revision:
        yield "The record is from older attacks than its baseline, so it may be too high. Attack with --overwrite."


def _next_step(failures: list[Check], path: str | Path | None, baseline: Path | None) -> str:
    names, own = {check.name for check in failures}, shlex.quote(str(path or "RECORD"))
    if "trust" in names:
        return "Follow the warning above, and attack again with --overwrite."
    compared, earlier = (
        any(name.endswith("against baseline") for name in names),
        shlex.quote(str(baseline or "BASELINE")),
    )
    look = f"See what broke: `muonbench show {own}{f' --baseline {earlier}' * compared} --out broken`."
    return look + f" To accept this result as the new baseline, copy {own} over {earlier}." * compared


def judge(record: Record, baseline: Record | None, thresholds: Thresholds, path: str | Path | None = None) -> Verdict:
    """`path` is the record's file, for the advice."""
    for name, each in (("record", record), ("baseline", baseline)):
        if each and not each.complete:
            raise MuonbenchError(f"the {name} is incomplete: some samples errored or were not tried. Attack again")
    if not baseline and "max_drop" in thresholds.model_fields_set:
        raise MuonbenchError("an allowed drop needs a baseline to compare with: give --baseline")
    metrics = _metrics(record, thresholds.threats)
    checks = [_trust(record), *(_floor(name, metrics, floor, record) for name, floor in thresholds.min.items())]
    checks += [_distance_floor(record, floor) for floor in parse_threats(thresholds.min_distance)]
    if baseline:
        require_comparable(record, baseline)
        checks += _compare(record, baseline, thresholds)
    verdict = Verdict(record.model.name, checks, thresholds.strict, list(_warnings(record, baseline, thresholds)))
    return (
        replace(verdict, next_step=_next_step(verdict.failures, path, thresholds.baseline))
        if verdict.failures
        else verdict
    )


def _record(source: Any) -> Record:
    return Record.load(source) if isinstance(source, str | Path) else getattr(source, "record", source)


def assert_robust(
    result: Any,
    baseline: Any = None,
    *,
    max_drop: float | None = None,
    strict: bool = False,
    eps: Mapping[str, Any] | None = None,
    min_distance: Mapping[str, Any] | None = None,
    **floors: float,
) -> None:
    """For a test: `assert_robust(result, "baseline.json", union=35)`, with floors in percent.

    `result` and `baseline` are each what `evaluate` returned, a record, or a record's path. `eps` names the radii at
    which the floors hold, and `min_distance` has a floor by norm for the median distance.
    What `muonbench check` prints as a warning goes to the `muonbench` logger.
    """
    __tracebackhide__ = True
    given = {"min": floors, "strict": strict, "eps": eps or {}, "min_distance": min_distance or {}}
    given |= {} if max_drop is None else {"max_drop": max_drop}
    thresholds = validate(Thresholds, given, "assert_robust")
    # An empty path is what an unset environment variable gives.
    earlier = None if baseline in (None, "") else _record(baseline)
    thresholds.baseline = Path(baseline) if earlier and isinstance(baseline, str | Path) else None
    verdict = judge(_record(result), earlier, thresholds, result if isinstance(result, str | Path) else None)
    for warning in verdict.warnings:
        log.warning("%s", printable(warning))
    if verdict.failures:
        lines = [*(check.text for check in verdict.failures), *verdict.warnings, verdict.next_step]
        raise AssertionError("\n".join(map(printable, lines)))
