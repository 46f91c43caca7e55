"""What the page about one model says, for a reader who has not run the attacks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

from muonbench.errors import MuonbenchError, some
from muonbench.formats.masks import within
from muonbench.formats.record import Record
from muonbench.formats.superseded import require_current
from muonbench.formats.threat import Threat, label
from muonbench.gate.check import judge
from muonbench.gate.comparison import Difference, compare
from muonbench.gate.thresholds import Thresholds
from muonbench.gate.verdicts import Verdict
from muonbench.reporting.classes import balanced, by_class, class_tables, confusion_tables
from muonbench.reporting.corruptions import corruption_tables
from muonbench.reporting.details import median_text
from muonbench.reporting.figures.accuracy import curves_of
from muonbench.reporting.formats.html import data_url
from muonbench.reporting.leaderboard import protocol_label
from muonbench.reporting.report import Report
from muonbench.reporting.sources import Sources
from muonbench.reporting.stats import ALPHA, Change
from muonbench.reporting.summary import accuracy_table, commonest_share, curve_lines, meaning, rungs, shown_metrics
from muonbench.reporting.table import NONE, Number, Table, percent

_KINDS = {
    "linf": "a small change to every pixel",
    "l2": "a change of small total energy",
    "l1": "a change of small total size, often in few pixels",
    "l0": "any change to a few pixels",
    "patch": "a square patch of any colours",
    "spatial": "rotations and shifts",
    "corruptions": "noise, blur, weather and compression",
}
_CHECKS = {
    "gradients": "gradients that are missing or wrong",
    "jumps": "jumps in its outputs",
    "folds": "scores that rise and fall along one direction",
    "inner-decisions": "routers, votes and other decisions inside it",
    "unsigned-ascent": "scores that were rescored to mislead",
    "labels-only": "images that fall to an attack that sees only its answers",
}
"""What each of `Record.checks` looks for."""


def _listed(things: Iterable[object]) -> str:
    *others, last = map(str, things)
    return f"{', '.join(others)} and {last}" if others else last


def fooled_by_radius(record: Record, norm: str) -> dict[Threat, int]:
    """The fooled samples at each radius of this norm's curve. It is empty if the record has only one radius."""
    if norm in record.distance:
        return {each: record.correct & within(record.distance[norm], each.radius) for each in rungs(record, norm)}
    found = {entry.threat: entry.fooled for entry in record.outcomes if entry.norm == norm}
    return found if len(found) > 1 else {}


@dataclass
class ModelPage:
    record: Record
    baseline: Record | None
    thresholds: Thresholds
    path: Path
    """The path of the record."""

    def __post_init__(self) -> None:
        if not self.baseline:  # The page is then about the one model, whatever baseline its project has.
            self.thresholds = self.thresholds.without_baseline()

    @cached_property
    def differences(self) -> list[Difference]:
        return compare(self.record, self.baseline, self.thresholds) if self.baseline else []

    def verdict(self) -> Iterator[str]:
        """The sentences at the top of the page. The first is its headline."""
        record = self.record
        if record.unreliable or not record.complete:
            yield "These figures can't be trusted, and may be too high. The warning below says why."
        yield from self._gate()
        yield from self._robustness()
        if commonest_share(record):
            yield f"With the classes weighed evenly, it {self._gets(f'{balanced(record, record.score):.1%}')}."
        if (proved := record.certified.get("union")) is not None:
            share = proved.bit_count() / record.samples
            yield f"For {share:.1%} of the images, it is proved that no such attack succeeds."
        if record.data.labels and record.score.count and len(classes := by_class(record, record.score)) > 1:
            worst = min(classes.values())
            yield f"Its weakest class is {worst.name}, at {worst.share:.1%} of {worst.images:,} images."
        yield f"On the images as they are, it {self._gets(f'{record.clean_accuracy:.1%}')}."

    @property
    def _threats(self) -> str:
        return _listed(self.record.all_threats)

    def _gate(self) -> Iterator[str]:
        """What `check` says, with the same thresholds."""
        try:
            require_current(self.path)
            if not (self.baseline or self.thresholds.has_floors):
                return
            verdict = judge(self.record, self.baseline, self.thresholds)
        except MuonbenchError as refusal:
            yield f"The gate refuses this record: {refusal}."
            return
        yield from self._failures(verdict) if verdict.failures else self._passes()
        floors = [check for check in verdict.checks if check.topic == "floor"]
        yield from (check.message for check in sorted(floors, key=lambda check: check.status == "pass"))
        if verdict.accepted:
            yield f"This verdict was asked for in spite of the flags {', '.join(verdict.accepted)}."

    def _failures(self, verdict: Verdict) -> Iterator[str]:
        failing = [each for each in self.differences if each.as_check(self.record) in verdict.failures]
        if failing:
            worst = max(failing, key=lambda difference: difference.drop)
            cause = ", as it is less robust than its baseline" if worst.drop > 0 else ""
            yield f"The model fails the gate{cause}. {worst.message}"
        else:
            yield f"The model fails the gate under {self._threats}."
        if len(failing) > 1:
            yield f"In all, {len(failing)} of the baseline's {len(self.differences)} figures fail."

    def _passes(self) -> Iterator[str]:
        worst = max(self.differences, key=lambda difference: difference.drop, default=None)
        if worst is None:
            yield f"The model meets its floors under {self._threats}."
        elif worst.drop > 0:
            yield f"The model passes the gate, though a figure fell. {worst.message}"
        else:
            yield f"The model passes the gate, and is {self._standing()} its baseline under {self._threats}."

    def _standing(self) -> str:
        """How the model compares with its baseline, when no figure fell."""
        assert self.baseline
        before = self.baseline.score
        after = self.record.score
        if after.count > before.count and Change.of(before, after).p_differ < ALPHA:
            return f"{100 * (after.share - before.share):.1f} points more robust than"
        return "about as robust as" if self.baseline.distance or after.count > before.count else "as robust as"

    def _robustness(self) -> Iterator[str]:
        """A curve's median comes first, as its accuracy may be 0% at a radius far beyond it."""
        record = self.record
        for norm, median in record.median_distance.items():
            if median == math.inf:
                yield f"More than half of the images withstood changes up to {record.headline[norm].curve_end}."
            elif median:
                yield f"Half of the images fall to a change of {label(norm)} size {median_text(record, norm)} or less."
        threats = _listed(record.score.threats)
        how = f"Under attack within {threats}" if record.outcomes else f"On average over {record.score.title}"
        where = ", inside the mask only" if record.protocol.mask else ""
        yield f"{how}{where}, the model {self._gets(f'{record.score.share:.1%} of {record.samples:,} images')}."

    def _gets(self, share: str) -> str:
        """What an accuracy means, as the end of a sentence."""
        if mistakes := self.record.protocol.criterion.spelt_errors(self.record.data.class_name, "→"):
            return f"avoids {some(mistakes)} on {share}"
        return f"gets {share} right"

    def figures(self) -> Table:
        table = accuracy_table(self.record)
        if self.baseline:
            before = {metric.title: metric for metric, _ in shown_metrics(self.baseline)}
            table.columns += ["Baseline", "Change"]
            for row, (metric, _) in zip(table.rows, shown_metrics(self.record), strict=True):
                old = before.get(metric.title)
                points = 100 * (metric.share - old.share) if old else 0
                row += [percent(old.share), Number(f"{points:+.2f}", points)] if old else [NONE, NONE]
        drawn = set(curve_lines(self.record))
        table.notes = [meaning(self.record), *(note for note in table.notes if note not in drawn)]
        return table

    def details(self) -> dict[str, Table]:
        """The tables under the main one, by their headings."""
        (board,) = Report(Sources(records={Path("record"): self.record})).boards
        found = {}
        if self.record.data.labels:
            found["By class"] = next(class_tables(board))
        if mistakes := next(confusion_tables(board), None):
            found["The commonest mistakes under attack"] = mistakes
        return found | dict(zip((each.title for each in self.record.averages), corruption_tables(board), strict=True))

    def curves(self) -> Iterator[tuple[str, dict[Threat, float]]]:
        """For each norm that has one: the figure as an address, and the accuracy at each of its radii."""
        record = self.record
        for norm in record.headline:
            if fooled := fooled_by_radius(record, norm):
                shares = {each: (record.correct & ~mask).bit_count() / record.samples for each, mask in fooled.items()}
                yield data_url(curves_of(record, [norm]).figure()), shares

    def tested(self) -> Iterator[str]:
        record = self.record
        yield f"The first {record.data.given:,} images of {record.data.name}, with {protocol_label(record)}."
        for threat in record.threats:
            yield f"{threat}: {_KINDS[threat.name]}." if threat.name in _KINDS else f"{threat}."
        if signs := [sign for name, sign in _CHECKS.items() if name in record.checks]:
            yield f"Whether the model misleads the attacks. The checks looked for: {'; '.join(signs)}."

    def not_tested(self) -> Iterator[str]:
        record = self.record
        if others := [text for name, text in _KINDS.items() if name not in {each.name for each in record.threats}]:
            yield f"Other kinds of change: {'; '.join(others)}."
        yield "Larger changes than those above, and images unlike these."
        if record.protocol.mask:
            yield "Changes outside the mask."
        if record.protocol.errors:
            yield "Other mistakes than the listed ones."
        if record.protocol.access != "gradients":
            yield "Attacks that know the model's weights, or that spend more queries. They may break many more images."
        if record.outcomes and not record.checks:
            yield "Whether the model hides its gradients from the attacks: the record names no check for that."
        if not record.certified:
            yield "Nothing was proved: a stronger attack may break more images."
        yield "Attacks on the training data, on the camera, or on the code that resizes the images."

    def provenance(self) -> dict[str, str]:
        record = self.record
        environment = record.environment
        versions = (f"{name} {environment[name]}" for name in ("muonbench", "torch", "python") if name in environment)
        found = {
            "Model": f"{record.model.architecture}, {record.model.parameters:,} parameters",
            "SHA-256 of the weights": record.model.weights_sha256,
            "SHA-256 of the baseline's": self.baseline.model.weights_sha256 if self.baseline else "",
            "SHA-256 of the images": record.data.sha256,
            "Attacks": f"revision {record.protocol.revision}, seed {record.protocol.seed}",
            "Versions": ", ".join(versions),
            "Attacked on": str(environment.get("date", "")),
            "Page made on": date.today().isoformat(),
        }
        return {name: value for name, value in found.items() if value}
