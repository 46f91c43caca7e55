"""The race of the suite `fast`: passes go only to the (sample, target) pairs whose verdict is in doubt."""

from collections.abc import Iterator

import torch
from pydantic import Field

from muonbench.attacks.apgd_step import Stepper
from muonbench.attacks.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.climb import climb, climb_afresh
from muonbench.attacks.losses import targeted_margin
from muonbench.attacks.opening import Pairs, open_pairs
from muonbench.plugins import register_attack

SHORT_STEPS, LONG_STEPS = 15, 100
ROUNDS = ("short", "long", "restart", "restart")
LIMITS = {False: (0.4, 0.12, 0.04, 0.04), True: (1.0, 0.3, 0.1, 0.1)}
"""A pair enters a round while its doubt is under the round's limit; by whether the norm is sparse.

`benchmarks/calibrate.py` shows how far under them the pairs lie that do fall.
"""


@register_attack("race")
class Race(Attack):
    """Three steps for each likely target, then ever longer APGD runs for the pairs that are close to falling."""

    targets: Count = 9
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer."""

    def run(self, arena: Arena) -> None:
        for _ in self.rounds(arena):
            pass

    def rounds(self, arena: Arena) -> Iterator[Pairs]:
        """Yields the pairs of each round once it is over, with the losses that they entered it with."""
        limits = [self.caution * limit for limit in LIMITS[arena.norm.sparse]]
        opened = [pairs.select(pairs.doubt < limits[0]) for pairs in open_pairs(arena, self.targets)]
        pairs = Pairs(*map(torch.cat, zip(*opened, strict=True)))
        for number, (kind, limit) in enumerate(zip(ROUNDS, limits, strict=True)):
            pairs = pairs.select((pairs.doubt < limit) & ~arena.fooled[pairs.rows])
            loss = pairs.loss.clone()
            for batch in arena.batches(pairs.rows):
                rows, targets = pairs.rows[batch], pairs.targets[batch]
                if kind == "short":
                    stepper = Stepper(arena.norm, arena.radius, first_step=0.5)
                    _, reached = climb(
                        arena, rows, pairs.point[batch], targeted_margin, targets, SHORT_STEPS, stepper, None
                    )
                else:
                    _, reached = climb_afresh(arena, rows, targeted_margin, targets, LONG_STEPS, "race", number)
                loss[batch] = loss[batch].maximum(reached)
            yield pairs
            pairs = pairs._replace(loss=loss)
