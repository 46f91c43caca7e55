"""The smallest perturbation that fools the model, within the radius.

A linear model of the network gives each class's distance, which is exact if the network is linear. The nearest few
classes then get gradient steps in a ball that shrinks while the point is adversarial and grows while it is not, as in
FMN (arXiv:2102.12827). Each point is submitted, so every distance is that of a verified counterexample.
"""

import math
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.attacks.arena import Arena
from muonbench.attacks.backward_passes import SoftReLU
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.linearisation import candidate_classes, linearised
from muonbench.attacks.losses import targeted_margin
from muonbench.norms.l2 import L2

_BISECTIONS = 14
_SMALLEST = 1e-6
"""As a share of the radius: the lower end of the bisection."""
_OVERSHOOT = 1.002
_FIRST_SHRINK, _LAST_SHRINK = 0.1, 0.001
_MOMENTUM = 0.5
_SOFT_WIDTH, _SOFT_SHARE = 0.3, 0.6
"""ReLUs start with the gradient of a softplus this wide, and have their own after this share of the steps."""
_FIRST_STEP, _LAST_STEP = 1.0, 0.01
"""As shares of the ball's radius."""


class _Pairs(NamedTuple):
    """(sample, target) pairs, each with a point in a ball of its own."""

    rows: Tensor
    targets: Tensor
    clean_loss: Tensor
    radius: Tensor
    """(pairs, 1)."""
    point: Tensor

    def select(self, keep: Tensor) -> "_Pairs":
        return _Pairs(*(tensor[keep] for tensor in self))


def _linear_distance(arena: Arena, x: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
    """The least radius at which `value` + `gradient`·δ reaches 0 in ball ∩ box, as (batch, 1).

    Beyond the arena's radius it is extrapolated, which still orders the classes.
    """

    def gain(radius: Tensor) -> Tensor:
        return (gradient * (arena.norm.vertex(x, gradient, radius) - x)).sum(1, keepdim=True)

    needed, high = -value[:, None], torch.full_like(x[:, :1], arena.radius)
    low, most = _SMALLEST * high, gain(high)
    for _ in range(_BISECTIONS):
        middle = (low * high).sqrt()
        enough = gain(middle) >= needed
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    return torch.where(most >= needed, high, (arena.radius * needed / most.clamp_min(1e-30)).clamp_max(1e30))


def _nearest_classes(arena: Arena, count: int, likeliest: int) -> Tensor:
    """For each sample, the `count` wrong classes with the smallest linear distance."""

    def distances(wanted: Tensor) -> Tensor:
        found = torch.full(wanted.shape, torch.inf, device=wanted.device)
        for rows, classes, value, gradient in linearised(arena, arena.rows, wanted):
            found[rows, classes] = _linear_distance(arena, arena.x[rows], value, gradient)[:, 0]
        return found

    likely = arena.likely_targets(likeliest + 1)
    first = torch.zeros_like(arena.clean_logits(), dtype=torch.bool).scatter_(1, likely[:, :likeliest], True)
    found = distances(first)
    if likely.shape[1] > likeliest:
        reach = found.amin(1, keepdim=True).clamp_max(arena.radius)
        found = found.minimum(distances(candidate_classes(arena, arena.rows, likeliest, reach) & ~first))
    return found.topk(min(count, likely.shape[1]), largest=False).indices


def _linear_solution(arena: Arena, rows: Tensor, targets: Tensor) -> _Pairs:
    x = arena.x[rows]
    value, gradient = arena.look(rows, x, targeted_margin, targets, inside=False)
    radius = (_OVERSHOOT * _linear_distance(arena, x, value, gradient)).clamp_max(arena.radius)
    return _Pairs(rows, targets, value, radius, arena.norm.vertex(x, gradient, radius))


def _descend(arena: Arena, pairs: _Pairs, steps: int, soft: bool) -> _Pairs:
    """Returns each pair at its nearest adversarial point or, if it found none, at its last."""
    rows, targets, clean_loss, radius, point = pairs
    x, direction, norm = arena.x[rows], torch.zeros_like(point), arena.norm
    best, best_radius = point, torch.full_like(radius, torch.inf)
    for step in range(steps):
        width = soft * _SOFT_WIDTH * max(0.0, 1 - step / (_SOFT_SHARE * steps)) ** 2
        with arena.model.within(partial(SoftReLU, width)) if width else nullcontext():
            loss, gradient = arena.look(rows, point, targeted_margin, targets, inside=False)
        size, adversarial = norm.size(point - x)[:, None], (loss > arena.model.slack)[:, None]
        nearer = adversarial & (size < best_radius)
        best, best_radius = torch.where(nearer, point, best), torch.where(nearer, size, best_radius)
        fading = (1 + math.cos(math.pi * step / steps)) / 2
        shrink = _LAST_SHRINK + (_FIRST_SHRINK - _LAST_SHRINK) * fading**2
        # Until it has crossed the boundary, the ball grows to where the loss would reach 0 at its mean rate so far.
        secant = (clean_loss / (clean_loss - loss).clamp_max(-1e-30)).clamp(1, 2)[:, None]
        growth = torch.where(best_radius.isinf(), secant, 1.0) * (1 + shrink)
        radius = torch.where(adversarial, radius.minimum(best_radius) * (1 - shrink), radius * growth)
        radius = radius.clamp_max(arena.radius)
        direction = _MOMENTUM * direction + L2().ascent(gradient, gradient)
        length = _LAST_STEP + _FIRST_STEP * fading
        if norm.sparse:  # Dense steps, from which the projection picks the pixels.
            uphill = L2().ascent(direction, direction) * (3 * length * radius.minimum(radius.sqrt()))
        else:
            uphill = norm.ascent(direction, direction) * (length * radius)
        point = norm.project(x, point + uphill, radius)
    found = best_radius.isfinite()
    arena.submit(rows[found[:, 0]], best[found[:, 0]], nearer=True)
    return _Pairs(rows, targets, clean_loss, torch.where(found, best_radius, radius), torch.where(found, best, point))


class MinimumNorm(Attack):
    """Runs after a suite, on the samples that it has fooled."""

    targets: Count = 3
    first_steps: Count = 15
    """For each of the `targets` nearest classes."""
    steps: Count = 60
    """For the one of them that came nearest."""

    def run(self, arena: Arena) -> None:
        chosen, size = _nearest_classes(arena, self.targets, likeliest=9), arena.model.batch_size
        for rows in arena.rows.split(size):
            tried = []
            for targets in chosen[rows].T:
                start = _linear_solution(arena, rows, targets)
                arena.submit(rows, start.point, nearer=True)
                tried.append(_descend(arena, start, self.first_steps, soft=False))
            pairs = _Pairs(*map(torch.cat, zip(*tried, strict=True)))
            nearest = pairs.radius.view(len(tried), -1).argmin(0) * len(rows) + torch.arange(len(rows)).to(rows)
            # Softened ReLUs find better optima on some models and worse on others, so both kinds get a run.
            for soft in (True, False):
                _descend(arena, pairs.select(nearest), self.steps, soft)
        self._pull_in(arena)

    def _pull_in(self, arena: Arena) -> None:
        """Bisect the line from each image to its counterexample."""
        rows = arena.rows[arena.fooled]
        x, far = arena.x[rows], arena.counterexamples[rows]
        low, high = torch.full_like(x[:, :1], 0.75), torch.ones_like(x[:, :1])
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fools = arena.submit(rows, torch.lerp(x, far, middle), nearer=True)[:, None]
            low, high = torch.where(fools, low, middle), torch.where(fools, middle, high)
