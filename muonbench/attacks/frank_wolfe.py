"""A few Frank–Wolfe steps towards each likely target class. On a linear model the first is the exact optimum."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.attacks.arena import Arena
from muonbench.attacks.linearisation import candidate_classes, linearised
from muonbench.attacks.losses import targeted_margin

RANKED_CLASSES = 100


class Pairs(NamedTuple):
    """(sample, target) pairs. The loss is the target's logit minus the true class's, so it rises to 0."""

    rows: Tensor
    targets: Tensor
    clean_loss: Tensor
    loss: Tensor
    point: Tensor

    def select(self, keep: Tensor) -> "Pairs":
        return Pairs(*(tensor[keep] for tensor in self))

    @property
    def margin_ratio(self) -> Tensor:
        """The remaining margin divided by the margin that the attack has removed. Near 0, the pair is about to fall."""
        return -self.loss / (self.loss - self.clean_loss).clamp_min(1e-30)


def frank_wolfe(arena: Arena, targets: int = 9, steps: int = 3) -> Iterator[Pairs]:
    """The pairs of each sample with its `targets` most promising classes, a batch at a time."""
    rows, chosen = arena.rows, arena.likely_targets(targets + 1)
    if chosen.shape[1] > targets:
        # Ranking takes a pass for each class, which a sample that falls to the likeliest one can do without.
        deque(towards(arena, rows, chosen[:, :1], steps), maxlen=0)
        rows = rows[~arena.fooled]
        if not len(rows):
            return
        chosen = _nearest_targets(arena, rows, targets)
    yield from towards(arena, rows, chosen, steps)


def _nearest_targets(arena: Arena, rows: Tensor, count: int) -> Tensor:
    """The classes that a linear model of the network puts nearest (after MALT, arXiv:2407.02240)."""
    wanted = candidate_classes(arena, rows, max(RANKED_CLASSES, count), arena.radius)
    reached = torch.full(wanted.shape, -torch.inf, device=wanted.device)
    for places, classes, value, gradient in linearised(arena, rows, wanted):
        x = arena.x[rows[places]]
        reached[places, classes] = value + (gradient * (arena.norm.vertex(x, gradient, arena.radius) - x)).sum(1)
    return reached.topk(count).indices


def towards(arena: Arena, samples: Tensor, chosen: Tensor, steps: int) -> Iterator[Pairs]:
    """Each step goes part of the way to the best corner of ball ∩ box for the present gradient."""
    all_rows, all_targets = samples.repeat(chosen.shape[1]), chosen.T.flatten()
    for batch in arena.batches(all_rows):
        rows, classes = all_rows[batch], all_targets[batch]
        x = point = arena.x[rows]
        clean_loss, gradient = arena.look(rows, x, targeted_margin, classes)
        pairs = Pairs(rows, classes, clean_loss, clean_loss, x)
        for step in range(steps):
            point = torch.lerp(point, arena.norm.vertex(x, gradient, arena.radius), 2 / (step + 2))
            loss, gradient = arena.look(pairs.rows, point, targeted_margin, pairs.targets, gradient=step < steps - 1)
            better = (loss > pairs.loss)[:, None].to(point.dtype)
            pairs = pairs._replace(loss=loss.maximum(pairs.loss), point=torch.lerp(pairs.point, point, better))
            standing = ~arena.fooled[pairs.rows]
            if not standing.all():
                pairs, x, point = pairs.select(standing), x[standing], point[standing]
                gradient = gradient[standing] if len(gradient) else gradient
            if not len(x):
                break
        yield pairs
