"""The opening of the race: the likeliest class first, and then only those that a linear forecast puts in reach."""

import torch

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import joined, select
from muonbench.attacks.frank_wolfe import after_steps, forecasts
from muonbench.attacks.linearisation import candidate_classes, likeliest_class
from muonbench.attacks.pairs import Pairs, best_of_each

_STEPS = 2
"""After the one to the linear optimum."""


def opening(arena: Arena, targets: int, ranked: int, limit: float) -> Pairs:
    """At most `targets` pairs for each sample, from its `ranked` likeliest classes and any steep one beyond them.

    A pair's linear ratio is its clean margin over the most that a linear model of the network can remove. A pair is
    taken while that is under `limit`, times the factor by which the steps beat the forecast for the likeliest class.
    Where the network is far from linear, every pair is therefore taken.
    """
    likeliest = likeliest_class(arena)
    forecast = joined(list(forecasts(arena, arena.rows, likeliest)))
    found = [first := after_steps(arena, forecast, _STEPS)]
    beaten_by = (first.removed / forecast.removed).nan_to_num(torch.inf, torch.inf, torch.inf).clamp_min(1)
    length, standing = arena.radius * arena.norm.l2_bound(arena.x.shape[1]), arena.rows[~arena.fooled]
    for rows in standing.split(arena.model.batch_size) if len(standing) and targets > 1 else ():
        wanted, near = candidate_classes(arena, rows, ranked, length) & ~likeliest[rows], select(first, rows[:0])
        for pairs in forecasts(arena, rows, wanted):
            in_reach = ~(-pairs.clean_loss >= limit * beaten_by[pairs.rows] * pairs.removed)
            near = joined([near, select(pairs, in_reach.nonzero()[:, 0])])
            near = best_of_each(arena, near, targets - 1) if len(near.rows) > 2 * targets * len(rows) else near
        found.append(after_steps(arena, best_of_each(arena, near, targets - 1), _STEPS))
    return joined(found)
