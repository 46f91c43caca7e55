"""The account of one threat over all samples: which still stand, what broke the others, and at what cost."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.gradient_checks import ADVICE, MASKING_SHARE
from muonbench.arena.ledger import Ledger
from muonbench.attacks.base import Attack, Stage
from muonbench.attacks.minimum_norm import MinimumNorm
from muonbench.evaluation.blocks import BlockRunner, TimeLimit
from muonbench.evaluation.shards import Shard
from muonbench.findings import Findings
from muonbench.formats.masks import to_mask
from muonbench.formats.outcomes import Outcomes, StageSummary
from muonbench.formats.record import MAX_LISTED
from muonbench.formats.threat import Threat, format_radius

log = logging.getLogger(__name__)


class _StageRun(NamedTuple):
    summary: StageSummary
    key: Any
    """The key of its shards, which hold its counterexamples."""
    broken: Tensor


class ThreatLedger:
    """The engine's `Campaign`."""

    def __init__(
        self, runner: BlockRunner, threat: Threat, correct: Tensor, findings: Findings, smaller: "ThreatLedger | None"
    ) -> None:
        """`smaller` is the same norm at its next smaller radius. What was fooled there is fooled here."""
        self.runner = runner
        self.threat = threat
        self.correct = correct
        self.findings = findings
        self.smaller = smaller
        self.samples = Ledger.blank(len(correct))
        self.own_survivors: dict[str, Tensor] = {}
        """By name, for each attack that is scored alone."""
        self.radii: list[str] = [*(smaller.radii if smaller else ()), str(threat)]
        self._stages: list[_StageRun] = []
        self._attacked: list[tuple[Attack, Tensor]] = []
        self._minimised = torch.zeros_like(correct)
        self._curve: ThreatLedger | None = None
        self._white_box_ran = False
        self._black_box_breaks = 0

    @property
    def model(self) -> AttackedModel:
        return self.runner.model

    def inherit(self) -> None:
        """Take over what has been found at the smaller radius so far."""
        if self.smaller:
            everyone = torch.arange(len(self.correct))
            self.samples.merge(everyone, self.smaller.samples.only("fooled", "errored", "distance", "predicted"))

    def _stages_so_far(self) -> list[_StageRun]:
        """At the smaller radii, and then at this one."""
        return [*(self.smaller._stages_so_far() if self.smaller else ()), *self._stages]

    def _summaries(self) -> list[StageSummary]:
        """Each break is new for one stage only: the first to make it, at the smallest radius at which any did."""
        broken = torch.zeros_like(self.correct)
        summaries = []
        for run in self._stages_so_far():
            summaries.append(run.summary.model_copy(update={"new_breaks": int((run.broken & ~broken).sum())}))
            broken |= run.broken
        return summaries[len(summaries) - len(self._stages) :]

    @property
    def is_empty(self) -> bool:
        """A ball of radius 0 leaves nothing to search."""
        return self.threat.is_ball and not self.threat.radius

    @property
    def standing(self) -> Tensor:
        """The samples that are classified correctly and have no counterexample so far."""
        return self.correct & ~self.samples.fooled

    def attack(
        self, name: str, attack: Attack, among: Tensor | None = None, alone: bool = False, watched: bool = True
    ) -> None:
        """Attack the samples that stand, or those in the mask `among`.

        An attack that is scored `alone` also gets the samples that other attacks have fooled, so that it has an
        accuracy of its own. Breaks without gradients count as a sign of masking only in a `watched` attack.
        """
        wanted = self.standing if among is None else among
        if alone:
            wanted = self.smaller.own_survivors.get(name, self.correct) if self.smaller else self.correct
        self._attacked.append((attack, wanted))
        found, whole = Ledger.blank(len(wanted)), True
        for stage in attack.stages():
            missed = torch.zeros_like(wanted)
            for shard in self._run(name, attack, stage, wanted & ~found.fooled, watched):
                found.merge(shard.ids, shard.ledger)
                missed[shard.ids] = shard.not_run
            if missed.any():
                whole = False
                self._stand_in(stage, missed)
        if whole:
            self._require_proposals(name, wanted, found)
        if alone and whole:
            self.own_survivors[name] = wanted & ~found.fooled & ~found.errored

    def _require_proposals(self, name: str, wanted: Tensor, found: Ledger) -> None:
        """An attack may have nothing to propose for some blocks, but one that never proposes a point is broken."""
        if wanted.any() and not (found.tried.any() or found.errored.any()):
            self.findings.warn(
                "errors",
                f"{self.threat}: {name} proposed no point, so its samples do not count as robust. Its run() must call"
                " arena.submit or arena.look, or return a tensor shaped like arena.x.",
            )
            found.errored |= wanted
        self.samples.errored |= found.errored
        self.samples.tried |= wanted

    def _stand_in(self, stage: Stage, missed: Tensor) -> None:
        if stage.stand_in is None:
            self.samples.errored |= missed
        else:
            self.top_up(type(stage.stand_in).__name__.lower(), stage.stand_in, missed)

    def has_had(self, attack: Attack) -> Tensor:
        """The samples that this attack has been set on."""
        had = torch.zeros_like(self.correct)
        for earlier, samples in self._attacked:
            if earlier == attack:
                had |= samples
        return had

    def top_up(self, name: str, attack: Attack, among: Tensor, watched: bool = True) -> None:
        """Attack those of `among` that stand and have not had this attack yet."""
        self.attack(name, attack, among & self.standing & ~self.has_had(attack), watched=watched)

    def trial(self, name: str, attack: Attack, among: Tensor) -> Tensor:
        """Which of `among` this attack breaks. Like the other checks on the model, it is not entered in the account."""
        runner = replace(self.runner, time_limit=TimeLimit())  # It is too short to be worth stopping for.
        fooled = torch.zeros_like(among)
        for stage in attack.stages():
            key = self._key(f"trial of {name}", attack, stage, among & ~fooled)
            ids = (among & ~fooled).nonzero()[:, 0]
            for shard in runner.run(key, f"{self.threat}: {name}", stage, self.threat, ids, self.samples):
                fooled[shard.ids] = shard.ledger.fooled
                if shard.error:
                    self.findings.warn("not run", f"{self.threat}: the check {name} was not run: {shard.error}.")
        return fooled

    def _key(self, name: str, attack: Attack, stage: Stage, pending: Tensor) -> Any:
        return [self.radii, name, attack.model_dump(mode="json"), stage.name, hex(to_mask(pending.tolist()))]

    def _run(self, name: str, attack: Attack, stage: Stage, pending: Tensor, watched: bool) -> list[Shard]:
        if not pending.any():
            return []
        key = self._key(name, attack, stage, pending)
        title = f"{self.threat}: {name} {stage.name}".strip()
        shards = self.runner.run(key, title, stage, self.threat, pending.nonzero()[:, 0], self.samples)
        summary = StageSummary(attack=name, name=stage.name or name, black_box=stage.black_box)
        broken = torch.zeros_like(pending)
        for shard in shards:
            self._enter(shard, summary, title, stage)
            broken[shard.ids] = shard.ledger.fooled
        self._stages.append(_StageRun(summary, key, broken))
        if watched:
            self._watch_for_masking(stage, summary)
        log.debug(
            "%s: %d new breaks in %.1f s; %d of %d stand",
            *(title, summary.new_breaks, summary.seconds, int(self.standing.sum()), len(pending)),
        )
        return shards

    def _enter(self, shard: Shard, summary: StageSummary, title: str, stage: Stage) -> None:
        found = shard.ledger
        summary.forwards += shard.forwards
        summary.backwards += shard.backwards
        summary.seconds = round(summary.seconds + shard.seconds, 3)
        if shard.not_run:
            summary.status = "not run"
            then = "Our own attack stood in for it" if stage.stand_in else "Its samples do not count as robust"
            self.findings.warn("not run", f"{title} was not run: {shard.error}. {then}.")
            return
        if shard.error:
            summary.status = "errored"
            self.findings.warn("errors", f"{title} crashed ({shard.error}). Its samples do not count as robust.")
        elif (found.errored & ~found.fooled).any():
            self.findings.warn("errors", f"{title} met NaN images or logits. Those samples do not count as robust.")
        summary.attacked += len(shard.ids)
        summary.broken += int(found.fooled.sum())
        summary.new_breaks += int((found.fooled & ~self.samples.fooled[shard.ids]).sum())
        self.samples.merge(shard.ids, found)

    def _watch_for_masking(self, stage: Stage, summary: StageSummary) -> None:
        if not stage.black_box:
            self._white_box_ran |= summary.status == "ran"
        elif self._white_box_ran and summary.new_breaks:
            self._black_box_breaks += summary.new_breaks
            if self._black_box_breaks > MASKING_SHARE * len(self.correct):
                self.findings.warn(
                    "masking",
                    f"Gradient masking under {self.threat}: {summary.attack} broke {summary.new_breaks} samples without"
                    " gradients that the gradient attacks left standing. The true robustness may be lower."
                    f" {ADVICE}",
                )

    def minimise(self) -> None:
        """Look for the nearest counterexample of each sample that has one, unless that has been done."""
        pending = self.correct & self.samples.fooled & ~self._minimised
        self._minimised |= pending
        self._run("curve", MinimumNorm(), MinimumNorm().stages()[0], pending, watched=False)

    def _take_distances(self, largest: "ThreatLedger") -> None:
        """What was found within this radius, at the `largest` radius of this norm, is fooled here too."""
        near = largest.samples.distance <= float(self.threat.radius)
        self.samples.fooled |= near
        self.samples.distance = torch.where(near, largest.samples.distance, self.samples.distance)
        self.samples.predicted = torch.where(near, largest.samples.predicted, self.samples.predicted)
        self._curve = largest

    def counterexamples(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Sample ids and flat points, a block at a time: the nearest counterexample of each fooled sample."""
        wanted = self.correct & self.samples.fooled
        for run in (self._curve or self)._stages_so_far():
            for shard in self.runner.store.shards(run.key, points=True):
                ids, distance = shard.ids[shard.ledger.fooled], shard.ledger.distance[shard.ledger.fooled]
                new = wanted[ids] & (distance <= self.samples.distance[ids])
                wanted[ids[new]] = False
                if new.any() and shard.points is not None:
                    yield ids[new], shard.points[new]

    def outcomes(self, curve: "ThreatLedger | None" = None, holds_curve: bool = False) -> Outcomes:
        """`curve` has this norm's distances. The record keeps them with the largest radius that was asked for."""
        stages = self._summaries()
        more: dict[str, Any] = {}
        if curve:
            self._take_distances(curve)
        if curve and holds_curve:
            more["distance"] = curve.samples.distance.masked_fill(~self.correct, 0).tolist()
        if curve and holds_curve and curve is not self:
            self.samples.errored |= curve.samples.errored
            more["curve_radius"] = format_radius(curve.threat.radius)
            stages += [
                each.model_copy(update={"attack": "curve", "broken": 0, "new_breaks": 0}) for each in curve._summaries()
            ]
        tried = self.samples.tried | self.is_empty
        errored = self.standing & self.samples.errored
        fooled = self.correct & self.samples.fooled
        predicted = self.samples.predicted[fooled].tolist()
        return Outcomes(
            norm=self.threat.norm,
            radius=format_radius(self.threat.radius) if self.threat.is_ball else None,
            options=self.threat.options,
            survived=to_mask((self.standing & tried & ~errored).tolist()),
            fooled=to_mask(fooled.tolist()),
            predicted=predicted if len(fooled) <= MAX_LISTED and -1 not in predicted else None,
            errored=to_mask(errored.tolist()),
            not_tried=to_mask((self.standing & ~tried & ~errored).tolist()),
            attacks={name: to_mask(mask.tolist()) for name, mask in self.own_survivors.items()},
            stages=stages,
            **more,
        )
