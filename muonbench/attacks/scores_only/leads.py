"""What a search reads from one sample's scores, and the test of whether those are fine enough to show a slope."""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.criterion import MASKED_LOGIT
from muonbench.attacks.cosines import CosineBasis
from muonbench.attacks.eight_bits import rounded

_TARGETS = 9
_UNDERFLOW = 80.0
"""A logit so far under the highest is the logarithm of a probability of 0."""
ROUNDED_TO_ZERO = -6.5
"""The highest logarithm that such a probability is given. It is just under that of the least in eight bits."""
_STEPS = (0.001, 0.004, 0.016, 0.06)
"""The most that a query moves a pixel. Kinks spoil long steps, and rounding in the model short ones."""
LONG_STEP = _STEPS[2]
"""From here on, a step keeps its pattern when the model rounds its pixels to eight bits."""
_TRIALS = 4
STEP_QUERIES = (len(_STEPS) + 1) * (1 + 2 * _TRIALS)
"""What it takes to choose a step."""
_FEW_PIXELS = 8
_NOISY_BEND = 0.4
"""Noise alone gives a bend near √3."""
_NO_NOISE = 1e-3
"""A share of the leads. Kinks make the bend of so small a change large, if the slope is small too."""
_NO_BEND = 0.05
_MOST_BEND = 0.15


class Leads:
    """The leads of one sample's likeliest wrong classes over its true class. It counts the queries."""

    def __init__(self, arena: Arena, row: Tensor) -> None:
        """`row` has one entry."""
        self.arena = arena
        self.row = row
        self.queries = 0
        self._floor = ROUNDED_TO_ZERO
        self.targets = arena.likely_targets(_TARGETS)[row][0]
        clean = arena.clean_logits()[row]
        self.is_shown = self._are_shown(clean)[0, self.targets]
        """For each target, whether it has a score at the image itself."""
        self.at_the_image = self._of(clean)[0]

    def _are_shown(self, logits: Tensor) -> Tensor:
        """A class has no score if its probability was rounded to 0, or its logit masked with −∞."""
        model = self.arena.model
        depth = _UNDERFLOW if model.probabilities else MASKED_LOGIT / 2 if model.masks_classes else torch.inf
        return ~(logits < logits.amax(1, keepdim=True) - depth)

    def _of(self, logits: Tensor) -> Tensor:
        """A class that has no score is put under all that have had one."""
        is_shown = self._are_shown(logits)
        if self.arena.model.probabilities or self.arena.model.masks_classes:
            logits = logits - logits.amax(1, keepdim=True)
            self._floor = min(self._floor, float(logits.where(is_shown, 0).min()) - 1)
            logits = logits.where(is_shown, self._floor)
        return (logits[:, self.targets] - logits[:, self.arena.labels[self.row]]).nan_to_num(0.0, 0.0, 0.0)

    def at(self, points: Tensor) -> Tensor:
        """(points, targets). The points may lie outside the threat."""
        self.queries += len(points)
        return self._of(self.arena.logits(self.row.expand(len(points)), points))

    def _curve_and_rise(self, centre: Tensor, moves: Tensor) -> tuple[float, float]:
        """The sizes of the even and the odd part of what the moves do to the leads, when they are made both ways."""
        leads = self.at(torch.cat([centre, centre + moves, centre - moves]).clamp(0, 1))[:, self.is_shown]
        forth, back = (leads[1:] - leads[:1]).chunk(2)
        return float((forth + back).norm()), float((forth - back).norm())

    def _bend(self, centre: Tensor, moves: Tensor) -> float:
        """How unlike a straight line the leads are along the moves. It is infinite if they do not move."""
        curve, rise = self._curve_and_rise(centre, moves)
        return curve / rise if rise else torch.inf

    def are_noiseless(self) -> bool:
        """Whether the leads follow one level's change of a few pixels, which is too small for any curvature."""
        x = self.arena.x[self.row]
        dice = self.arena.noise(self.row, _TRIALS * x.shape[1], "few pixels").view(_TRIALS, -1)
        count = min(_FEW_PIXELS, x.shape[1] // 2 + 1)
        pixels = self.arena.masked(self.row, dice).topk(count).indices
        moves = torch.zeros_like(dice).scatter_(1, pixels, 1 / 255)
        curve, rise = self._curve_and_rise(rounded(x).clamp(1 / 255, 254 / 255), moves)
        negligible = _NO_NOISE * float(self.at_the_image[self.is_shown].norm())
        return rise > 0 and curve <= max(_NOISY_BEND * rise, negligible)

    def straightest_step(self, basis: CosineBasis, may_ask: bool) -> float | None:
        """The step that shows slopes best, or None if rounding or noise spoils every step."""
        if not self.is_shown.any():
            return None
        if not may_ask:
            return _STEPS[1] if self.is_shown.all() else None
        x = self.arena.x[self.row]
        numbers = torch.linspace(0, len(basis) // 4, _TRIALS, device=x.device).long()
        bends = {step: self._bend(rounded(x.clamp(step, 1 - step)), basis.moves(numbers, step)) for step in _STEPS}
        if bends[_STEPS[0]] == torch.inf:
            bends = {step: bend for step, bend in bends.items() if step >= LONG_STEP}
        least = min(bends.values())
        if least > _MOST_BEND:
            return _STEPS[0] if _STEPS[0] in bends and self.are_noiseless() else None
        # Of steps that are equally straight, the longest is the least moved by rounding.
        return max(step for step, bend in bends.items() if bend <= max(least, _NO_BEND))
