"""How the attack by scores shares an image's queries among its searches, for each kind of threat."""

import math
from dataclasses import dataclass

from muonbench.arena.arena import Arena
from muonbench.threats.sparse import SparseThreat


@dataclass(frozen=True)
class Plan:
    """Random search gets the queries that the other searches leave."""

    sweep_share: float
    """The share of the queries that goes to estimates of the gradient."""
    most_passes: float
    """The most times that those go through all patterns. Later passes seldom gain."""
    by_signs: bool = False
    """Whether the best points are corners of a box, so that the signs of single pixels or tiles can be flipped."""
    mutates: bool = False
    """Whether the random search is Sparse-RS, and not Square."""


ANY_THREAT = Plan(sweep_share=0.9, most_passes=6)
BOX = Plan(sweep_share=0.7, most_passes=6, by_signs=True)
FEW_PIXELS = Plan(sweep_share=0.4, most_passes=2.2, mutates=True)
ROUGH = Plan(sweep_share=0.9, most_passes=math.inf)
"""For rough scores, under any threat but those. Noise averages out, so more passes keep gaining."""


def plan_for(arena: Arena) -> Plan:
    if isinstance(arena.threat_model, SparseThreat):
        return FEW_PIXELS
    return BOX if arena.threat.is_ball and arena.norm.by_signs else ANY_THREAT
