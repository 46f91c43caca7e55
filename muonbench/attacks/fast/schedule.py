"""Where the passes go: the one rule by which a pair of an image and a target class gets another search.

It reads only that image's own results, so no verdict depends on the other images.
`benchmarks/calibrate.py` shows what other values of its parameters buy.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.base import Count
from muonbench.attacks.dormancy import UNKNOWN
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.pairs import Pairs

_RUGGED = 0.35
"""On smooth networks, the dormancy and the surprise over the removed margin sum to less."""


class Round(NamedTuple):
    number: int
    steps: int
    starts: int
    spent: float
    """The steps of the earlier rounds, in units of the first round's."""


class Evidence(NamedTuple):
    """What is known of how rugged the network is around each sample of an arena."""

    dormancy: Tensor
    surprise: Tensor
    """What the recent searches gained over those before them, as a margin."""

    @classmethod
    def none(cls, arena: Arena) -> "Evidence":
        nothing = torch.zeros_like(arena.lowest_margin)
        return cls(nothing + UNKNOWN, nothing)

    def is_rugged(self, pairs: Pairs) -> Tensor:
        return self.dormancy[pairs.rows] + self.surprise[pairs.rows] / pairs.removed.clamp_min(1e-30) > _RUGGED


class Schedule(BaseModel):
    """The parameters that every threat shares. A record holds them as `protocol.search`."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    screen: float = Field(1.6, gt=0)
    """A class is searched at all if it would enter the first round with so many times the gain of its linear model."""
    doubt: float = Field(0.5, gt=0)
    """The margin ratio under which a pair enters the first round, if none of the network is dormant."""
    wariness: float = Field(1.3, ge=0)
    """That limit rises by so many times the image's dormancy."""
    waking: float = Field(7.0, ge=0)
    """A further class is scouted if its margin ratio is under so many times the square of that dormancy."""
    decay: float = Field(1.6, ge=0)
    """The limit of a round falls with this power of the steps that the pair has had."""
    surprise: float = Field(1.9, ge=0)
    """The limit rises by so many times the image's recent surprises: what searches gained over those before them."""
    shortfall: float = Field(0.7, ge=0)
    """A search that ends under the best shows that there are several optima. So much of its deficit is a surprise."""
    distrust: float = Field(0.5, ge=0)
    """Where the gradient turns fully across the threat, this share of the image's whole margin is a surprise."""
    expected_gain: float = Field(0.08, ge=0)
    """A gain of up to this share of the limit is usual on a smooth model too, and no surprise."""
    memory: float = Field(0.55, ge=0, le=1)
    """The share of a surprise that still counts one round later."""
    first_steps: Count = 10
    growth: float = Field(1.35, ge=1, le=2)
    """Each round has so many times the steps of the one before."""
    rounds: int = Field(15, ge=0, le=32)
    rough_rounds: int = Field(4, ge=0)
    """So many first rounds may run in bf16. The later ones settle the close calls in fp32."""

    def plan(self, longest: int) -> Iterator[Round]:
        """A round of more than `longest` steps is shared among several starts."""
        spent = 0.0
        for number in range(self.rounds):
            work = self.growth**number
            starts = math.ceil(self.first_steps * work / longest)
            yield Round(number, round(self.first_steps * work / starts), starts, spent)
            spent += work

    def first_limit(self, dormancy: Tensor, course: Course) -> Tensor:
        """The margin ratio under which a pair enters the first round without a surprise."""
        return (self.doubt + self.wariness * dormancy).clamp_min(course.scale * self.doubt)

    def scouting_limit(self, dormancy: Tensor, course: Course) -> Tensor:
        """The margin ratio under which a class that is not the likeliest gets the scout."""
        if course.scout in course.untargeted:
            return torch.zeros_like(dormancy)
        return (self.waking * dormancy**2).clamp_min(course.scouting)

    def _usual_doubt(self, spent: float, pairs: Pairs, evidence: Evidence, course: Course) -> Tensor:
        limit = self.first_limit(evidence.dormancy, course)[pairs.rows]
        return limit / (1 + spent) ** (self.decay / course.patience) * pairs.removed

    def allowance(self, spent: float, pairs: Pairs, evidence: Evidence, course: Course) -> Tensor:
        """The margin under which each pair gets another search."""
        weight = self.surprise / (1 + spent) ** course.fading
        return self._usual_doubt(spent, pairs, evidence, course) + weight * evidence.surprise[pairs.rows]

    def surprise_of_a_turn(self, pairs: Pairs, turn: Tensor) -> Tensor:
        """A smooth model's gradient turns by up to a third, which the fourth power makes negligible."""
        return self.distrust * turn**4 * -pairs.clean_loss.nan_to_num(0.0, 0.0, 0.0)

    def surprise_of(self, results: Tensor, before: Pairs, spent: float, evidence: Evidence, course: Course) -> Tensor:
        """Each sample's surprise at a search of the pairs `before` that has reached the losses `results`."""
        change = (results - before.loss).nan_to_num(0.0, 0.0, 0.0)
        expected = self.expected_gain * self._usual_doubt(spent, before, evidence, course)
        unexpected = change.maximum(-self.shortfall * change) - expected
        return torch.zeros_like(evidence.surprise).scatter_reduce_(0, before.rows, unexpected, "amax")
