"""Every rotation and shift of the grid, with the likeliest to succeed first. An image leaves as soon as it falls."""

from typing import ClassVar, cast

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.base import Attack
from muonbench.plugins import register_attack
from muonbench.threats.spatial import Spatial, moved

_SPREAD = 128


def _extremes_first(moves: Tensor) -> Tensor:
    """Each of the first moves is the farthest from those before it, and from no move at all."""
    scaled = moves / moves.abs().amax(0).clamp_min(1e-30) * torch.tensor([2.0, 1.0, 1.0])
    reach, order = scaled.norm(dim=1), []
    gaps = reach.clone()
    for _ in range(min(_SPREAD, len(moves))):
        order.append(place := int((gaps * (1 + reach)).argmax()))
        gaps = gaps.minimum((scaled - scaled[place]).norm(dim=1))
    return moves[list(dict.fromkeys([*order, *reach.argsort(descending=True, stable=True).tolist()]))]


@register_attack("grid")
class Grid(Attack):
    """Tries the whole grid of the threat `spatial`, so its answer is exact."""

    norms: ClassVar[tuple[str, ...] | None] = ("spatial",)
    black_box: ClassVar[bool] = True

    def run(self, arena: Arena) -> None:
        moves, done = _extremes_first(cast(Spatial, arena.threat_model).moves()).to(arena.x.device), 0
        while done < len(moves) and len(rows := arena.rows[~arena.fooled]):
            # Few images take several moves at once, but never more than they have already survived.
            own = moves[done : done + max(1, min(arena.model.batch_size // len(rows), done))]
            rows, done = rows.repeat(len(own)), done + len(own)
            images = moved(arena.x[rows].view(-1, *arena.shape), own.repeat_interleave(len(rows) // len(own), 0))
            arena.look(rows, images.flatten(1), carlini_wagner, gradient=False)
