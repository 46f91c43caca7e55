"""The one way in which a search by labels asks the model."""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena


def is_wrong(arena: Arena, rows: Tensor, points: Tensor, admissible: Tensor | None = None) -> Tensor:
    """Whether the model gives each point a wrong class, for one query each.

    The points in the mask `admissible` are judged by the verifier, so that a counterexample takes no second query.
    """
    if admissible is None or not admissible.any():
        logits = arena.logits(rows, points)
        return (logits.argmax(1) != arena.labels[rows]) & logits.isfinite().all(1)
    wrong = torch.zeros_like(admissible)
    wrong[admissible] = arena.submit(rows[admissible], points[admissible])
    if not admissible.all():
        wrong[~admissible] = is_wrong(arena, rows[~admissible], points[~admissible])
    return wrong
