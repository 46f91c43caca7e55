"""Pairs of a sample and a target class, and the searches that work on them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.repeats import earlier_repeats
from muonbench.attacks.ascent import Best, choose, select
from muonbench.formats.manifest import MAX_CLASSES


class Pairs(NamedTuple):
    """(sample, target) pairs. The loss is the target's logit minus the true class's, so it rises to 0."""

    rows: Tensor
    targets: Tensor
    clean_loss: Tensor
    loss: Tensor
    """The highest so far."""
    point: Tensor
    """Where that was found."""

    @property
    def removed(self) -> Tensor:
        return self.loss - self.clean_loss

    @property
    def margin_ratio(self) -> Tensor:
        """The remaining margin divided by the margin that the attack has removed. Near 0, the pair is about to fall."""
        return -self.loss / self.removed.clamp_min(1e-30)

    def improved_by(self, found: Best) -> "Pairs":
        point = choose((found.loss > self.loss)[:, None], found.point, self.point)
        return self._replace(loss=self.loss.maximum(found.loss), point=point)


Search = Callable[[Arena, Pairs, int, Tensor], Best]
"""Takes one batch of pairs, a number of steps, and a salt for each pair's noise. Returns the best that it found."""
QUERIES_PER_STEP = 6
"""What a search without gradients gets in place of one step."""
_MOST_SEARCHES = 37
"""More than the searches that one pair can get, so that each start of each search has a salt of its own."""


def in_turn(first: Search, second: Search) -> Search:
    """A search that gives the point of `first` to `second`, and returns the better result."""

    def search(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        found = first(arena, pairs, steps, salt)
        if arena.fooled[pairs.rows].all():
            return found
        further = second(arena, pairs._replace(point=found.point), steps, salt)
        is_better = further.loss > found.loss
        return Best(further.loss.maximum(found.loss), further.point.where(is_better[:, None], found.point))

    return search


def searched(arena: Arena, pairs: Pairs, search: Search, steps: int, number: int, starts: int = 1) -> Best:
    """For each pair, the best of so many `starts` of `search`. Each `number` gives the starts other noise."""
    count = len(pairs.rows)
    best = Best(torch.full_like(pairs.loss, -torch.inf), pairs.point.clone())
    for batch in arena.batches(pairs.rows.repeat(starts)):
        places = batch % count
        salt = pairs.targets[places] + MAX_CLASSES * (_MOST_SEARCHES * (batch // count) + number)
        found = search(arena, select(pairs, places), steps, salt)
        wins = ((ranks(places, found.loss) == 0) & (found.loss > best.loss[places])).nonzero()[:, 0]
        best.loss[places[wins]] = found.loss[wins]
        best.point[places[wins]] = found.point[wins]
    return best


def ranks(rows: Tensor, scores: Tensor) -> Tensor:
    """The place of each pair among those of its sample, from 0 for the highest score."""
    order = scores.argsort(descending=True, stable=True)
    return torch.empty_like(order).scatter_(0, order, earlier_repeats(rows[order]))


def closest(arena: Arena, pairs: Pairs, count: int) -> Pairs:
    """For each sample that stands, its `count` pairs with the lowest margin ratios."""
    kept = (ranks(pairs.rows, -pairs.margin_ratio) < count) & ~arena.fooled[pairs.rows]
    return select(pairs, kept.nonzero()[:, 0])
