"""The discrete cosine basis of an image, with its steepest patterns first.

Most of a gradient's length lies in a few bands of colour and frequency, and which those are depends on the model. A
sample of each band is measured first, and the rest follow in the order of what their bands have shown.
"""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.pairs import ranks

_RING_EDGES = (0.04, 0.08, 0.12, 0.17, 0.24, 0.34, 0.48, 0.7)
"""The frequencies that part the bands of one colour, as shares of the highest along a side."""
_SAMPLE = 3
"""The patterns of each band that come first."""


def _cosines(length: int, device: torch.device) -> Tensor:
    """Orthonormal rows, by rising frequency."""
    places = torch.arange(length, device=device)
    return F.normalize(torch.cos(math.pi / length * places[:, None] * (places + 0.5)), dim=1)


class CosineBasis:
    def __init__(self, shape: tuple[int, int, int], mask: Tensor | None, most: int, device: torch.device) -> None:
        """At `most` so many patterns. With a `mask` of (height, width), they fill only the rectangle around it."""
        self.colours = _cosines(shape[0], device)
        self.down = self._along(shape[1], None if mask is None else mask.any(1), device)
        self.across = self._along(shape[2], None if mask is None else mask.any(0), device)
        self.sizes = (len(self.colours), len(self.down), len(self.across))
        colour, down, across = torch.meshgrid(*(torch.arange(size) for size in self.sizes), indexing="ij")
        frequency = torch.hypot(down / self.sizes[1], across / self.sizes[2])
        rings = torch.bucketize(frequency, torch.tensor(_RING_EDGES))
        bands = (colour * (len(_RING_EDGES) + 1) + rings).flatten()
        by_frequency = frequency.flatten().argsort(stable=True)
        is_sample = ranks(bands[by_frequency], -torch.arange(len(bands))) < _SAMPLE
        self.bands = bands.to(device)
        self.samples = int(is_sample.sum())
        self.order = torch.cat([by_frequency[is_sample], by_frequency[~is_sample]]).to(device)
        self.most = min(most, len(self.order))
        self.peak = float(math.prod(each.abs().max() for each in (self.colours, self.down, self.across)))
        """The most that a pattern of length 1 moves a pixel."""

    @classmethod
    def within_the_mask(cls, arena: Arena, row: Tensor, most: int) -> Self:
        """For the one sample in `row`."""
        mask = arena.mask_of(row)
        return cls(arena.shape, None if mask is None else mask[0, 0], max(1, most), row.device)

    @staticmethod
    def _along(length: int, used: Tensor | None, device: torch.device) -> Tensor:
        if used is None or not used.any():
            return _cosines(length, device)
        first, last = used.nonzero()[[0, -1], 0].tolist()
        return F.pad(_cosines(last + 1 - first, device), (first, length - 1 - last))

    def __len__(self) -> int:
        return self.most

    def _by_band(self, values: Tensor, reduction: str) -> Tensor:
        """`values` belong to the first patterns."""
        result = values.new_zeros(int(self.bands.max()) + 1)
        return result.scatter_reduce_(0, self.bands[self.order[: len(values)]], values, reduction, include_self=False)

    def band_means(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For each pattern, the mean of `values` over its band, and the number of patterns in that band."""
        bands = self.bands[self.order[: len(values)]]
        return self._by_band(values, "mean")[bands], self._by_band(torch.ones_like(values), "sum")[bands]

    def reorder(self, energies: Tensor) -> None:
        """`energies` are the squared slopes of the first patterns, which stay where they are."""
        measured = len(energies)
        if measured < self.samples:
            return
        means = self._by_band(energies, "mean")
        rest = self.order[measured:]
        self.order[measured:] = rest[means[self.bands[rest]].argsort(descending=True, stable=True)]

    def moves(self, numbers: Tensor, step: float) -> Tensor:
        """These patterns as flat changes of one length, which move no pixel by more than `step`."""
        places = self.order[numbers]
        across = places % len(self.across)
        down = places // len(self.across) % len(self.down)
        colour = places // (len(self.across) * len(self.down))
        planes = self.down[down, :, None] * self.across[across, None, :]
        return (step / self.peak * self.colours[colour, :, None, None] * planes[:, None]).flatten(1)

    def images(self, weights: Tensor) -> Tensor:
        """For each row of weights, the flat sum of the patterns."""
        spectrum = weights.new_zeros(len(weights), math.prod(self.sizes))
        spectrum[:, self.order[: self.most]] = weights
        planes = self.down.T @ spectrum.view(-1, *self.sizes) @ self.across
        return (self.colours.T @ planes.flatten(2)).flatten(1)
