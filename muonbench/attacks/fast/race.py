"""The race of the suite `fast`: passes go only to the (sample, target) pairs whose verdict is in doubt."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import Best, select
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.fast.screening import opening
from muonbench.attacks.fast.searches import Search, anneal, go_on, rebuild, restart, soft_restart, soften
from muonbench.attacks.frank_wolfe import RANKED_CLASSES
from muonbench.attacks.pairs import Pairs
from muonbench.formats.manifest import MAX_CLASSES
from muonbench.plugins import register_attack

LONG_STEPS, SHORT_STEPS = 100, 30


class Round(NamedTuple):
    limit: float
    """A pair enters while its margin ratio is under this, plus a multiple of the spread of its earlier results."""
    search: Search
    steps: int
    starts: int = 1
    fp32: bool = False
    """It runs in fp32 even when the others run in bf16, and so settles the close calls."""
    local: bool = False
    """It starts near the best point, so its results say nothing about how far restarts lie apart."""


class Course(NamedTuple):
    screen: float
    """The limit on a pair's linear ratio."""
    spreads: float
    rounds: list[Round]


_FAR = partial(anneal, first_reach=6, first_length=15, last_length=1, shrinking=0.8, momentum=0.4, softness=0.5)
"""About one pair in 100 has an optimum that removes more than twice the margin, and that no path from the image leads
to. A start in a much larger ball finds it most often."""
_POLISHED = partial(anneal, polish=10, last_length=1, shrinking=0.9)
_SOFT = partial(anneal, first_length=8, last_length=0.5, momentum=0.6, softness=0.3)
_FINE = partial(rebuild, undone=0.1, first_length=1.5, last_length=0.02, first_reach=1.1, momentum=0.7)
_MEDIUM = partial(rebuild, undone=0.3, first_length=3, last_length=0.05, first_reach=1.3, momentum=0.6, softness=0.15)
_COARSE = partial(rebuild, undone=0.5, first_length=4, last_length=0.1, first_reach=1.5)


def _sparse_rounds() -> Iterator[Round]:
    """A few pixels that move far give many local optima. Each kind of search is the best on some model."""
    first: list[Search] = [
        _POLISHED,
        _SOFT,
        anneal,
        restart,
        _COARSE,
        _FAR,
        _POLISHED,
        _MEDIUM,
    ]
    later: list[Search] = [
        restart,
        anneal,
        _COARSE,
        _FINE,
        _POLISHED,
        _MEDIUM,
        _SOFT,
        _COARSE,
        anneal,
        _MEDIUM,
        _COARSE,
        _FINE,
    ]
    done = 0
    for search, starts in zip([*first, *later], [1] * 8 + [2] * 4 + [3] * 8, strict=True):
        local = search in (_FINE, _MEDIUM, _COARSE)
        yield Round(1 / (done + 1.15), search, SHORT_STEPS, starts, fp32=done >= 4, local=local)
        done += starts


_DENSE = Course(
    2.5,
    2.0,
    [
        Round(0.4, go_on, 8),
        Round(0.16, soften, 20),
        Round(0.1, restart, SHORT_STEPS),
        Round(0.03, soft_restart, 2 * SHORT_STEPS, fp32=True),
        Round(0.01, soft_restart, LONG_STEPS, fp32=True),
    ],
)
_SPARSE = Course(4.5, 0.5, [Round(3.5, _FAR, 12), *_sparse_rounds()])


def _play(this: Round, number: int, arena: Arena, pairs: Pairs) -> tuple[Pairs, Tensor]:
    """The pairs at their best points after the round, and the loss of each start; NaN where its sample fell before."""
    count = len(pairs.rows)
    places = torch.arange(this.starts * count, device=pairs.rows.device)
    found = Best(pairs.loss.new_full(places.shape, torch.nan), pairs.point.repeat(this.starts, 1))
    for batch in arena.batches(pairs.rows.repeat(this.starts)):
        own = select(pairs, batch % count)
        salt = own.targets + MAX_CLASSES * (batch // count)
        found.loss[batch], found.point[batch] = this.search(arena, own, this.steps, number, salt)
    losses = found.loss.view(this.starts, count).T
    highest, start = losses.nan_to_num(-torch.inf).max(1)
    point = found.point[start * count + places[:count]].where((highest > pairs.loss)[:, None], pairs.point)
    return pairs._replace(loss=pairs.loss.maximum(highest), point=point), losses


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
        results, spread = pairs.loss.new_empty(len(pairs.rows), 0), torch.zeros_like(pairs.loss)
        for number, this in enumerate(self._rounds(arena, course)):
            allowed = self.caution * (this.limit * pairs.removed + course.spreads * spread)
            kept = ((-pairs.loss < allowed.clamp_min(close_call)) & ~arena.fooled[pairs.rows]).nonzero()[:, 0]
            if not len(kept):
                return
            pairs, results, spread = select(pairs, kept), results[kept], spread[kept]
            with arena.model.in_fp32() if this.fp32 else nullcontext():
                pairs, losses = _play(this, number, arena, pairs)
            close_call = 0.0 if this.fp32 else close_call
            if not this.local:
                results = torch.cat([results, losses], 1)
                spread = (pairs.loss - results.nanmedian(1).values).nan_to_num(0.0, 0.0, 0.0)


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
        for each in (each for each in course.rounds if each.steps <= SHORT_STEPS):
            yield each._replace(fp32=False)
            falls.append(int(arena.fooled.sum()))
            if len(falls) > 3 and falls[-1] - falls[-3] <= 0.01 * len(arena.rows):
                return


class CurveRace(Race):
    """For a curve, where every sample is close to falling within the radius that it is given."""

    def _rounds(self, arena: Arena, course: Course) -> Iterator[Round]:
        return islice(course.rounds, 9 if arena.norm.sparse else 3)
