"""The ledger of one threat: which samples stand, what broke the others, and at what cost."""

import logging
from typing import Any

import torch
from torch import Tensor

from muonbench.attacks.base import Attack, Step
from muonbench.evaluation.bench import Bench
from muonbench.evaluation.findings import Findings
from muonbench.evaluation.shards import Shard
from muonbench.records import Outcomes, Stage, to_mask
from muonbench.specs.threat import Threat, format_radius

log = logging.getLogger(__name__)

MASKING_SHARE = 0.002
"""Of all samples: more new breaks than this by black-box attacks mean masking. It is AutoAttack's own threshold."""


class Contest:
    def __init__(
        self, bench: Bench, threat: Threat, correct: Tensor, findings: Findings, smaller: "Contest | None"
    ) -> None:
        """What fell at the `smaller` radius of this norm has fallen here."""
        self.bench, self.threat, self.correct, self.findings = bench, threat, correct, findings
        self.fooled: Tensor = smaller.fooled.clone() if smaller else torch.zeros_like(correct)
        self.errored: Tensor = smaller.errored.clone() if smaller else torch.zeros_like(correct)
        self.own: dict[str, Tensor] = {name: mask.clone() for name, mask in smaller.own.items()} if smaller else {}
        """The survivors of each attack that is scored alone."""
        self.keys: list[Any] = list(smaller.keys) if smaller else []
        """Of the shards that hold this contest's counterexamples."""
        self.tried, self.blind, self.masked = (torch.zeros_like(correct) for _ in range(3))
        self._met: dict[str, Tensor] = {}
        self.closest = torch.full((len(correct),), torch.inf)
        self.stages: list[Stage] = []
        self.lineage: list[str] = [*(smaller.lineage if smaller else ()), str(threat)]
        self._white_box_ran, self._black_box_breaks = False, 0

    @property
    def standing(self) -> Tensor:
        return self.correct & ~self.fooled

    def attack(self, name: str, attack: Attack, among: Tensor | None = None, alone: bool = False) -> None:
        """On the samples that stand, or `among` these. If `alone`, on all, so that it has an accuracy of its own."""
        pending = (self.own.get(name, self.correct) if alone else self.standing if among is None else among).clone()
        self._met[repr(attack)] = self._met.get(repr(attack), pending) | pending
        failed, whole = torch.zeros_like(pending), True
        for step in attack.stages():
            shards = self._run(name, attack, step, pending)
            missed = torch.zeros_like(pending)
            for shard in shards:
                pending[shard.ids] &= ~shard.fooled
                failed[shard.ids] |= shard.errored
                missed[shard.ids] = shard.not_run
            if missed.any():
                whole = False
                self._stand_in(step, missed)
        if alone and whole:
            self.own[name] = pending & ~failed
        elif alone:
            self.own.pop(name, None)

    def _stand_in(self, step: Step, missed: Tensor) -> None:
        if step.stand_in is None:
            self.errored |= missed
            return
        self.top_up(type(step.stand_in).__name__.lower(), step.stand_in, missed)

    def top_up(self, name: str, attack: Attack, among: Tensor) -> None:
        """Attack those of `among` that stand and have not met this attack yet."""
        self.attack(name, attack, among & self.standing & ~self._met.get(repr(attack), torch.zeros_like(among)))

    def _run(self, name: str, attack: Attack, step: Step, pending: Tensor) -> list[Shard]:
        if not pending.any():
            return []
        key = [self.lineage, name, attack.model_dump(mode="json"), step.name, hex(to_mask(pending.tolist()))]
        title = f"{self.threat}: {name} {step.name}".strip()
        shards = self.bench.run(key, title, step, self.threat, pending.nonzero()[:, 0], self.closest)
        stage = Stage(attack=name, name=step.name or name)
        for shard in shards:
            self._enter(shard, stage, title, step)
        self.keys.append(key)
        self.stages.append(stage)
        self._watch_for_masking(step, stage)
        log.info(
            "%s: %d new breaks in %.1f s; %d of %d stand",
            *(title, stage.new_breaks, stage.seconds, int(self.standing.sum()), len(pending)),
        )
        return shards

    def _enter(self, shard: Shard, stage: Stage, title: str, step: Step) -> None:
        ids = shard.ids
        stage.forwards += shard.forwards
        stage.backwards += shard.backwards
        stage.seconds = round(stage.seconds + shard.seconds, 3)
        if shard.not_run:
            stage.status = "not run"
            then = "Our own attack stood in for it" if step.stand_in else "Its samples do not count as robust"
            self.findings.warn("not run", f"{title} was not run: {shard.error}. {then}.")
            return
        if shard.error:
            stage.status = "errored"
            self.findings.warn("errors", f"{title} failed ({shard.error}). Its samples do not count as robust.")
        elif (shard.errored & ~shard.fooled).any():
            self.findings.warn("errors", f"{title} met NaN images or logits. Those samples do not count as robust.")
        stage.attacked += len(ids)
        stage.broken += int(shard.fooled.sum())
        stage.new_breaks += int((shard.fooled & ~self.fooled[ids]).sum())
        self.tried[ids] = True
        self.fooled[ids] |= shard.fooled
        self.errored[ids] |= shard.errored
        self.blind[ids] |= shard.blind
        self.masked[ids] |= shard.masked
        self.closest[ids] = self.closest[ids].minimum(shard.closest)

    def _watch_for_masking(self, step: Step, stage: Stage) -> None:
        if not step.black_box:
            self._white_box_ran |= stage.status == "ran"
        elif self._white_box_ran and stage.new_breaks:
            self._black_box_breaks += stage.new_breaks
            if self._black_box_breaks > MASKING_SHARE * len(self.correct):
                self.findings.warn(
                    "masking",
                    f"Gradient masking under {self.threat}: {stage.attack} broke {stage.new_breaks} samples without"
                    " gradients that the gradient attacks left standing. The true robustness may be lower.",
                )

    def outcomes(self) -> Outcomes:
        tried = self.tried | (self.threat.radius == 0)
        errored = self.standing & self.errored
        return Outcomes(
            norm=self.threat.norm,
            radius=format_radius(self.threat.radius),
            survived=to_mask((self.standing & tried & ~errored).tolist()),
            fooled=to_mask((self.correct & self.fooled).tolist()),
            errored=to_mask(errored.tolist()),
            not_tried=to_mask((self.standing & ~tried & ~errored).tolist()),
            attacks={name: to_mask(mask.tolist()) for name, mask in self.own.items()},
            stages=self.stages,
        )
