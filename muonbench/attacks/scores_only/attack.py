"""The race on a model's scores: estimated gradients first, and random search for what they leave."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import Best, joined, select
from muonbench.attacks.base import EVERY_THREAT, Count
from muonbench.attacks.cosines import CosineBasis
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.fast.race import Race
from muonbench.attacks.fast.schedule import Evidence
from muonbench.attacks.labels_only.attack import search_by_labels
from muonbench.attacks.pairs import Pairs, Search, searched
from muonbench.attacks.scores_only.leads import STEP_QUERIES, Leads
from muonbench.attacks.scores_only.plans import ANY_THREAT, ROUGH, Plan, plan_for
from muonbench.attacks.scores_only.rough_sweep import BLIND_QUERIES, RoughSweep
from muonbench.attacks.scores_only.sweep import Sweep
from muonbench.attacks.scores_only.tiles import flip_pixels, flip_tiles
from muonbench.attacks.sparse.mutations import DICE, mutated
from muonbench.attacks.square import random_search
from muonbench.plugins import register_attack

_SCOUT_SHARE = 0.02
_SWEEP_ROUNDS = 3
_ROUGH_PATTERNS = 4096
"""On rough scores, so many patterns are mixed even with fewer queries."""
_FLIP_SHARE = 0.4
"""The share of the last search that flips single pixels, if that is enough to try each of them."""
_STEEPEST = 64
_LARGE_IMAGE = 3 * 64 * 64
"""In numbers that may change."""
_DOUBT = 22
"""The `scale` of the course. An estimate leaves far more to find than a gradient does."""

AnySweep = TypeVar("AnySweep", Sweep, RoughSweep)


@dataclass
class _Searches(Generic[AnySweep]):
    """The searches for samples whose scores are alike. Each has its own share of the queries, whatever steps the
    scheduler offers it."""

    plan: Plan
    queries: int
    pixels: int
    sweeps: dict[int, AnySweep]
    """By row."""

    @property
    def sweeping(self) -> int:
        return round(min(self.plan.sweep_share * self.queries, self.plan.most_passes * self.pixels))

    @property
    def opening(self) -> int:
        return min(self.sweeping, max(math.ceil(1.1 * self.pixels), self.sweeping // 2))

    def sweep(self, queries: int, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        sweeps = [self.sweeps[row] for row in pairs.rows.tolist()]
        for sweep in sweeps:
            sweep.run(arena.affordable(sweep.row, queries))
        return joined([Best(sweep.best_loss, sweep.best) for sweep in sweeps])

    def _mutate(self, arena: Arena, pairs: Pairs, queries: int, salt: Tensor) -> Best:
        """Sparse-RS from the best point, which favours the pixels that the estimate finds steepest."""
        gradients = torch.cat([self.sweeps[row].gradient for row in pairs.rows.tolist()])
        slopes = arena.masked(pairs.rows, gradients).view(len(gradients), arena.shape[0], -1).abs().sum(1)
        steepest = slopes.topk(min(_STEEPEST, slopes.shape[1])).indices
        dice = arena.noise(pairs.rows, queries * DICE, "scores-only", salt=salt).view(len(slopes), queries, DICE)
        return mutated(arena, pairs.rows, pairs.point, pairs.loss, steepest, dice)

    def _polish(self, arena: Arena, pairs: Pairs, queries: int, salt: Tensor) -> Best:
        flips = round(_FLIP_SHARE * queries)
        if self.plan.by_signs and flips >= self.pixels:
            queries -= flips
            for row, point in zip(pairs.rows[:, None], pairs.point[:, None], strict=True):
                flip_pixels(arena, row, point, flips)
        return random_search(arena, pairs.rows, queries, salt)

    def finish(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        search = self._mutate if self.plan.mutates else self._polish
        return search(arena, pairs, max(1, self.queries - self.sweeping), salt)

    def course(self) -> Course:
        opening = partial(self.sweep, self.opening)
        later: Search = partial(self.sweep, (self.sweeping - self.opening) // _SWEEP_ROUNDS)
        return Course(opening, opening, (*[later] * _SWEEP_ROUNDS, self.finish), longest=10**6, scale=_DOUBT)

    def among(self, pairs: Pairs) -> Pairs:
        return select(pairs, torch.isin(pairs.rows, torch.cat([sweep.row for sweep in self.sweeps.values()])))

    def _by_labels(self, arena: Arena, opened: Pairs, chosen: Tensor, spent: int) -> Pairs:
        """Spends the rest of the queries of the `chosen` pairs. Returns the others."""
        rows = opened.rows[chosen]
        for batch in arena.batches(rows):
            if queries := arena.affordable(rows[batch], self.queries - spent):
                search_by_labels(arena, rows[batch], queries)
        return select(opened, ~chosen)

    def by_labels(self, arena: Arena, opened: Pairs) -> Pairs:
        """Searches by labels where the scores have not moved. Returns the other pairs."""
        return self._by_labels(arena, opened, opened.removed <= 0, self.opening)


class _RoughSearches(_Searches[RoughSweep]):
    def _polish(self, arena: Arena, pairs: Pairs, queries: int, salt: Tensor) -> Best:
        """Noise would decide every flip and every small square."""
        sweeps = [self.sweeps[row] for row in pairs.rows.tolist()]
        for sweep in sweeps:
            sweep.scatter(arena.affordable(sweep.row, queries))
        return joined([Best(sweep.best_loss, sweep.best) for sweep in sweeps])

    def by_labels(self, arena: Arena, opened: Pairs) -> Pairs:
        """Also where they show only the class."""
        is_blind = torch.tensor([self.sweeps[row].is_blind for row in opened.rows.tolist()], device=opened.rows.device)
        return super().by_labels(arena, self._by_labels(arena, opened, is_blind, min(BLIND_QUERIES, self.opening)))


def _share_out(arena: Arena, scouted: Pairs, queries: int) -> list[_Searches[Any]]:
    """The searches for the samples with exact scores, and for those with rough ones.

    A large image with exact scores is in neither if the signs of its tiles can be flipped: that takes all its queries.
    """
    pixels = arena.x.shape[1]
    plan = plan_for(arena)
    may_ask = queries >= 5 * STEP_QUERIES
    queries -= STEP_QUERIES * may_ask
    # On a large image, random search gains far less from a query than the estimate, which is never whole there.
    if arena.threat.is_ball and pixels > queries:
        plan = replace(plan, sweep_share=ANY_THREAT.sweep_share)
    exact = _Searches[Sweep](plan, queries, pixels, {})
    rough = _RoughSearches(plan if plan.mutates else ROUGH, queries, pixels, {})
    for row in scouted.rows[~arena.fooled[scouted.rows], None]:
        leads = Leads(arena, row)
        is_large = arena.masked(row, torch.ones_like(arena.x[row])).sum() > max(_LARGE_IMAGE, queries)
        suits_tiles = plan.by_signs and is_large
        if suits_tiles and (not may_ask or leads.are_noiseless()):
            flip_tiles(leads, queries)
            continue
        basis = CosineBasis.within_the_mask(arena, row, exact.sweeping)
        step = None if suits_tiles else leads.straightest_step(basis, may_ask)
        if step:
            exact.sweeps[int(row)] = Sweep(leads, basis, step, jitters=plan.by_signs)
        else:
            basis = CosineBasis.within_the_mask(arena, row, max(rough.sweeping, _ROUGH_PATTERNS))
            rough.sweeps[int(row)] = RoughSweep(leads, basis)
    searches: list[_Searches[Any]] = [exact, rough]
    return [each for each in searches if each.sweeps]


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
        queries = arena.affordable(arena.rows, self.queries) - 1
        scouting = max(1, round(_SCOUT_SHARE * queries))
        targets = arena.likely_targets(1)[:, 0]
        clean_loss = -arena.ledger.clean_margin
        pairs = Pairs(arena.rows, targets, clean_loss, clean_loss, arena.x)
        # On many models a short random search is enough, and each image that it breaks saves a long one.
        scouted = pairs.improved_by(random_search(arena, arena.rows, scouting))
        for searches in _share_out(arena, scouted, queries - scouting):
            course = searches.course()
            alike = searches.among(scouted)
            opened = alike.improved_by(searched(arena, alike, course.opening, 0, number=1))
            self._rounds(arena, course, searches.by_labels(arena, opened), Evidence.none(arena))
