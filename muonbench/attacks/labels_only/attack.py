"""Chooses the search by labels that suits the threat."""

from typing import ClassVar

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.rationed import affordable
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.labels_only.boundary_walk import walk_boundary
from muonbench.attacks.labels_only.rays import search_rays
from muonbench.plugins import register_attack


def search_by_labels(arena: Arena, rows: Tensor, queries: int) -> None:
    """Spend at most so many queries on each of `rows`."""
    search = search_rays if arena.threat.name == "linf" else walk_boundary
    search(arena, rows, queries)


@register_attack("labels-only")
class LabelsOnly(Attack):
    """Sees only the model's class, so no score can mislead it: RayS in L∞, and a boundary walk under other threats."""

    black_box: ClassVar[bool] = True
    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT

    queries: Count = 5000
    """The most queries for one image, the verifier's among them. Under --eot, a query takes several passes."""

    def run(self, arena: Arena) -> None:
        arena.submit(arena.rows[:0], arena.x[:0])  # A ray that never comes within the radius is no error.
        for rows in arena.batches(arena.rows):
            search_by_labels(arena, rows, affordable(arena, rows, self.queries))
