"""Gradient ascent under any threat: each step goes uphill in pixels, and the threat takes it back to what it admits."""

from dataclasses import dataclass

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import Best, ascend
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.projected import Climb, KeepsBest
from muonbench.threats.base import ThreatModel
from muonbench.threats.norm import unit_peak

_LONGEST, _SHORTEST = 1.0, 1 / 512


@dataclass(frozen=True)
class _Steps(KeepsBest):
    """The threat's scale is unknown, so the steps shrink from the whole box to under one grey level."""

    threat: ThreatModel
    shape: tuple[int, int, int]
    by_sign: bool

    def move(self, state: Climb, step: int) -> Climb:
        length = _LONGEST * (_SHORTEST / _LONGEST) ** ((step - 1) / max(1, self.steps - 1))
        uphill = state.gradient.sign() if self.by_sign else unit_peak(state.gradient)
        x, proposal = state.x.view(-1, *self.shape), (state.point + length * uphill).clamp(0, 1)
        return state._replace(point=self.threat.admit(x.clone(), proposal.view_as(x)).flatten(1).clamp(0, 1))


@dataclass(frozen=True)
class AdmittedSteps:
    """A `Search`."""

    by_sign: bool
    """Whether every pixel takes a step of the same length."""
    restarts: bool = False
    """Whether it starts from a random admissible image, and not from the image itself."""

    def __call__(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        x = arena.x[pairs.rows]
        start = arena.random_start(pairs.rows, "admitted", salt=salt) if self.restarts else x
        rule = _Steps(steps, arena.threat_model, arena.shape, self.by_sign)
        end = ascend(arena, rule, rule.begin(x, start), pairs.rows, targeted_margin, pairs.targets)
        return Best(end.best_loss, end.best)
