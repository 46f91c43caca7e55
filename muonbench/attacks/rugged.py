"""Searches for rugged loss surfaces, on which the gradient at a point says little about the rest of the ball.

`fast` gives them to its closest survivors. None is registered, as each starts from what the race has found.
"""

from collections import deque
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.attacks.apgd_driver import run_apgd
from muonbench.attacks.apgd_step import Stepper
from muonbench.attacks.arena import Arena
from muonbench.attacks.backward_passes import SoftReLU
from muonbench.attacks.base import Attack, Count, Stage
from muonbench.attacks.frank_wolfe import towards
from muonbench.attacks.losses import carlini_wagner, cross_entropy, targeted_margin
from muonbench.attacks.square import random_search
from muonbench.norms.base import gaussian

_RIVAL, _ANY = -2, -1
_AIMS = (_RIVAL, _ANY, 0, _RIVAL, 1, 2, _RIVAL, _ANY, 3, 0, 1, 4, _RIVAL, 5, 2, 6, _ANY, 7, 8)
"""What each start aims at: the class that has come nearest so far, any wrong class, or the n-th likeliest."""
_GRIDS = ((1, None), (4, 4), (None, 1), (7, 7), (None, None), (2, 2), (14, 14))
"""The rows and columns of each start's random pattern; None is one for each pixel."""
_MOMENTUM, _FIRST_STEP, _LAST_STEP = 0.8, 0.5, 0.02
_SMOOTHED_SHARE = 0.75
"""Of the steps. The smoothing fades over these, and the rest climb the model's own loss."""
_FIRST_WIDTH = 0.3


def _aimed_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    targeted = targeted_margin(logits, labels, targets.clamp_min(0))
    return torch.where(targets == _ANY, cross_entropy(logits, labels, targets), targeted)


def _patterned_start(arena: Arena, start: int) -> Tensor:
    """A corner of ball ∩ box in the direction of random stripes or blocks, to which convolutions respond strongly."""
    channels, *size = arena.shape
    grid = [min(side, cells or side) for side, cells in zip(size, _GRIDS[start % len(_GRIDS)], strict=True)]
    pattern = gaussian(arena.noise(arena.rows, channels * grid[0] * grid[1], "pattern", start))
    return arena.norm.vertex(arena.x, F.interpolate(pattern.view(-1, channels, *grid), size).flatten(1), arena.radius)


class SmoothedAscent(Attack):
    """Short Frank–Wolfe runs with momentum from patterned starts, on a smoothed loss.

    The loss is smoothed by taking each gradient at a randomly displaced point or, with `soft_relu`, by giving ReLUs
    the gradient of a softplus.
    """

    starts: Count
    steps: Count = 25
    first_start: int = 0
    """The number of the first start, which sets its noise and its aim."""
    soft_relu: bool = False

    def run(self, arena: Arena) -> None:
        likely, numbers = arena.likely_targets(max(_AIMS) + 1), range(self.first_start, self.first_start + self.starts)
        aims = {_RIVAL: arena.ledger.rival.clone(), _ANY: torch.full_like(arena.labels, _ANY)}
        chosen = [_AIMS[number % len(_AIMS)] for number in numbers]
        targets = torch.cat([aims[aim] if aim < 0 else likely[:, aim % likely.shape[1]] for aim in chosen])
        points = torch.cat([_patterned_start(arena, number) for number in numbers])
        rows = arena.rows.repeat(self.starts)
        salt = torch.tensor(numbers, device=rows.device).repeat_interleave(len(arena.rows))
        for batch in arena.batches(rows):
            self._ascend(arena, rows[batch], points[batch], targets[batch], salt[batch])

    def _ascend(self, arena: Arena, rows: Tensor, point: Tensor, targets: Tensor, salt: Tensor) -> None:
        noise = arena.noise(rows, point.shape[1], "smoothing", salt=salt)
        shift = arena.norm.random_start(torch.full_like(point, 0.5), arena.radius, noise) - 0.5
        direction, no_gradient = torch.zeros_like(point), arena.no_gradient.clone()
        for step in range(self.steps):
            smoothing = max(0.0, 1 - step / (_SMOOTHED_SHARE * self.steps))
            noisy, soft = bool(smoothing) and not self.soft_relu, bool(smoothing) and self.soft_relu
            # Rotating one draw of noise gives each pixel a fresh value, for far less than a new draw costs.
            query = point.add(shift.roll(37 * step, 1), alpha=smoothing).clamp_(0, 1) if noisy else point
            with arena.model.within(partial(SoftReLU, _FIRST_WIDTH * smoothing**2)) if soft else nullcontext():
                _, gradient = arena.look(rows, query, _aimed_loss, targets, inside=not noisy)
            direction = _MOMENTUM * direction + gradient / gradient.abs().sum(1, keepdim=True).clamp_min(1e-30)
            length = _LAST_STEP + _FIRST_STEP * (1 - step / self.steps)
            point = torch.lerp(point, arena.norm.vertex(arena.x[rows], direction, arena.radius), length)
            standing = ~arena.fooled[rows]
            if not standing.all():
                rows, point, targets, shift, direction = (t[standing] for t in (rows, point, targets, shift, direction))
                if not len(rows):
                    break
        arena.no_gradient = no_gradient  # A flat spot at a random corner is no fault of the model's gradients.


class LinearStep(Attack):
    """One step towards the class that has come nearest. On a linear model it gives the lowest margin exactly."""

    def run(self, arena: Arena) -> None:
        deque(towards(arena, arena.rows, arena.ledger.rival.clamp_min(0)[:, None], steps=1), maxlen=0)


class PolishedSquare(Attack):
    """Square, and then APGD from the best point that it found."""

    queries: Count
    steps: int = 0
    """Of APGD."""
    attempt: int = 0

    def stages(self) -> list[Stage]:
        return [Stage("", self.run, black_box=True)]

    def run(self, arena: Arena) -> None:
        arena.clean_logits()
        no_gradient, together = arena.no_gradient.clone(), 1 + self.queries // 1000
        for rows in arena.batches(arena.rows):
            best = random_search(arena, rows, self.queries, "polished", self.attempt, together=together)
            if self.steps:
                stepper = Stepper(arena.norm, arena.radius, first_step=0.5)
                run_apgd(arena, rows, best, carlini_wagner, arena.labels[rows], self.steps, stepper, None)
        arena.no_gradient = no_gradient
