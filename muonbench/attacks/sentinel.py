"""A short random search that asks whether the gradients can be believed."""

from typing import ClassVar

import torch

from muonbench.attacks.apgd_driver import restart_apgd
from muonbench.attacks.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.losses import margin, rivals, targeted_margin
from muonbench.attacks.race import LONG_STEPS
from muonbench.attacks.square import random_search

_NOISE = 1e-3
"""A lead under this share of the clean margin is rounding."""


class Sentinel(Attack):
    """Marks the samples on which random search gets a lower margin than the gradients did."""

    black_box: ClassVar[bool] = True

    samples: Count = 16
    queries: Count = 300

    def run(self, arena: Arena) -> None:
        by_gradient = arena.lowest_margin.clone()
        points = random_search(arena, arena.rows, self.queries)
        with torch.no_grad():
            logits = torch.cat([arena.model.logits(part) for part in points.split(arena.model.batch_size)])
        bar = margin(logits, arena.labels) + _NOISE * margin(arena.clean_logits(), arena.labels) + arena.model.slack
        arena.masked |= arena.fooled
        # The race may have spent only three steps on the class that the search found. The gradients get a fair try.
        doubted = arena.rows[(bar < by_gradient) & ~arena.fooled]
        targets = rivals(logits, arena.labels).argmax(1)
        for batch in arena.batches(doubted):
            rows = doubted[batch]
            _, reached = restart_apgd(arena, rows, targeted_margin, targets[rows], LONG_STEPS, "sentinel")
            arena.masked[rows] = bar[rows] < -reached
