"""A search on gradients that it estimates from rough scores, such as those of an int8 model.

One query then shows next to nothing, so the probes are large, and each mixes all patterns.
Where rounding hides the wrong classes, the probes are made further out along the estimate, where they have scores.
"""

import math

import torch
from torch import Tensor

from muonbench.attacks.cosines import CosineBasis
from muonbench.attacks.mixtures import MixedEstimate
from muonbench.attacks.scores_only.leads import ROUNDED_TO_ZERO, Leads
from muonbench.threats.norm import gaussian

_LEVEL = 1 / 255
_HANDFUL = 128
_FIRST_HANDFUL = 24
"""The size of a handful until the scores have shown more than the class."""
_BLIND_HANDFULS = 6
"""If they have not after so many, they never will."""
_LEAST_SIZE = 2.5 * _LEVEL
_MOST_SIZE = 0.15
_SIZE_OF_THE_THREAT = 0.5
"""A probe's root mean square starts at this share of that of the threat's own changes, within those limits."""
_SHARE = 0.8
"""The share of the way to the latest optimum at which it measures, if the wrong classes have scores there."""
_CLEAR = 0.6
"""The scores are clear at this share of a margin at which they were flat."""
_NEAREST = 0.7
"""Further out than the threat, it keeps the margin between this share of the clear one and the whole."""
_FURTHEST = 7.0
"""It goes out by at most 2 to this power, in levels."""
_LINE_QUERIES = 14
_SCATTER = 0.2
"""The noise that is added to the last estimate, as a share of its size."""
_FOLLOWED = 0.3
"""The estimate then moves so far towards the best of each handful."""

_OVERHEAD = _LINE_QUERIES + 2
BLIND_QUERIES = _BLIND_HANDFULS * (_FIRST_HANDFUL + _OVERHEAD)
"""The most that it spends on scores that show only the class."""


class RoughSweep:
    """The search for one sample. It goes on from where it stopped."""

    def __init__(self, leads: Leads, basis: CosineBasis) -> None:
        self.arena = leads.arena
        self.row = leads.row
        self.leads = leads
        self.basis = basis
        self.x = self.arena.x[self.row]
        self.pixels = self.arena.masked(self.row, torch.ones_like(self.x)).sum().clamp_min(1)
        self.estimate = MixedEstimate(self.arena, self.row, basis)
        self.blind_handfuls: int | None = 0
        """None once the scores have shown more than the class."""
        self.gradient = self.estimate.direction()
        self.heading = self.x
        """The latest optimum."""
        self.best = self.x
        self.best_loss = -self.arena.ledger.clean_margin[self.row]
        size = _SIZE_OF_THE_THREAT * float(self._root_mean_square(self.arena.vertex(self.row, self.gradient) - self.x))
        self.size = min(max(size, _LEAST_SIZE), _MOST_SIZE)
        self.clear_margin = math.inf if leads.is_shown.all() else -_CLEAR * ROUNDED_TO_ZERO
        self.outwards = 0.0
        """It measures so many doublings, of one level, further out than the threat."""

    @property
    def is_blind(self) -> bool:
        """Whether the scores have turned out to show only the class."""
        return self.blind_handfuls == _BLIND_HANDFULS

    def _root_mean_square(self, change: Tensor) -> Tensor:
        return change.norm() / self.pixels.sqrt()

    def _centre(self) -> tuple[Tensor, bool]:
        """An 8-bit image on the way to the latest optimum, or so far past it that the scores are clear.

        Also returns whether they are. If the estimate leads to no such point, other directions are tried.
        """
        inner = self.x.lerp(self.heading, _SHARE)
        direction = self.gradient
        dither = self.arena.noise(self.row, self.x.shape[1], "rough dither", self.estimate.measured)
        near = -math.inf
        far = math.inf
        for number in range(1, _LINE_QUERIES + 1):
            levels = (2**self.outwards - 1) * direction / self._root_mean_square(direction).clamp_min(1e-30)
            centre = (inner / _LEVEL + levels + dither).floor().mul(_LEVEL).clamp(0, 1)
            if self.clear_margin == math.inf:
                return centre, True
            margin = -float(self.leads.at(centre).max())
            stride = 2**number / 8
            if margin > self.clear_margin and self.outwards == _FURTHEST:
                direction = -direction if number % 2 else self.estimate.random_direction(number)
                near = -math.inf
            elif margin > self.clear_margin:
                near = self.outwards
                self.outwards = min(near + stride, (near + far) / 2, _FURTHEST)
            elif margin < _NEAREST * self.clear_margin and self.outwards > 0:
                far = self.outwards
                self.outwards = max(far - min(stride, _FURTHEST / 2), (near + far) / 2, 0)
            else:
                break
        return centre, abs(margin) <= self.clear_margin

    def _adapt(self, answers: Tensor, is_clear: bool) -> None:
        """Where the answers are flat, it goes further out if they are no better than the image's, or probes wider."""
        lowest = float(answers.min())
        is_flat = len(answers.unique()) <= 2
        is_stuck = lowest <= float(self.leads.at_the_image.max()) < 0 and lowest == float(answers.median())
        if is_stuck and -_CLEAR * lowest < self.clear_margin:
            self.clear_margin = -_CLEAR * lowest
        elif is_flat and is_clear:
            self.size = min(2 * self.size, _MOST_SIZE)
        if self.blind_handfuls is not None:
            self.blind_handfuls = self.blind_handfuls + 1 if is_flat else None

    def _measure(self, count: int) -> None:
        centre, is_clear = self._centre()
        answers = self.leads.at(self.estimate.probes(centre, count, self.size)).amax(1)
        # The further out, the less like the gradient inside the threat.
        self.estimate.take_in(answers, weight=2**-self.outwards)
        self._adapt(answers, is_clear)
        self.gradient = self.estimate.direction()

    def _try_optima(self, gradients: Tensor) -> int:
        """Returns which of them leads furthest."""
        optima = self.arena.vertex(self.row.expand(len(gradients)), gradients)
        loss, winner = self.leads.at(optima).amax(1).max(0, keepdim=True)
        self.heading = optima[winner]
        if loss >= self.best_loss:
            self.best = self.heading
            self.best_loss = loss
        if loss >= 0:
            self.arena.submit(self.row, self.heading)
            self.leads.queries += 1
        return int(winner)

    def run(self, queries: int) -> None:
        """Spend up to so many more queries."""
        end = self.leads.queries + queries - _OVERHEAD
        while self.leads.queries < end and not (self.is_blind or self.arena.fooled[self.row]):
            handful = _HANDFUL if self.blind_handfuls is None else _FIRST_HANDFUL
            self._measure(min(handful, max(_FIRST_HANDFUL, 2 * len(self.basis)), end - self.leads.queries))
            self._try_optima(self.gradient)

    def scatter(self, queries: int) -> None:
        """Spend up to so many more queries on optima near the estimate's. The model rounds each in its own way."""
        end = self.leads.queries + queries - 1
        while self.leads.queries < end and not self.arena.fooled[self.row]:
            count = min(_FIRST_HANDFUL, end - self.leads.queries)
            dice = self.arena.noise(self.row, count * self.x.shape[1], "rough scatter", self.leads.queries)
            changes = _SCATTER * self._root_mean_square(self.gradient) * gaussian(dice.view(count, -1))
            gradients = self.arena.masked(self.row, self.gradient + changes)
            winner = self._try_optima(gradients)
            self.gradient = self.gradient.lerp(gradients[winner, None], _FOLLOWED)
