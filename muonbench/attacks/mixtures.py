"""An estimate of a gradient from answers that each show next to nothing: noisy scores, or only the class.

Each probe mixes all cosine patterns. The model's curvature is then much the same for all probes, and drops out with the
mean of their answers. The bands of patterns that show little more than noise are damped.
"""

import math

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.cosines import CosineBasis

_MEMORY = 6
"""A probe is forgotten in about so many passes through the patterns."""
_NOISE_SHARE = 0.7
"""So much of the variance of the answers is taken for noise."""
_PRIOR_PATTERNS = 100
"""A band's strength is drawn towards the mean of all bands, as if it had so many more patterns."""
_LEAST_STRENGTH = 0.02
"""As a share of the noise."""


class MixedEstimate:
    """For one sample. Ask the model about `probes`, and give its answers to `take_in`."""

    def __init__(self, arena: Arena, row: Tensor, basis: CosineBasis) -> None:
        self.arena = arena
        self.row = row
        self.basis = basis
        self.measured = 0
        self._sums = arena.x.new_zeros(len(basis))
        """For each pattern, its weight in each probe times that probe's answer."""
        self._variance = 0.0
        """What each of those sums would vary by, if the answers were all noise."""

    def _weights(self, count: int) -> Tensor:
        """The patterns' weights in the next probes: orthogonal within a pass, and with a mean square of 1."""
        patterns = len(self.basis)
        numbers = torch.arange(self.measured, self.measured + count, device=self.row.device)
        places = (torch.arange(patterns, device=self.row.device) + 0.5) * (math.pi / patterns)
        signs = (self.arena.noise(self.row, patterns, "mixtures", self.measured // patterns) - 0.5).sign()
        return torch.cos(numbers[:, None] % patterns * places) * signs * 2**0.5

    def probes(self, centre: Tensor, count: int, size: float) -> Tensor:
        """The next points around `centre`. `size` is the root mean square of a pixel's change."""
        length = size * math.sqrt(math.prod(self.basis.sizes) / len(self.basis))
        return (centre + length * self.basis.images(self._weights(count))).clamp_(0, 1)

    def take_in(self, answers: Tensor, weight: float) -> None:
        changes = weight * (answers - answers.mean())
        kept = math.exp(-len(answers) / (_MEMORY * len(self.basis)))
        self._sums = kept * self._sums + changes @ self._weights(len(answers))
        self._variance = kept**2 * self._variance + float(changes.square().sum())
        self.measured += len(answers)

    def random_direction(self, number: int) -> Tensor:
        dice = self.arena.noise(self.row, len(self.basis), "any direction", self.measured, number)
        return self.arena.masked(self.row, self.basis.images(dice - 0.5))

    def direction(self) -> Tensor:
        """The estimate, by Wiener's filter for each band, and on no scale. It is random until some answers differ."""
        if not self._variance:
            return self.random_direction(0)
        noise = _NOISE_SHARE * self._variance
        means, sizes = self.basis.band_means(self._sums.square())
        strengths = (means - noise).clamp_min(0)
        strengths = strengths.lerp(strengths.mean(), _PRIOR_PATTERNS / (sizes + _PRIOR_PATTERNS))
        strengths += _LEAST_STRENGTH * noise
        return self.arena.masked(self.row, self.basis.images((self._sums * (strengths / (strengths + noise)))[None]))
