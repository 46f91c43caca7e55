from typing import ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from muonbench.errors import MuonbenchError
from muonbench.plugins import register_threat
from muonbench.threats.sparse import SparseThreat


@register_threat("l0")
class L0(SparseThreat):
    """So many pixels, anywhere in the image, take any colours."""

    attacks: ClassVar[tuple[str, ...]] = ("l0-race",)

    pixels: int = Field(ge=0)
    """A pixel counts once, however many of its channels change."""

    def check(self, shape: tuple[int, int, int]) -> None:
        if self.pixels >= shape[1] * shape[2]:
            raise MuonbenchError(
                f"l0 with {self.pixels:,} pixels covers the whole image of {shape[1]}×{shape[2]}: give fewer"
            )

    def most_pixels(self) -> int:
        return self.pixels

    def enlarged(self, factor: float, shape: tuple[int, int, int]) -> Self:
        return self.model_copy(update={"pixels": min(round(factor * self.pixels), shape[1] * shape[2])})

    def support(self, gains: Tensor) -> Tensor:
        flat = gains.flatten(1)
        chosen = flat.topk(self.pixels, sorted=False).indices
        return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, chosen, True).view_as(gains)
