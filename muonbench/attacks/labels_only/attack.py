"""Chooses the search by labels that suits the threat."""

from typing import ClassVar

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.labels_only.boundary_walk import walk_boundary
from muonbench.attacks.labels_only.normals import follow_normal
from muonbench.attacks.labels_only.rays import search_rays
from muonbench.plugins import register_attack

_WALK_QUERIES = 2000
"""A walk gains little from more, if the rest are enough to measure a whole normal."""


def _walk_then_follow(arena: Arena, rows: Tensor, queries: int) -> None:
    rest = queries - _WALK_QUERIES
    standing, changes = walk_boundary(arena, rows, _WALK_QUERIES)
    has_start = changes.any(1)
    for row, change in zip(standing[has_start, None], changes[has_start, None], strict=True):
        follow_normal(arena, row, change, rest)
    walk_boundary(arena, standing[~has_start], rest)


def search_by_labels(arena: Arena, rows: Tensor, queries: int) -> None:
    """Spend at most so many queries on each of `rows`."""
    if arena.threat.is_ball and arena.norm.by_signs:
        search_rays(arena, rows, queries)
    elif queries - _WALK_QUERIES >= arena.x.shape[1]:
        _walk_then_follow(arena, rows, queries)
    else:
        walk_boundary(arena, rows, queries)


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
            search_by_labels(arena, rows, arena.affordable(rows, self.queries))
