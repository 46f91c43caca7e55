from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from muonbench.errors import MuonbenchError
from muonbench.plugins import register_threat
from muonbench.threats.sparse import SparseThreat, redrawn_within


def square_mask(rows: Tensor, columns: Tensor, side: Tensor | int) -> Tensor:
    """(batch, 1, height, width), from each row's and each column's offset from the square's top left corner."""
    in_rows = (rows >= 0) & (rows < side)
    in_columns = (columns >= 0) & (columns < side)
    return in_rows[:, None, :, None] & in_columns[:, None, None, :]


@register_threat("patch")
class Patch(SparseThreat):
    """One square, anywhere in the image, takes any colours."""

    attacks: ClassVar[tuple[str, ...]] = ("patch-race",)

    side: int = Field(ge=1)

    def check(self, shape: tuple[int, int, int]) -> None:
        if self.side > min(shape[1:]) or self.side**2 == shape[1] * shape[2]:
            raise MuonbenchError(
                f"a patch with a side of {self.side} is not smaller than the image of {shape[1]}×{shape[2]}: give"
                " a smaller side"
            )

    def most_pixels(self) -> int:
        return self.side**2

    def enlarged(self, factor: float, shape: tuple[int, int, int]) -> Self:
        return self.model_copy(update={"side": min(round(factor * self.side), *shape[1:])})

    def totals(self, gains: Tensor) -> Tensor:
        """The mean gain of the square at each place, as (batch, top, left)."""
        return F.avg_pool2d(F.avg_pool2d(gains, (self.side, 1), 1), (1, self.side), 1)[:, 0]

    def square(self, places: Tensor, height: int, width: int) -> Tensor:
        """The mask of the square at each place, which counts the possible top left corners row by row."""
        across = width - self.side + 1
        rows = torch.arange(height, device=places.device) - (places // across)[:, None]
        columns = torch.arange(width, device=places.device) - (places % across)[:, None]
        return square_mask(rows, columns, self.side)

    def square_at(self, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
        """The mask of the square with this top left corner, or with the nearest one that fits."""
        across = width - self.side + 1
        return self.square(top.clamp(0, height - self.side) * across + left.clamp(0, across - 1), height, width)

    def best_place(self, gains: Tensor, mask: Tensor | None) -> Tensor:
        totals = self.totals(gains).flatten(1)
        return (totals if mask is None else totals.masked_fill(~self.places_within(mask), -torch.inf)).argmax(1)

    def moved_into(self, mask: Tensor, top: Tensor, left: Tensor, dice: Tensor) -> tuple[Tensor, Tensor]:
        """The corners of squares, some for each mask. One that does not fit is drawn again, by its entry in `dice`."""
        height, width = mask.shape[2:]
        across = width - self.side + 1
        places = top.clamp(0, height - self.side) * across + left.clamp(0, across - 1)
        places = redrawn_within(self.places_within(mask), places, dice)
        return places // across, places % across

    def corner_of(self, changes: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The top and the left of the square that holds each image's changes."""
        places = self.best_place(changes.abs().sum(1, keepdim=True), mask)
        across = changes.shape[3] - self.side + 1
        return places // across, places % across

    def support(self, gains: Tensor) -> Tensor:
        return self.support_within(gains, None)

    def places_within(self, mask: Tensor) -> Tensor:
        """(batch, places): whether the square at each place lies wholly inside `mask`."""
        return self.totals((~mask).float()).flatten(1) == 0

    def support_within(self, gains: Tensor, mask: Tensor | None) -> Tensor:
        square = self.square(self.best_place(gains, mask), gains.shape[2], gains.shape[3])
        return square if mask is None else square & (mask | ~square).flatten(1).all(1).view(-1, 1, 1, 1)
