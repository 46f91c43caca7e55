"""Sparse-RS (Croce et al., arXiv:2006.12834) on its own, for a model whose gradients are of no use."""

from typing import ClassVar

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.sparse.mutations import DICE, mutated
from muonbench.plugins import register_attack

_QUERIES_AT_ONCE = 100
"""The noise for so many queries is drawn together."""


@register_attack("sparse-rs")
class SparseRS(Attack):
    """Under `l0` and `patch`: gradient-free random search over the changed pixels and their colours."""

    black_box: ClassVar[bool] = True
    norms: ClassVar[tuple[str, ...] | None] = ("l0", "patch")

    queries: Count = 5000
    """The most queries for one image."""

    def run(self, arena: Arena) -> None:
        for rows in arena.batches(arena.rows):
            self._search(arena, rows)

    def _search(self, arena: Arena, rows: Tensor) -> None:
        best = arena.random_start(rows, "sparse-rs start")
        loss, _ = arena.look(rows, best, carlini_wagner, gradient=False)
        for done in range(1, self.queries, _QUERIES_AT_ONCE):
            standing = ~arena.fooled[rows]
            if not standing.any():
                return
            rows, best, loss = (each[standing] for each in (rows, best, loss))
            queries = min(_QUERIES_AT_ONCE, self.queries - done)
            noise = arena.noise(rows, queries * (DICE + 1), "sparse-rs alone", done).view(len(rows), queries, -1)
            # The races favour the steepest pixels, and here random ones take their place.
            favoured = (noise[:, :, 0] * arena.shape[1] * arena.shape[2]).to(torch.long)
            loss, best = mutated(arena, rows, best, loss, favoured, noise[:, :, 1:])
