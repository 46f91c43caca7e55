"""The gate: does a record meet its floors, and is it as robust as its baseline?"""

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError, printable, unknown
from muonbench.formats.documents import validate
from muonbench.formats.identity import differences, same_model
from muonbench.formats.masks import members
from muonbench.formats.metrics import Metric
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat, format_radius, label, norm_name, parse_threats
from muonbench.gate.thresholds import Thresholds, project_thresholds
from muonbench.gate.verdicts import Check, Status, Verdict
from muonbench.reporting.classes import balanced, by_class
from muonbench.reporting.details import distance_text
from muonbench.reporting.leaderboard import protocol_label
from muonbench.reporting.stats import Change

log = logging.getLogger(__name__)

WORST_CLASS, BALANCED = "worst-class", "balanced"
_ROUNDING = 1e-9
_RENEW = "To renew the baseline, run `muonbench attack` on the baseline's model with --out BASELINE --overwrite."


def _metrics(record: Record, required: Iterable[Threat] = ()) -> dict[str, Metric]:
    """At the `required` radii, and in the other norms at the record's largest."""
    attacked, chosen = {entry.threat: entry for entry in record.outcomes}, record.headline
    for threat in required:
        if threat not in attacked:
            raise MuonbenchError(
                f"the gate requires {threat}, but the record has {', '.join(map(str, attacked))}. Attack again with"
                f" --eps {threat.norm}={format_radius(threat.radius)}"
            )
        chosen[threat.norm] = attacked[threat]
    return record.metrics_of(chosen.values())


def require_comparable(record: Record, baseline: Record) -> None:
    describe: dict[str, Callable[[Record], str]] = {
        "images": lambda r: f"{r.samples} images of {r.data.name} ({r.data.sha256[:8]})",
        "input size": lambda r: f"the input size {'×'.join(map(str, r.data.input_size or ()))}",
        "threats": lambda r: ", ".join(map(str, r.threats)),
        "corrupted images": lambda r: ", ".join(f"{each.title} ({each.sha256[:8]})" for each in r.averages),
        "attacks": lambda r: f"{protocol_label(r)} ({r.protocol.sha256[:8]})",
    }
    for part in differences(baseline.question, record.question):
        raise MuonbenchError(
            f"the record and its baseline are not comparable: one has {describe[part](record)}, the other"
            f" {describe[part](baseline)}. Attack both alike"
        )


def _trust(record: Record) -> Check:
    if flags := record.unreliable_flags:
        return Check("trust", "fail", f"The evaluation is unreliable ({', '.join(flags)}). {' '.join(record.warnings)}")
    threats = ", ".join(map(str, record.all_threats))
    masking = (
        "No sign of gradient masking."
        if record.tested_for_masking
        else "Gradient masking was not tested: that takes attacks with and without gradients, as in the suite fast."
    )
    return Check("trust", "pass", f"The evaluation is complete, under {threats}. {masking}")


def _floor(name: str, metrics: dict[str, Metric], floor: float, record: Record) -> Check:
    spelt, score = {norm_name(each): metric for each, metric in metrics.items()}, metrics[record.score.name]
    if name == norm_name(WORST_CLASS):
        name, worst = WORST_CLASS, min(by_class(record, score).values())
        title, accuracy = f"For the worst class, {worst.name} ({worst.images} images), {score.title}", 100 * worst.share
    elif name == BALANCED:
        title, accuracy = f"With the classes weighed evenly, {score.title}", 100 * balanced(record, score)
    elif name in spelt:
        name, title, accuracy = spelt[name].name, spelt[name].title, 100 * spelt[name].share
    elif name == "certified":
        cause = next((each for each in record.warnings if each.startswith("Certificates")), "Attack with --certify")
        raise MuonbenchError(f"the record has no certified figure. {cause}")
    else:
        raise unknown("metric of this record", name, [*metrics, WORST_CLASS, BALANCED])
    met = accuracy >= floor - _ROUNDING
    message = f"{title} accuracy is {accuracy:.2f}%, {'at least' if met else 'under'} the floor of {floor:g}%."
    return Check(f"{name} floor", "pass" if met else "fail", message)


def _distance_floor(record: Record, floor: Threat) -> Check:
    if floor.norm not in record.distance:
        raise MuonbenchError(f"the record has no {label(floor.norm)} distances: attack again with --curve in that norm")
    attacked, median = record.headline[floor.norm].curve_end, record.median_distance[floor.norm]
    if floor.radius > attacked.radius:
        raise MuonbenchError(
            f"the floor {floor} lies beyond the attacked radius, {attacked}: attack with a larger --eps"
        )
    met = median >= float(floor.radius)
    side = "at least" if met else "under"
    message = f"The median distance is {distance_text(median, attacked)}, {side} the floor of {floor}."
    return Check(f"{floor.norm} distance floor", "pass" if met else "fail", message)


def _compared(record: Record) -> dict[str, Metric]:
    """By the name of its check: each metric, at every radius."""
    smaller = (entry for entry in record.outcomes if entry is not record.headline[entry.norm])
    return record.metrics | {f"{e.norm} {e.radius}": record.metrics_of([e])[e.norm] for e in smaller}


def _against(before: Metric, after: Metric, allowed: float, alpha: float, unchanged: bool) -> tuple[Status, str]:
    """That the model is `unchanged` can fail a gain, and can explain a drop. It never passes one."""
    change = Change.of(before, after)
    if unchanged and change.reversed().p_drop < alpha:
        return "fail", ", but the model is unchanged: the attack got weaker."
    if 100 * (before.share - after.share) <= allowed + _ROUNDING:
        return "pass", f", within the allowed drop of {allowed:g}."
    if before.count - after.count <= 1:
        return "pass", ". One image alone never fails."
    if change.p_drop < alpha:
        stronger = f" The model is unchanged, so the attack got stronger. {_RENEW}" if unchanged else ""
        return "fail", f": more than {allowed:g} allowed, and real (p = {change.p_drop:.2g}).{stronger}"
    return "inconclusive", (
        f": more than {allowed:g} allowed, though it may be chance (p = {change.p_drop:.2g}). About"
        f" {change.samples_to_settle(after.samples, alpha):,} samples would settle it."
    )


def _compare(record: Record, baseline: Record, thresholds: Thresholds) -> Iterator[Check]:
    ours, theirs, unchanged = _compared(record), _compared(baseline), same_model(record.model, baseline.model)
    # Under one threat the union is that threat, and is no second chance of a false alarm.
    alpha = thresholds.alpha / (len(theirs) - (len(record.headline) == 1))
    for name, before in theirs.items():
        if name not in ours:
            lacking = f"The baseline has {before.title}, and the record has not."
            yield Check(f"{name} against baseline", "inconclusive", lacking)
            continue
        after, searched = ours[name], before.kind in ("worst-case", "union")
        (status, cause), change = (
            _against(before, after, thresholds.max_drop, alpha, unchanged and searched),
            Change.of(before, after),
        )
        message = (
            f"{'Union' if before.kind == 'union' else before.title} went from {before.share:.2%} to {after.share:.2%}"
            f" ({change.lost} lost, {change.gained} gained){cause}"
        )
        broken = members(before.mask & ~after.mask)
        yield Check(f"{name} against baseline", status, message, [*map(record.data.sample_name, broken)])


def _warnings(record: Record, baseline: Record | None) -> Iterator[str]:
    if baseline and record.data.input_size and not baseline.data.input_size:
        yield f"The baseline does not say at which size its images were attacked, so that was not compared. {_RENEW}"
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
    if not any(name.endswith("against baseline") for name in names):
        return f"See what broke: `muonbench show {own} --out broken`."
    earlier = shlex.quote(str(baseline or "BASELINE"))
    return (
        f"See what broke: `muonbench show {own} --baseline {earlier} --out broken`. To accept this result as the new"
        f" baseline, copy {own} over {earlier}."
    )


def judge(record: Record, baseline: Record | None, thresholds: Thresholds, path: str | Path | None = None) -> Verdict:
    """`path` is the record's file, for the advice."""
    for name, each in (("record", record), ("baseline", baseline)):
        if each and not each.complete:
            raise MuonbenchError(f"the {name} is incomplete: some samples errored or were not tried. Attack again")
    if not baseline and "max_drop" in thresholds.model_fields_set:
        raise MuonbenchError("an allowed drop needs a baseline to compare with: give --baseline")
    if not (baseline or thresholds.min or thresholds.min_distance):
        raise MuonbenchError(
            "there is no threshold to hold the record to. Give a floor, as in --min union=35, or a --baseline, or set"
            " them under [tool.muonbench] in pyproject.toml"
        )
    metrics = _metrics(record, thresholds.threats)
    checks = [_trust(record), *(_floor(name, metrics, floor, record) for name, floor in thresholds.min.items())]
    checks += [_distance_floor(record, floor) for floor in parse_threats(thresholds.min_distance)]
    if baseline:
        require_comparable(record, baseline)
        checks += _compare(record, baseline, thresholds)
    verdict = Verdict(record.model.name, checks, thresholds.strict, list(_warnings(record, baseline)))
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
    strict: bool | None = None,
    eps: Mapping[str, Any] | None = None,
    min_distance: Mapping[str, Any] | None = None,
    **floors: float,
) -> None:
    """For a test: `assert_robust(result, "baseline.json", union=35)`, with floors in percent.

    `result` and `baseline` are each what `evaluate` returned, a record, or a record's path. `eps` names the radii at
    which the floors hold, and `min_distance` has a floor by norm for the median distance.
    With no baseline and no floor, those of `[tool.muonbench]` in pyproject.toml apply.
    What `muonbench check` prints as a warning goes to the `muonbench` logger.
    """
    __tracebackhide__ = True
    path, named = result if isinstance(result, str | Path) else None, baseline not in (None, "")  # An unset variable.
    given = {"min": floors, "strict": strict, "eps": eps, "min_distance": min_distance, "max_drop": max_drop}
    thresholds = validate(
        Thresholds, {name: own for name, own in given.items() if own not in (None, {})}, "assert_robust"
    )
    if not (named or floors or min_distance):
        thresholds = thresholds.over(project_thresholds(path))
        baseline, named = thresholds.baseline, bool(thresholds.baseline)
    thresholds.baseline = Path(baseline) if named and isinstance(baseline, str | Path) else None
    verdict = judge(_record(result), _record(baseline) if named else None, thresholds, path)
    for warning in verdict.warnings:
        log.warning("%s", printable(warning))
    if verdict.failures:
        lines = [*(check.text for check in verdict.failures), *verdict.warnings, verdict.next_step]
        raise AssertionError("\n".join(map(printable, lines)))
