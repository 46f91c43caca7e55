"""Pairs of a sample and a target class, which the races rank and drop."""

from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import select


class Pairs(NamedTuple):
    """(sample, target) pairs. The loss is the target's logit minus the true class's, so it rises to 0."""

    rows: Tensor
    targets: Tensor
    clean_loss: Tensor
    loss: Tensor
    point: Tensor

    @property
    def removed(self) -> Tensor:
        return self.loss - self.clean_loss

    @property
    def margin_ratio(self) -> Tensor:
        """The remaining margin divided by the margin that the attack has removed. Near 0, the pair is about to fall."""
        return -self.loss / self.removed.clamp_min(1e-30)


def best_of_each(arena: Arena, pairs: Pairs, count: int) -> Pairs:
    """For each sample that stands, its `count` pairs with the highest loss."""
    pairs = select(pairs, (~arena.fooled[pairs.rows]).nonzero()[:, 0])
    order = pairs.loss.argsort(descending=True, stable=True)
    order = order[pairs.rows[order].argsort(stable=True)]
    rows = pairs.rows[order]
    return select(pairs, order[torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows) < count])
