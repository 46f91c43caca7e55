"""The discrete cosine basis of an image, from broad patterns to fine ones.

Most of a gradient's length lies in the first patterns, so an estimate of it is useful long before it is whole.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_COLOUR_LAG = 1.3
"""A pattern of colour comes as late as one of brightness with so many times its frequency."""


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
        frequency = torch.hypot(down / self.sizes[1], across / self.sizes[2]) * torch.where(colour > 0, _COLOUR_LAG, 1)
        self.order = frequency.flatten().argsort(stable=True)[:most].to(device)
        self.peak = float(math.prod(each.abs().max() for each in (self.colours, self.down, self.across)))
        """The most that a pattern of length 1 moves a pixel."""

    @staticmethod
    def _along(length: int, used: Tensor | None, device: torch.device) -> Tensor:
        if used is None or not used.any():
            return _cosines(length, device)
        first, last = used.nonzero()[[0, -1], 0].tolist()
        return F.pad(_cosines(last + 1 - first, device), (first, length - 1 - last))

    def __len__(self) -> int:
        return len(self.order)

    def patterns(self, numbers: Tensor) -> Tensor:
        """Flat images of length 1."""
        colour, down, across = torch.unravel_index(self.order[numbers], self.sizes)
        planes = self.down[down, :, None] * self.across[across, None, :]
        return (self.colours[colour, :, None, None] * planes[:, None]).flatten(1)

    def images(self, weights: Tensor) -> Tensor:
        """For each row of weights, the flat sum of the patterns."""
        spectrum = weights.new_zeros(len(weights), math.prod(self.sizes))
        spectrum[:, self.order] = weights
        planes = self.down.T @ spectrum.view(-1, *self.sizes) @ self.across
        return (self.colours.T @ planes.flatten(2)).flatten(1)
