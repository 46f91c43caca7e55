"""The race of the suite `fast`: passes go only to the (sample, target) pairs whose verdict is in doubt."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.anneal import FIRST_REACH, Anneal
from muonbench.attacks.apgd_step import continue_apgd, restart_apgd
from muonbench.attacks.ascent import ascend, select
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.fast.rugged import soft_ascent
from muonbench.attacks.fast.screening import opening
from muonbench.attacks.frank_wolfe import RANKED_CLASSES
from muonbench.attacks.pairs import Pairs
from muonbench.formats.manifest import MAX_CLASSES
from muonbench.plugins import register_attack

LONG_STEPS, SHORT_STEPS = 100, 30

Search = Callable[[Arena, Pairs, int, int, Tensor], Tensor]
"""From the arena, pairs, steps, the round's number and a salt for each pair's noise, to the highest losses."""


def _continue_apgd(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Tensor:
    return continue_apgd(arena, pairs.rows, pairs.point, targeted_margin, pairs.targets, steps)


def _restart(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Tensor:
    return restart_apgd(arena, pairs.rows, targeted_margin, pairs.targets, steps, "race", number, salt=salt)


def _soften(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Tensor:
    return soft_ascent(arena, pairs, steps)


def _anneal(
    arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor, polish: int = 0, **options: float
) -> Tensor:
    """The last `polish` of the steps are APGD's."""
    x = arena.x[pairs.rows]
    start = arena.random_start(pairs.rows, "race", number, salt=salt, reach=FIRST_REACH) if number else x
    rule = Anneal(steps - polish, arena.norm, arena.radii(pairs.rows), **options)
    end = ascend(arena, rule, rule.begin(x, start), pairs.rows, targeted_margin, pairs.targets)
    if not polish or arena.fooled[pairs.rows].all():
        return end.best_loss
    return continue_apgd(arena, pairs.rows, end.best, targeted_margin, pairs.targets, polish)


class Round(NamedTuple):
    limit: float
    """A pair enters while its margin ratio is under this, plus a multiple of the spread of its earlier results."""
    search: Search
    steps: int
    starts: int = 1
    fp32: bool = False
    """It runs in fp32 even when the others run in bf16, and so settles the close calls."""


class Course(NamedTuple):
    screen: float
    """The limit on a pair's linear ratio."""
    spreads: float
    rounds: list[Round]


def _sparse_restarts() -> Iterator[Round]:
    """A few pixels that move far give many local optima. Each kind of search is the best on some model."""
    polished = partial(_anneal, polish=10, last_length=1, shrinking=0.9)
    soft = partial(_anneal, first_length=8, last_length=0.5, momentum=0.6, softness=0.3)
    first: list[Search] = [
        polished,
        soft,
        _anneal,
        _restart,
        partial(_anneal, softness=0.7),
        polished,
        _anneal,
        _restart,
    ]
    later: list[Search] = [polished, _anneal, _restart, polished, soft, _anneal] * 2
    done = 0
    for search, starts in zip([*first, *later], [1] * 8 + [2] * 4 + [3] * 8, strict=True):
        yield Round(1.1 / (done + 1), search, SHORT_STEPS, starts, fp32=done >= 4)
        done += starts


_DENSE = Course(
    2.5,
    2.0,
    [
        Round(0.4, _continue_apgd, 8),
        Round(0.16, _soften, 20),
        Round(0.1, _restart, SHORT_STEPS),
        Round(0.03, _restart, LONG_STEPS, fp32=True),
        Round(0.01, _restart, LONG_STEPS, fp32=True),
    ],
)
_SPARSE = Course(4.5, 0.5, [Round(2.5, partial(_anneal, first_length=6, last_length=0.7), 10), *_sparse_restarts()])


@register_attack("race")
class Race(Attack):
    """A few steps for each target within reach, then more starts for the pairs that are close to falling."""

    pooled: ClassVar[bool] = True
    tolerates_bf16: ClassVar[bool] = True
    screens: ClassVar[bool] = True
    targets: Count = 9
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer. `benchmarks/calibrate.py` shows what it buys."""

    def _rounds(self, arena: Arena, course: Course) -> Iterator[Round]:
        return iter(course.rounds)

    def run(self, arena: Arena) -> None:
        course, close_call = _SPARSE if arena.norm.sparse else _DENSE, arena.model.close_call
        screen = max(1.0, course.screen * self.caution**0.5) if self.screens else math.inf
        pairs = opening(arena, self.targets, max(RANKED_CLASSES, self.targets), screen)
        results = pairs.loss.new_full((len(pairs.rows), sum(each.starts for each in course.rounds)), torch.nan)
        spread, done = torch.zeros_like(pairs.loss), 0
        for number, (limit, search, steps, starts, fp32) in enumerate(self._rounds(arena, course)):
            allowed = self.caution * (limit * pairs.removed + course.spreads * spread)
            kept = ((-pairs.loss < allowed.clamp_min(close_call)) & ~arena.fooled[pairs.rows]).nonzero()[:, 0]
            if not len(kept):
                return
            pairs, results = select(pairs, kept), results[kept]
            places = torch.arange(len(kept) * starts, device=kept.device)
            with arena.model.in_fp32() if fp32 else nullcontext():
                for batch in arena.batches(pairs.rows.repeat(starts)):
                    place, start = places[batch] % len(kept), places[batch] // len(kept)
                    own = select(pairs, place)
                    results[place, done + start] = search(arena, own, steps, number, own.targets + MAX_CLASSES * start)
            done, close_call = done + starts, 0.0 if fp32 else close_call
            pairs = pairs._replace(loss=pairs.loss.maximum(results.nan_to_num(-torch.inf).amax(1)))
            spread = (pairs.loss - results[:, :done].nanmedian(1).values).nan_to_num(0.0, 0.0, 0.0)


class UnscreenedRace(Race):
    """For a rugged model, on which a linear forecast says little about which class is nearest."""

    screens: ClassVar[bool] = False

    def _rounds(self, arena: Arena, course: Course) -> Iterator[Round]:
        return islice(course.rounds, 3)


class ShortRace(Race):
    """For validation during training. It leaves out the long rounds, and ends when two in a row break almost nothing.

    A model that was trained against a short L1 attack can learn to mislead any that starts at the image, so random
    starts must follow for as long as they keep breaking images.
    """

    def _rounds(self, arena: Arena, course: Course) -> Iterator[Round]:
        falls = [int(arena.fooled.sum())]
        for each in (each for each in course.rounds if each.steps < LONG_STEPS):
            yield each._replace(fp32=False)
            falls.append(int(arena.fooled.sum()))
            if len(falls) > 3 and falls[-1] - falls[-3] <= 0.01 * len(arena.rows):
                return


class CurveRace(Race):
    """For a curve, where every sample is close to falling within the radius that it is given."""

    def _rounds(self, arena: Arena, course: Course) -> Iterator[Round]:
        return islice(course.rounds, 9 if arena.norm.sparse else 3)
