"""Threats in which the adversary picks a few pixels, and gives them any colours."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from muonbench.threats.base import ThreatModel


def redrawn_within(allowed: Tensor, choices: Tensor, dice: Tensor) -> Tensor:
    """`choices` are columns of `allowed`, some for each row. Each that is not allowed gives way to one that is.

    `dice` has a number in [0,1) for each choice.
    """
    counts = allowed.cumsum(1)
    ranks = (dice.reshape(len(allowed), -1) * counts[:, -1:]).long().minimum(counts[:, -1:] - 1)
    drawn = torch.searchsorted(counts, ranks + 1)
    chosen = choices.reshape(len(allowed), -1)
    return chosen.where(allowed.gather(1, chosen), drawn).view_as(choices)


class SparseThreat(ThreatModel):
    gradient_free_attacks: ClassVar[tuple[str, ...]] = ("finite-differences", "sparse-rs")

    def support(self, gains: Tensor) -> Tensor:
        """The set of pixels that may change and has the highest total gain. Both are (batch, 1, H, W)."""
        raise NotImplementedError

    def support_within(self, gains: Tensor, mask: Tensor | None) -> Tensor:
        """The same among the sets that lie inside `mask`. It is empty if there is none."""
        if mask is None:
            return self.support(gains)
        return self.support(gains.masked_fill(~mask, -torch.inf)) & mask

    def most_pixels(self) -> int:
        raise NotImplementedError

    def enlarged(self, factor: float, shape: tuple[int, int, int]) -> Self:
        """With its size times `factor`, as far as the image allows."""
        raise NotImplementedError

    def admit(self, x: Tensor, proposal: Tensor, mask: Tensor | None = None) -> Tensor:
        return torch.where(self.support_within((proposal - x).abs().sum(1, keepdim=True), mask), proposal, x)

    def size(self, x: Tensor, images: Tensor) -> Tensor:
        """The pixels that have changed."""
        return (images != x).any(1).flatten(1).sum(1).float()

    def describe(self, x: Tensor, image: Tensor) -> str:
        return f"{int(self.size(x[None], image[None]))} changed pixels"

    def change(self, x: Tensor, image: Tensor) -> tuple[Tensor, str]:
        return torch.where((image != x).any(0), image, 0.4 + 0.2 * x.mean(0)), "The changed pixels"

    def random_start(self, x: Tensor, uniform: Tensor, mask: Tensor | None = None) -> Tensor:
        """Random corners of the colour cube, on random pixels. Those are chosen by digits that no colour depends on."""
        return torch.where(self.support_within((1024 * uniform[:, :1]).frac(), mask), uniform.round(), x)

    def vertex(self, x: Tensor, gradient: Tensor, mask: Tensor | None = None) -> Tensor:
        """The admissible image at which a linear function with this gradient is largest."""
        corner = torch.where(gradient == 0, x, (gradient > 0).to(x))
        return torch.where(self.support_within((gradient * (corner - x)).sum(1, keepdim=True), mask), corner, x)
