"""The race on a model's scores: estimated gradients first, and random search for what they leave."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.rationed import affordable
from muonbench.attacks.ascent import Best, joined, select
from muonbench.attacks.base import EVERY_THREAT, Count
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.fast.race import Race
from muonbench.attacks.fast.schedule import Evidence
from muonbench.attacks.labels_only.attack import search_by_labels
from muonbench.attacks.pairs import Pairs, searched
from muonbench.attacks.scores_only.sweep import Sweep
from muonbench.attacks.scores_only.tiles import flip_tiles
from muonbench.attacks.sparse.mutations import DICE, mutated
from muonbench.attacks.square import random_search
from muonbench.plugins import register_attack

_SWEEP_SHARES = {"linf": 0.7, "l0": 0.4, "patch": 0.4}
_USUAL_SWEEP_SHARE = 0.9
"""A share of the queries. Random search gets the rest, and is worth most where the best points are corners."""
_MOST_PASSES = {"linf": 2.2, "l0": 2.2, "patch": 2.2}
_USUAL_MOST_PASSES = 6
"""Through all patterns. Later ones seldom gain."""
_SCOUT_SHARE = 0.02
_SWEEP_ROUNDS = 3
_STEEPEST = 64
_LARGE_IMAGE = 3 * 64 * 64
"""In numbers that may change."""
_DOUBT = 22
"""The `scale` of the course. An estimate leaves far more to find than a gradient does."""


class _Searches:
    """The searches in one arena. Each has its own share of the budget, whatever steps the scheduler offers it."""

    def __init__(self, arena: Arena, queries: int) -> None:
        name = arena.threat.name
        passes = _MOST_PASSES.get(name, _USUAL_MOST_PASSES)
        self.queries = queries
        self.scouting = round(_SCOUT_SHARE * queries)
        pixels = arena.x.shape[1]
        # On a large image, random search gains far less from a query than the estimate, which is never whole there.
        is_large = arena.threat.is_ball and pixels > queries
        share = _USUAL_SWEEP_SHARE if is_large else _SWEEP_SHARES.get(name, _USUAL_SWEEP_SHARE)
        self.sweeping = round(min(share * queries, passes * pixels))
        self.opening = min(self.sweeping, max(math.ceil(1.1 * pixels), self.sweeping // 2))
        self.sweeps: dict[int, Sweep] = {}

    def _sweep(self, arena: Arena, row: Tensor, queries: int) -> Best:
        if int(row) not in self.sweeps:
            self.sweeps[int(row)] = Sweep(arena, row, patterns=self.sweeping)
        sweep = self.sweeps[int(row)]
        sweep.run(arena, affordable(arena, row, queries))
        return Best(sweep.best_loss, sweep.best)

    def sweep(self, queries: int, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        return joined([self._sweep(arena, row, queries) for row in pairs.rows[:, None]])

    def scout(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        return random_search(arena, pairs.rows, max(1, self.scouting), salt)

    def _mutate(self, arena: Arena, pairs: Pairs, queries: int, salt: Tensor) -> Best:
        """Sparse-RS from the best point, which favours the pixels that the estimate finds steepest."""
        gradients = torch.cat([self.sweeps[row].gradient for row in pairs.rows.tolist()])
        slopes = arena.masked(pairs.rows, gradients).view(len(gradients), arena.shape[0], -1).abs().sum(1)
        steepest = slopes.topk(min(_STEEPEST, slopes.shape[1])).indices
        dice = arena.noise(pairs.rows, queries * DICE, "scores-only", salt=salt).view(len(slopes), queries, DICE)
        return mutated(arena, pairs.rows, pairs.point, pairs.loss, steepest, dice)

    def finish(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        queries = max(1, self.queries - self.sweeping - self.scouting)
        if arena.threat.name in ("l0", "patch"):
            return self._mutate(arena, pairs, queries, salt)
        return random_search(arena, pairs.rows, queries, salt)

    def course(self) -> Course:
        later: Callable[..., Best] = partial(self.sweep, (self.sweeping - self.opening) // _SWEEP_ROUNDS)
        searches = (*[later] * _SWEEP_ROUNDS, self.finish)
        return Course(partial(self.sweep, self.opening), self.scout, searches, longest=10**6, scale=_DOUBT)

    def by_tiles(self, arena: Arena, scouted: Pairs) -> Pairs:
        """In L∞, spends all queries on the large images whose scores have moved. Returns the other pairs."""
        pixels = arena.masked(scouted.rows, torch.ones_like(scouted.point)).sum(1)
        suits = (pixels > max(_LARGE_IMAGE, self.queries)) & (scouted.removed > 0) & (arena.threat.name == "linf")
        for row in scouted.rows[suits & ~arena.fooled[scouted.rows], None]:
            flip_tiles(arena, row, self.queries - self.scouting)
        return select(scouted, ~suits)

    def by_labels(self, arena: Arena, rows: Tensor) -> None:
        """For samples whose scores have not moved at all, with the queries that the opening has left."""
        for batch in arena.batches(rows):
            if queries := affordable(arena, rows[batch], self.queries - self.opening - self.scouting):
                search_by_labels(arena, rows[batch], queries)


@register_attack("scores-only")
class ScoresOnly(Race):
    """The race without gradients: it estimates them from the model's scores, under any threat."""

    black_box: ClassVar[bool] = True
    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT
    pooled: ClassVar[bool] = False
    tolerates_bf16: ClassVar[bool] = False

    queries: Count = 10_000
    """The most queries for one image."""
    rounds: int = Field(_SWEEP_ROUNDS + 1, ge=0, le=_SWEEP_ROUNDS + 1)
    growth: float = Field(1.0, ge=1, le=2)

    def run(self, arena: Arena) -> None:
        """One query shows every class, so each image is one pair."""
        searches = _Searches(arena, affordable(arena, arena.rows, self.queries) - 1)
        course = searches.course()
        targets = arena.likely_targets(1)[:, 0]
        clean_loss = -arena.ledger.clean_margin
        pairs = Pairs(arena.rows, targets, clean_loss, clean_loss, arena.x)
        # On many models a short random search is enough, and each image that it breaks saves a long one.
        scouted = pairs.improved_by(searched(arena, pairs, course.scout, 0, number=0))
        swept = searches.by_tiles(arena, scouted)
        if len(swept.rows):
            opened = swept.improved_by(searched(arena, swept, course.opening, 0, number=1))
            searches.by_labels(arena, opened.rows[opened.removed <= 0])
            self._rounds(arena, course, opened, Evidence.none(arena))
