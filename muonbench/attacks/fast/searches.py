"""The searches that the race gives to pairs of a sample and a target class."""

from collections.abc import Callable

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.anneal import Anneal
from muonbench.attacks.apgd_step import continue_apgd, restart_apgd
from muonbench.attacks.ascent import Best, ascend
from muonbench.attacks.fast.rugged import soft_ascent
from muonbench.attacks.pairs import Pairs

Search = Callable[[Arena, Pairs, int, int, Tensor], Best]
"""It takes the arena, the pairs, the steps, the round's number, and a salt for each pair's noise."""


def go_on(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Best:
    return continue_apgd(arena, pairs.rows, pairs.point, targeted_margin, pairs.targets, steps)


def restart(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Best:
    return restart_apgd(arena, pairs.rows, targeted_margin, pairs.targets, steps, "race", number, salt=salt)


def soften(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Best:
    return Best(soft_ascent(arena, pairs, arena.x[pairs.rows], steps), pairs.point)


def soft_restart(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor) -> Best:
    """In a dense norm, a long run of this gains more than twice as much as one of APGD."""
    start = arena.random_start(pairs.rows, "race", number, salt=salt)
    return Best(soft_ascent(arena, pairs, start, steps), pairs.point)


def _anneal_from(start: Tensor, arena: Arena, pairs: Pairs, steps: int, **options: float) -> Best:
    rule = Anneal(steps, arena.norm, arena.radii(pairs.rows), **options)
    end = ascend(arena, rule, rule.begin(arena.x[pairs.rows], start), pairs.rows, targeted_margin, pairs.targets)
    return Best(end.best_loss, end.best)


def anneal(
    arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor, polish: int = 0, **options: float
) -> Best:
    """From a random start in the first, enlarged ball. The last `polish` of the steps are APGD's."""
    rows, reach = pairs.rows, options.get("first_reach", Anneal.first_reach)
    start = arena.random_start(rows, "race", number, salt=salt, reach=reach)
    best = _anneal_from(start, arena, pairs, steps - polish, **options)
    if not polish or arena.fooled[rows].all():
        return best
    return continue_apgd(arena, rows, best.point, targeted_margin, pairs.targets, polish)


def rebuild(arena: Arena, pairs: Pairs, steps: int, number: int, salt: Tensor, undone: float, **options: float) -> Best:
    """Iterated local search: undo a random share of the changes in each pair's best point, and anneal from the rest.

    Once a pair has had a few restarts, this gains several times as much as another restart.
    """
    x = arena.x[pairs.rows]
    stays = arena.noise(pairs.rows, x.shape[1], "race", number, salt=salt) >= undone
    return _anneal_from(pairs.point.where(stays, x), arena, pairs, steps, **options)
