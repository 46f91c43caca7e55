"""The race of the suite `fast`: passes go only to the (sample, target) pairs whose verdict is in doubt."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import ClassVar, NamedTuple

from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.anneal import FIRST_REACH, Anneal
from muonbench.attacks.apgd_step import continue_apgd, restart_apgd
from muonbench.attacks.ascent import ascend, joined, select
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.frank_wolfe import Pairs, frank_wolfe, towards
from muonbench.plugins import register_attack

LONG_STEPS = 100


def _continue_apgd(arena: Arena, pairs: Pairs, steps: int, number: int) -> Tensor:
    return continue_apgd(arena, pairs.rows, pairs.point, targeted_margin, pairs.targets, steps)


def _restart(arena: Arena, pairs: Pairs, steps: int, number: int) -> Tensor:
    return restart_apgd(arena, pairs.rows, targeted_margin, pairs.targets, steps, "race", number)


def _anneal(arena: Arena, pairs: Pairs, steps: int, number: int) -> Tensor:
    x = start = arena.x[pairs.rows]
    if number:
        start = arena.random_start(pairs.rows, "race", number, salt=pairs.targets, reach=FIRST_REACH)
    rule = Anneal(steps, arena.norm, arena.radius)
    return ascend(arena, rule, rule.begin(x, start), pairs.rows, targeted_margin, pairs.targets).best_loss


class Round(NamedTuple):
    limit: float
    """A pair enters while its margin ratio is under this."""
    search: Callable[[Arena, Pairs, int, int], Tensor]
    steps: int
    fp32: bool = False
    """It runs in fp32 even when the others run in bf16, and so settles the close calls."""


_DENSE = (
    Round(0.4, _continue_apgd, 15),
    Round(0.12, _restart, LONG_STEPS),
    *[Round(0.04, _restart, LONG_STEPS, fp32=True)] * 2,
)
# A few pixels that move far give many local optima, so more pairs get more starts, of two kinds.
_SPARSE = (
    Round(3.0, _anneal, 10),
    Round(0.9, _restart, 30),
    Round(0.5, _restart, 30),
    Round(0.35, _anneal, 25),
    Round(0.25, _restart, LONG_STEPS),
    *(Round(limit, _restart, LONG_STEPS, fp32=True) for limit in (0.15, 0.1)),
    *[Round(0.3, _restart, 30)] * 2,
    Round(0.15, _anneal, 60, fp32=True),
)


@register_attack("race")
class Race(Attack):
    """Three steps for each likely target, then ever longer searches for the pairs that are close to falling."""

    pooled: ClassVar[bool] = True
    tolerates_bf16: ClassVar[bool] = True
    targets: Count = 9
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer. `benchmarks/calibrate.py` shows what it buys."""

    def _rounds(self, arena: Arena) -> Iterator[Round]:
        return iter(_SPARSE if arena.norm.sparse else _DENSE)

    def _open(self, arena: Arena) -> Iterator[Pairs]:
        return frank_wolfe(arena, self.targets)

    def _in_doubt(self, arena: Arena, pairs: Pairs, limit: float) -> Pairs:
        close = (pairs.margin_ratio < self.caution * limit) | (-pairs.loss < arena.model.close_call)
        return select(pairs, (close & ~arena.fooled[pairs.rows]).nonzero()[:, 0])

    def run(self, arena: Arena) -> None:
        first = next(rounds := self._rounds(arena))
        opened = [self._in_doubt(arena, each, first.limit) for each in self._open(arena)]
        if not opened:
            return
        pairs = joined(opened)
        for number, (limit, search, steps, fp32) in enumerate(chain([first], rounds)):
            pairs = self._in_doubt(arena, pairs, limit)
            with arena.model.in_fp32() if fp32 else nullcontext():
                for batch in arena.batches(pairs.rows):
                    pairs.loss[batch] = pairs.loss[batch].maximum(search(arena, select(pairs, batch), steps, number))


class ShortRace(Race):
    """For validation during training: fewer targets and fewer rounds.

    A model that was trained against a short L1 attack can learn to mislead any that starts at the image. So in a
    sparse norm, random starts follow for as long as they keep breaking images.
    """

    targets: Count = 3
    steps: Count = 10

    def _rounds(self, arena: Arena) -> Iterator[Round]:
        if not arena.norm.sparse:
            yield Round(0.3, _continue_apgd, self.steps)
            return
        yield Round(2.0, _anneal, max(2, self.steps))
        for limit in (0.5, 0.9, 0.5, 0.35, 0.35, 0.25):
            before = arena.falls
            yield Round(limit, _restart, min(30, 6 * self.steps))
            if arena.falls - before <= max(1, 0.015 * len(arena.rows)):
                return

    def _open(self, arena: Arena) -> Iterator[Pairs]:
        return towards(arena, arena.rows, arena.likely_targets(self.targets), steps=2)
