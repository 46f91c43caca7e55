"""Gradient ascent under any threat: each step goes uphill in pixels, and the threat takes it back to what it admits."""

from dataclasses import dataclass
from typing import ClassVar

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import ascend
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.projected import Climb, KeepsBest
from muonbench.plugins import register_attack
from muonbench.threats.base import ThreatModel
from muonbench.threats.norm import unit_peak

_LONGEST, _SHORTEST = 1.0, 1 / 512


@dataclass(frozen=True)
class _AdmittedSteps(KeepsBest):
    """The threat's scale is unknown, so the steps shrink from the whole box to under one grey level."""

    threat: ThreatModel
    shape: tuple[int, int, int]
    by_sign: bool

    def move(self, state: Climb, step: int) -> Climb:
        length = _LONGEST * (_SHORTEST / _LONGEST) ** ((step - 1) / max(1, self.steps - 1))
        uphill = state.gradient.sign() if self.by_sign else unit_peak(state.gradient)
        x, proposal = state.x.view(-1, *self.shape), (state.point + length * uphill).clamp(0, 1)
        return state._replace(point=self.threat.admit(x.clone(), proposal.view_as(x)).flatten(1).clamp(0, 1))


@register_attack("admitted-pgd")
class AdmittedPGD(Attack):
    """PGD towards each likely target, with the threat's own `admit` as its projection. It works under any threat."""

    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT

    steps: Count = 30
    targets: Count = 9

    def run(self, arena: Arena) -> None:
        chosen = arena.likely_targets(self.targets)
        rows, targets = arena.rows.repeat(chosen.shape[1]), chosen.T.flatten()
        for by_sign in (True, False):
            rule = _AdmittedSteps(self.steps, arena.threat_model, arena.shape, by_sign)
            for batch in arena.batches(rows):
                x = arena.x[rows[batch]]
                ascend(arena, rule, rule.begin(x, x), rows[batch], targeted_margin, targets[batch])
