"""The searches that the race gives to each kind of threat. Each list is taken in turn, round after round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from muonbench.attacks.admitted_steps import AdmittedSteps
from muonbench.attacks.anneal import Anneal
from muonbench.attacks.apgd_step import apgd_search
from muonbench.attacks.frank_wolfe import frank_wolfe
from muonbench.attacks.pairs import Search, in_turn
from muonbench.attacks.sparse.corners import Corners
from muonbench.attacks.sparse.mutations import mutate
from muonbench.attacks.sparse.placement import scan_places, try_neighbours
from muonbench.attacks.square import square_search


@dataclass(frozen=True)
class Course:
    """The searches for one kind of threat, and how the schedule's limits are adjusted to it."""

    opening: Search
    """For every pair in reach, from the optimum of the linear model."""
    scout: Search
    """Finds what the gradient at the image does not show. The likeliest class gets it, however safe it looks."""
    searches: Sequence[Search]
    longest: int
    """The most steps of one search. Where there are many local optima, more starts gain more than more steps."""
    untargeted: Sequence[Search] = ()
    """Those of the searches that aim at every class at once, and so serve only an image's closest pair."""
    only_if_rugged: Sequence[Search] = ()
    """Those of the searches that gain nothing where gradients can be trusted."""
    scale: float = 1.0
    """Multiplies the schedule's `doubt`: the opening leaves far more to find under some threats than under others."""
    patience: float = 1.25
    """Divides the schedule's `decay`: under most threats, later starts keep finding better optima."""
    fading: float = 0.5
    """The weight of a surprise falls with this power of the steps that a pair has had."""
    screen: float = 1.0
    """Multiplies the schedule's `screen`."""
    rivals: int | None = None
    """If set, only so many pairs of an image enter a round."""
    scouting: float = 0.0
    """Every class whose margin ratio is under this gets the scout, however little of the network is dormant."""
    opening_steps: int = 2
    scout_steps: int = 4


_POLISHED_SQUARE = in_turn(square_search, Anneal(length=0.5, undone=0))

DENSE = Course(
    opening=frank_wolfe,
    scout=Anneal(length=3, softness=0.6, jitter=1),
    searches=(
        Anneal(length=1.5, softness=0.6),
        Anneal(length=3, softness=0.3, jitter=6),
        Anneal(length=1, softness=0.4, jitter=0.3),
        Anneal(length=3, reach=4),
        Anneal(length=0.5, softness=0.3, undone=0.3),
        _POLISHED_SQUARE,
        Anneal(length=1, softness=0.3, undone=0.6),
        Anneal(length=3, softness=0.3, jitter=3),
        _POLISHED_SQUARE,
        Anneal(length=1, softness=0.5),
        Anneal(length=1, softness=0.1, jitter=1, undone=0.15),
        _POLISHED_SQUARE,
        Anneal(length=0.3, softness=0.2, undone=0),
        Anneal(length=1, softness=0.3, undone=0.6),
        Anneal(length=0.3, softness=0.05, undone=0.05),
    ),
    untargeted=[_POLISHED_SQUARE],
    only_if_rugged=[_POLISHED_SQUARE],
    longest=50,
    patience=1,
    fading=0.1,
)
"""For L∞, L2 and any other norm that moves every pixel."""

_FROM_AFAR = Anneal(length=15, softness=0.5, reach=6)
"""A start in a much larger ball most often finds the optima to which no path from the image leads."""

SPARSE = Course(
    opening=frank_wolfe,
    scout=_FROM_AFAR,
    searches=(
        _FROM_AFAR,
        Anneal(length=8, softness=0.6, reach=3),
        Anneal(length=8, reach=2, fade=0.4, undone=0.7),
        apgd_search,
        Anneal(length=5, softness=0.1, reach=1.5, fade=0.4, undone=0.4),
        Anneal(length=18, softness=0.3, reach=3, fade=0.4),
        Anneal(length=3, softness=0.15, reach=1.3, undone=0.3),
    ),
    longest=30,
    scale=3,
    patience=1.85,
    screen=1.25,
    scouting=3.5,
    scout_steps=10,
)
"""For L1, where a few pixels move far."""

PIXELS = Course(
    opening=Corners(restarts=False),
    scout=mutate,
    searches=(Corners(reach=3, restarts=False), Corners(reach=2, soft=True), mutate, Corners(reach=4), mutate),
    longest=30,
    untargeted=[mutate],
    scale=9,
    screen=1.7,
    rivals=3,
    opening_steps=3,
)

PATCH = Course(
    opening=Corners(restarts=False),
    scout=mutate,
    searches=(
        Corners(reach=2, blend=0.4, restarts=False),
        Corners(reach=1.5, blend=0.4, soft=True),
        Corners(reach=2.5, blend=0.4),
        scan_places,
        try_neighbours,
        mutate,
    ),
    longest=40,
    untargeted=[mutate],
    scale=32,
    screen=2.2,
    rivals=3,
    opening_steps=3,
)

ANY_THREAT = Course(
    opening=in_turn(AdmittedSteps(by_sign=True), AdmittedSteps(by_sign=False)),
    scout=square_search,
    searches=(AdmittedSteps(by_sign=True, restarts=True), AdmittedSteps(by_sign=False, restarts=True), square_search),
    longest=60,
    untargeted=[square_search],
    scale=2.7,
    screen=math.inf,
)
"""Only what such a threat admits is known, so its linear optimum is a guess, and no class is screened out."""
