"""The one comparison of a record with its baseline: every metric at every size, and every curve.

`check`, `assert_robust`, JUnit and the model's page only present it.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

from muonbench.formats.identity import same_model
from muonbench.formats.masks import members, to_mask
from muonbench.formats.metrics import Metric
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.gate.baselines import RENEW
from muonbench.gate.thresholds import Thresholds
from muonbench.gate.verdicts import Check, Status
from muonbench.reporting.details import median_text
from muonbench.reporting.stats import Change

ROUNDING = 1e-9
"""In percentage points."""


@dataclass(frozen=True)
class Difference:
    """One figure of the baseline, and what became of it."""

    name: str
    status: Status
    message: str
    drop: float = 0.0
    """As a share of the images. A gain is negative."""
    lost: int = 0
    """The mask of the samples that counted in the baseline, in some version, and no longer do."""

    def as_check(self, record: Record) -> Check:
        samples = [record.data.sample_name(sample) for sample in members(self.lost)]
        return Check(f"{self.name} against baseline", self.status, self.message, samples, topic="baseline")


def _selections(record: Record) -> Iterator[list[Outcomes]]:
    """The largest sizes together, then the next smaller ones together, and so on; then each size alone."""
    by_threat = [[entry for entry in record.outcomes if entry.norm == name] for name in record.headline]
    for rank in range(1, max(map(len, by_threat), default=1) + 1):
        yield [sizes[-min(rank, len(sizes))] for sizes in by_threat]
    for entry in record.outcomes:
        yield [entry]


def figures(record: Record) -> dict[str, Metric]:
    """Every metric at every size, by the name of its check. At the largest sizes, that is the metric's own name."""
    found = record.metrics
    for entries in _selections(record):
        for metric in record.metrics_of(entries).values():
            is_repeat = any((each.name, each.threats) == (metric.name, metric.threats) for each in found.values())
            if not (is_repeat or _is_union_of_one(metric)):
                found[f"{metric.name} at {', '.join(map(str, metric.threats))}"] = metric
    return found


def _is_union_of_one(metric: Metric) -> bool:
    return metric.kind == "union" and len(metric.threats) == 1


def _counterpart(record: Record, before: Metric) -> Metric | None:
    """The record's figure of the same name, under the same threats at the same sizes."""
    entries = [entry for entry in record.outcomes if entry.threat in before.threats]
    after = record.metrics_of(entries).get(before.name)
    return after if after and after.threats == before.threats else None


def _lacking(name: str, title: str) -> Difference:
    return Difference(name, "fail", f"The baseline has {title}, which the record lacks. Attack both alike.")


def _widest_gap(before: list[float], after: list[float], kept: float) -> tuple[float, Metric, Metric]:
    """The radius at which `before` lies furthest above `after`, if `after` need only reach `kept` times each radius.

    With it come the samples that stand there, before and after.
    """
    old = sorted(before)
    new = sorted(distance / kept for distance in after)
    radii = [distance for distance in old if distance > 0]
    radius = max(radii, key=lambda each: bisect_left(new, each) - bisect_left(old, each), default=float("inf"))

    def standing(distances: Iterator[float]) -> Metric:
        return Metric("", "", "worst-case", len(before), (to_mask(distance >= radius for distance in distances),))

    return radius, standing(iter(before)), standing(distance / kept for distance in after)


@dataclass(frozen=True)
class _Rule:
    """When a drop fails."""

    thresholds: Thresholds
    alpha: float
    """The level of one test."""
    unchanged: bool
    """Whether the two records are of one model. That can fail a gain, and can explain a drop. It never passes one."""

    def got_weaker(self, before: Metric, after: Metric) -> bool:
        return self.unchanged and before.is_searched and Change.of(after, before).p_drop < self.alpha

    def judge_drop(self, before: Metric, after: Metric) -> tuple[Status, str]:
        """The status, and the end of a sentence that gives the reason."""
        allowed = self.thresholds.max_drop
        if 100 * (before.share - after.share) <= allowed + ROUNDING:
            return "pass", f", within the allowed drop of {allowed:g}."
        if before.count - after.count <= 1:
            return "pass", ". One image alone never fails."
        change = Change.of(before, after)
        if change.p_drop >= self.alpha:
            return "inconclusive", (
                f": more than {allowed:g} allowed, though it may be chance (p = {change.p_drop:.2g}). About"
                f" {change.samples_to_settle(after.samples, self.alpha):,} samples would settle it."
            )
        reason = f": more than {allowed:g} allowed, and real (p = {change.p_drop:.2g})."
        if self.unchanged and before.is_searched:
            reason += f" The model is unchanged, so the attack got stronger. {RENEW}"
        return "fail", reason


_WEAKER: tuple[Status, str] = ("fail", ", but the model is unchanged: the attack got weaker.")


def _went(before: Metric, after: Metric) -> str:
    change = Change.of(before, after)
    return f"went from {before.share:.2%} to {after.share:.2%} ({change.lost} lost, {change.gained} gained)"


def _of_metric(name: str, before: Metric, record: Record, rule: _Rule) -> Difference:
    after = _counterpart(record, before)
    if after is None:
        return _lacking(name, before.title)
    status, reason = _WEAKER if rule.got_weaker(before, after) else rule.judge_drop(before, after)
    title = "Union" if name == "union" else before.title
    lost = reduce(or_, (old & ~new for old, new in zip(before.masks, after.masks, strict=True)))
    return Difference(name, status, f"{title} {_went(before, after)}{reason}", before.share - after.share, lost)


def _of_curve(norm: str, record: Record, baseline: Record, rule: _Rule) -> Difference:
    """At every radius, the record must keep the baseline's accuracy at a radius that is smaller by the allowance.

    The median alone would not do: it is 0 for a model that gets half of the images wrong, and a collapse of the
    weakest images does not move it.
    """
    name = f"{norm} distance"
    their_end = baseline.headline[norm].curve_end
    if norm not in record.distance:
        return _lacking(name, f"{label(norm)} distances")
    our_end = record.headline[norm].curve_end
    # A range that --curve has found itself ends where nearly every image has fallen, so it hides no drop.
    if our_end.radius < their_end.radius and norm not in record.protocol.curve_radii:
        return _lacking(name, f"a curve that goes on to {their_end}")
    end = float(min(our_end.radius, their_end.radius))
    theirs = [min(distance, end) for distance in baseline.distance[norm]]
    ours = [min(distance, end) for distance in record.distance[norm]]
    shrink = rule.thresholds.max_shrink
    kept = 1 - shrink / 100
    opening = (
        f"The median {label(norm)} distance went from {median_text(baseline, norm)} to {median_text(record, norm)}"
    )

    _, longer, shorter = _widest_gap(ours, theirs, kept)
    if rule.got_weaker(shorter, longer):
        return Difference(name, "fail", opening + _WEAKER[1])
    radius, before, after = _widest_gap(theirs, ours, kept)
    if before.count <= after.count:
        return Difference(name, "pass", f"{opening}, and no part of the curve shrank by more than {shrink:g}%.")
    status, reason = rule.judge_drop(before, after)
    message = f"{opening}. Allowing distances {shrink:g}% shorter, accuracy at {radius:.4g} {_went(before, after)}"
    return Difference(name, status, message + reason, before.share - after.share, before.mask & ~after.mask)


def compare(record: Record, baseline: Record, thresholds: Thresholds) -> list[Difference]:
    """One difference for each figure of `baseline`, which must be comparable with `record`."""
    theirs = figures(baseline)
    # Under one threat the union is that threat, and is no second chance of a false alarm.
    tests = sum(not _is_union_of_one(metric) for metric in theirs.values()) + len(baseline.distance)
    rule = _Rule(thresholds, thresholds.alpha / tests, same_model(record.model, baseline.model))
    found = [_of_metric(name, before, record, rule) for name, before in theirs.items()]
    return found + [_of_curve(norm, record, baseline, rule) for norm in baseline.distance]
