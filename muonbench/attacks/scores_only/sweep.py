"""A search on gradients that it estimates from exact scores, while it moves.

One query along a pattern shows that pattern's slope for every class. After each handful of patterns, the search tries
the threat's linear optimum for the estimate so far, and measures the next handful on the way there. When it has been
through all patterns, it begins again. The estimate serves any threat that has a linear optimum.
"""

import torch
from torch import Tensor

from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.cosines import CosineBasis
from muonbench.attacks.eight_bits import rounded
from muonbench.attacks.scores_only.leads import LONG_STEP, Leads

_HANDFULS = 24
"""In one pass through the patterns."""
_LEAST_HANDFUL = 48
_TRIED = 2
"""The number of classes whose optima are tried after each handful."""
_SHARES = (0.6, 0.9, 0.8)
"""For the first pass, the second and all later ones: the share of the way to the best optimum at which it measures."""
_WEIGHTS = (1.0, 0.5, 0.25)
"""For the same passes: the weight of a slope's new value."""


class Sweep:
    """The search for one sample. It goes on from where it stopped."""

    def __init__(self, leads: Leads, basis: CosineBasis, step: float, jitters: bool) -> None:
        """One that `jitters` measures its later passes a random corner away, and so averages over the model's kinks."""
        self.arena = leads.arena
        self.row = leads.row
        self.leads = leads
        self.basis = basis
        self.step = step
        self.jitters = jitters
        self.handful = min(len(basis), max(_LEAST_HANDFUL, len(basis) // _HANDFULS))
        self.x = self.arena.x[self.row]
        self.slopes = self.x.new_zeros(len(leads.targets), len(basis))
        self.measured = 0
        self.heading = self.x
        """The latest optimum."""
        self.gradient = torch.zeros_like(self.x)
        """The estimate that led to it."""
        self.best = self.x
        self.best_loss = -self.arena.ledger.clean_margin[self.row]

    def _centre(self) -> Tensor:
        passes = min(self.measured // len(self.basis), len(_SHARES) - 1)
        centre = self.x.lerp(self.heading, _SHARES[passes])
        if self.jitters and passes == len(_SHARES) - 1:
            dice = self.arena.noise(self.row, self.x.shape[1], "sweep jitter", self.measured)
            centre = centre + self.arena.vertex(self.row, dice - 0.5) - self.x
        centre = centre.clamp(self.step, 1 - self.step)
        # A model that rounds its pixels would see a centre between two levels only in the queries around it.
        return rounded(centre) if self.step >= LONG_STEP else centre

    def _measure(self, centre: Tensor, count: int) -> Tensor:
        """Takes the slopes of the next patterns into the estimate, and returns the leads at `centre`."""
        numbers = torch.arange(self.measured, self.measured + count, device=centre.device)
        passes = (numbers // len(self.basis)).clamp_max(len(_WEIGHTS) - 1)
        weights = torch.tensor(_WEIGHTS, device=centre.device)[passes]
        numbers %= len(self.basis)
        # With random signs, the model's curvature adds noise to the estimate, and no bias.
        signs = (self.arena.noise(self.row, count, "sweep signs", self.measured)[0] - 0.5).sign()
        points = torch.addcmul(centre, signs[:, None], self.basis.moves(numbers, self.step)).clamp_(0, 1)
        leads = self.leads.at(torch.cat([centre, points]))
        slopes = (leads[1:] - leads[0]).T * signs * (self.basis.peak / self.step)
        self.slopes[:, numbers] = self.slopes[:, numbers].lerp(slopes, weights)
        self.measured += count
        if self.measured < len(self.basis):
            self.basis.reorder(self.slopes[:, : self.measured].square().mean(0))
        return leads[0]

    def _try_optima(self, centre: Tensor, leads: Tensor) -> None:
        gradients = self.basis.images(self.slopes)
        optima = self.arena.vertex(self.row.expand(len(gradients)), gradients)
        forecasts = leads + torch.linalg.vecdot(gradients, optima - centre)
        chosen = forecasts.topk(min(_TRIED, len(forecasts))).indices
        losses, _ = self.arena.look(self.row.expand(len(chosen)), optima[chosen], carlini_wagner, gradient=False)
        self.leads.queries += len(chosen)
        winner = chosen[losses.argmax()]
        self.heading = optima[winner, None]
        self.gradient = gradients[winner, None]
        if losses.max() >= self.best_loss:
            self.best = self.heading
            self.best_loss = losses.max()[None]

    def run(self, queries: int) -> None:
        """Spend up to so many more queries."""
        end = self.leads.queries + queries - 1 - _TRIED
        while self.leads.queries < end and not self.arena.fooled[self.row]:
            centre = self._centre()
            self._try_optima(centre, self._measure(centre, min(self.handful, end - self.leads.queries)))
