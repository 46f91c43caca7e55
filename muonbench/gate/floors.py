"""Floors. A floor is about certain threats at certain sizes, and a record that asked for less never meets it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.class_names import named_class
from muonbench.formats.metrics import Metric
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat, format_radius, label, norm_name, parse_radius, parse_threats
from muonbench.gate.comparison import ROUNDING
from muonbench.gate.scope import require_floor_in_scope, require_named_scope
from muonbench.gate.thresholds import CLASS_FLOOR, Thresholds, size_flag
from muonbench.gate.verdicts import Check
from muonbench.reporting.classes import ClassAccuracy, balanced, by_class
from muonbench.reporting.details import distance_text
from muonbench.reporting.leaderboard import protocol_label

WORST_CLASS = "worst-class"
BALANCED = "balanced"


def _same_value(one: Any, other: Any) -> bool:
    """3, 3.0 and "3" are one size."""
    with suppress(MuonbenchError):
        return parse_radius(one) == parse_radius(other)
    return bool(one == other)


def _set_options(threat: Threat) -> dict[str, Any]:
    return {key: value for key, value in (threat.options or {}).items() if value is not None}


def _all_options(threat: Threat) -> Mapping[str, Any]:
    return {"radius": threat.radius} if threat.options is None else threat.options


def _eps_flags(threats: list[Threat]) -> str:
    sizes = (format_radius(threat.radius) if threat.is_ball else _set_options(threat) for threat in threats)
    return " ".join(f"--eps {size_flag(threat.name, size)}" for threat, size in zip(threats, sizes, strict=True))


@dataclass
class Floors:
    record: Record
    thresholds: Thresholds
    has_baseline: bool
    """A baseline names the threats and the attacks, as the record must have the same."""

    def __post_init__(self) -> None:
        """Refuses a record that lacks what the gate requires, whether or not there is a floor."""
        self._require_suite()
        self._require_queries()
        require_named_scope(self.record, self.thresholds)
        self.named = self._required_threats()

    def _wanted_options(self, threat: Threat, size: str | Mapping[str, Any]) -> dict[str, Any]:
        """What `attack` makes of this size: a single value is the first option, and the others have their defaults."""
        given = {next(iter(_all_options(threat)), "size"): size} if isinstance(size, str) else dict(size)
        return self.record.protocol.default_options.get(threat.name, {}) | given

    def _has_size(self, threat: Threat, size: str | Mapping[str, Any]) -> bool:
        options = _all_options(threat)
        wanted = self._wanted_options(threat, size)
        return all(key in options and _same_value(options[key], value) for key, value in wanted.items())

    def _required_threats(self) -> dict[str, Threat]:
        """By name, the record's threats that `eps` names."""
        found = {}
        for name, size in self.thresholds.eps.items():
            same_name = [threat for threat in self.record.all_threats if norm_name(threat.name) == name]
            fitting = [threat for threat in same_name if self._has_size(threat, size)]
            if not fitting:
                flag = "--eps" if isinstance(size, str) else "--threat"
                wanted = f"{label(name)} {size}" if isinstance(size, str) else size_flag(name, size)
                raise MuonbenchError(
                    f"the gate requires {wanted}, but the record has {', '.join(map(str, self.record.all_threats))}."
                    f" Attack again with {flag} {size_flag(name, size)}"
                    + (f", or hold the floors at {_eps_flags(same_name[-1:])}" if same_name else "")
                )
            found[fitting[0].name] = fitting[0]
        return found

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """At the required sizes, and under the other threats at the record's largest."""
        required = {entry.norm: entry for entry in self.record.outcomes if entry.threat in self.named.values()}
        return self.record.metrics_of((self.record.headline | required).values())

    def _models_threats(self, metric: Metric, over_all: bool) -> list[Threat]:
        """Those of the model's own threats that a floor on `metric` is about, as far as the gate names no others."""
        threats = [threat for threat in parse_threats(self.record.model.radii) if threat.name not in self.named]
        measured = {threat.name for threat in metric.threats}
        if self.named or not over_all:
            return [threat for threat in threats if threat.name in measured]
        training = self.record.training
        if metric.kind == "certified" and training and training.norms:  # Few models can be proved in other norms.
            return [threat for threat in threats if threat.name in {*measured, *training.norms}]
        return threats

    def _require_whole_question(self, name: str, metric: Metric, over_all: bool) -> None:
        """`over_all` says that the floor's name mentions no threat, so that it stands for all of them."""
        require_floor_in_scope(self.record, self.thresholds, name, is_attacked=metric.kind != "clean")
        if self.has_baseline or metric.kind == "clean":
            return
        radii = {threat.name: threat.radius for threat in metric.threats}
        lacking = [each for each in self._models_threats(metric, over_all) if radii.get(each.name, -1) < each.radius]
        if lacking:
            raise MuonbenchError(
                f"the floor on {name} is about the model's own threats, but the record's {metric.title} lacks"
                f" {', '.join(map(str, lacking))}. Attack again with {_eps_flags(lacking)}, or name the threats that"
                f" you mean, by giving the gate {_eps_flags(list(metric.threats))}"
            )

    def _of_class(self, name: str, score: Metric) -> ClassAccuracy:
        label = named_class(name, self.record.data.class_names)
        classes = by_class(self.record, score)
        if label not in classes:
            cause = "Attack more images" if self.record.protocol.criterion.applies_to(label) else "--errors left it out"
            raise MuonbenchError(f"the record has no image of the class {name} to hold to a floor. {cause}")
        return classes[label]

    def _figure(self, name: str) -> tuple[str, Metric, str, float]:
        """The floor's own spelling of `name`, the metric behind it, what to call its figure, and that figure."""
        score = self.metrics[self.record.score.name]
        if name == norm_name(WORST_CLASS):
            worst = min(by_class(self.record, score).values())
            title = f"For the worst class, {worst.name} ({worst.images} images), {score.title}"
            return WORST_CLASS, score, title, worst.share
        if name.startswith(CLASS_FLOOR):
            one = self._of_class(name.removeprefix(CLASS_FLOOR), score)
            return name, score, f"For the class {one.name} ({one.images} images), {score.title}", one.share
        if name == BALANCED:
            return BALANCED, score, f"With the classes weighed evenly, {score.title}", balanced(self.record, score)
        for metric in self.metrics.values():
            if norm_name(metric.name) == name:
                return metric.name, metric, metric.title, metric.share
        if name == "certified":
            declined = " ".join(self.record.warnings) if self.record.protocol.certifiers else "Attack with --certify"
            raise MuonbenchError(f"the record has no certified figure. {declined}")
        raise unknown("metric of this record", name, [*self.metrics, WORST_CLASS, BALANCED, f"{CLASS_FLOOR}NAME"])

    def _accuracy_floor(self, name: str, floor: float) -> Check:
        name, metric, title, share = self._figure(name)
        self._require_whole_question(name, metric, over_all=all(name != each.name for each in metric.threats))
        met = 100 * share >= floor - ROUNDING
        message = f"{title} accuracy is {share:.2%}, {'at least' if met else 'under'} the floor of {floor:g}%."
        return Check(f"{name} floor", "pass" if met else "fail", message, topic="floor")

    def _distance_floor(self, floor: Threat) -> Check:
        record = self.record
        require_floor_in_scope(record, self.thresholds, f"the {label(floor.norm)} distance")
        if floor.norm not in record.distance:
            raise MuonbenchError(
                f"the record has no {label(floor.norm)} distances: attack again with --curve in that norm"
            )
        attacked = record.headline[floor.norm].curve_end
        if floor.radius > attacked.radius:
            raise MuonbenchError(
                f"the floor {floor} lies beyond the attacked radius, {attacked}: attack with a larger --eps"
            )
        median = record.median_distance[floor.norm]
        met = median >= float(floor.radius)
        side = "at least" if met else "under"
        message = f"The median distance is {distance_text(median, attacked)}, {side} the floor of {floor}."
        return Check(f"{floor.norm} distance floor", "pass" if met else "fail", message, topic="floor")

    def _require_suite(self) -> None:
        wanted = self.thresholds.suite
        ran = self.record.protocol.suite
        if wanted and wanted != ran and not (ran == "full" and wanted in ("fast", "apgd", "autoattack")):
            raise MuonbenchError(
                f"the gate requires the suite {wanted}, but the record is from {protocol_label(self.record)}. Attack"
                f" again with --suite {wanted}"
            )

    def _require_queries(self) -> None:
        wanted = self.thresholds.queries
        spent = self.record.protocol.queries
        if wanted and spent and spent < wanted:
            raise MuonbenchError(
                f"the gate requires {wanted:,} queries for each image, but the record's attacks had {spent:,}. Attack"
                f" again with --queries {wanted}"
            )

    def checks(self) -> list[Check]:
        found = [self._accuracy_floor(name, floor) for name, floor in self.thresholds.min.items()]
        return found + [self._distance_floor(floor) for floor in parse_threats(self.thresholds.min_distance)]

    def warnings(self) -> Iterator[str]:
        if self.has_baseline:
            return
        for threat in self.named.values():
            wanted = self._wanted_options(threat, self.thresholds.eps[norm_name(threat.name)])
            if free := [key for key in _set_options(threat) if key not in wanted]:
                yield f"The gate takes any {' and '.join(free)} for {threat.name}. Give it {_eps_flags([threat])}."
        if (queries := self.record.protocol.queries) and not self.thresholds.queries:
            yield f"The gate takes any budget of queries, and fewer break fewer images. Give it --queries {queries}."
        if self.record.protocol.suite == "custom" and not self.thresholds.suite:
            attacks = protocol_label(self.record)
            yield f"Only {attacks} attacked the model, and a suite may break more. To require one, give --suite fast."
