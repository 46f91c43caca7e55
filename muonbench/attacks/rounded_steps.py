"""For a model that rounds, and is searched through a twin that does not: steps that rounding leaves whole."""

from typing import ClassVar

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import joined, select
from muonbench.attacks.base import Attack
from muonbench.attacks.eight_bits import search_grid
from muonbench.attacks.pairs import ranks
from muonbench.attacks.screening import forecasts
from muonbench.plugins import register_attack

_TARGETS = 3


@register_attack("eight-bits")
class EightBits(Attack):
    """Gradient steps among the 8-bit images in a ball, whose changes survive a model's rounding of its input."""

    pooled: ClassVar[bool] = True

    def run(self, arena: Arena) -> None:
        pairs = joined(list(forecasts(arena, arena.rows, arena.likely_targets(_TARGETS))))
        nearest = select(pairs, ranks(pairs.rows, pairs.loss) == 0)
        starts = arena.x.index_copy(0, nearest.rows, nearest.point)
        search_grid(arena, starts)
