"""Rotations and translations on a grid, after Engstrom et al. (arXiv:1712.02779)."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from muonbench.errors import MuonbenchError
from muonbench.plugins import register_threat
from muonbench.threats.base import ThreatModel

_PROBES, _AT_ONCE = 48, 16


def _range(most: float, count: int) -> Tensor:
    return torch.linspace(-most, most, count) if most and count > 1 else torch.zeros(1)


def sample_at(x: Tensor, moves: Tensor, pixels: Tensor) -> Tensor:
    """The values (batch, channels, pixels) that these pixels have after each image's move: an angle and two shifts."""
    height, width = x.shape[2:]
    across, down = (pixels % width - (width - 1) / 2).to(x), (pixels // width - (height - 1) / 2).to(x)
    angle, right, lower = moves.to(x).T[:, :, None]
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    source = [(cos * across - sin * down + right) * (2 / width), (sin * across + cos * down + lower) * (2 / height)]
    return F.grid_sample(x, torch.stack(source, 2)[:, None], align_corners=False)[:, :, 0]


def moved(x: Tensor, moves: Tensor) -> Tensor:
    """Bilinear, and black outside the image."""
    return sample_at(x, moves, torch.arange(x[0, 0].numel(), device=x.device)).view_as(x).clamp(0, 1)


@register_threat("spatial")
class Spatial(ThreatModel):
    """The image is rotated and shifted, by the worst of a grid of amounts."""

    attacks: ClassVar[tuple[str, ...]] = ("grid",)
    takes_a_mask: ClassVar[bool] = False

    degrees: float = Field(30.0, ge=0, le=180)
    pixels: float = Field(ge=0)
    """The largest shift along each axis."""
    angles: int | None = Field(None, ge=2, le=361)
    """On the grid.  [default: 31]"""
    shifts: int | None = Field(None, ge=2, le=33)
    """On the grid, along each axis.  [default: 5]"""

    def check(self, shape: tuple[int, int, int]) -> None:
        if self.pixels >= min(shape[1:]):
            raise MuonbenchError(
                f"a shift of {self.pixels:g} pixels leaves nothing of an image of {shape[1]}×{shape[2]}"
            )

    def moves(self) -> Tensor:
        """The grid, as rows of an angle and two shifts."""
        shifts = _range(self.pixels, self.shifts or 5)
        return torch.cartesian_prod(_range(self.degrees, self.angles or 31), shifts, shifts)

    def admit(self, x: Tensor, proposal: Tensor) -> Tensor:
        return torch.stack([*map(self._nearest, x, proposal)])

    def _move_of(self, x: Tensor, image: Tensor) -> Tensor:
        moves = torch.cat([torch.zeros(1, 3), self.moves()])
        errors = [
            (moved(x.expand(len(own), -1, -1, -1), own) - image).square().sum((1, 2, 3))
            for own in moves.split(_AT_ONCE)
        ]
        return moves[int(torch.cat(errors).argmin())]

    def describe(self, x: Tensor, image: Tensor) -> str:
        angle, right, down = (0.0 - self._move_of(x, image)).tolist()
        return f"a turn of {angle:.3g}° clockwise, after a shift of {right:.3g} pixels right and {down:.3g} down"

    def change(self, x: Tensor, image: Tensor) -> tuple[Tensor, str]:
        rows, columns = (torch.arange(side) * 4 // side for side in x.shape[1:])
        board = (0.4 + 0.5 * ((rows[:, None] + columns) % 2)).expand_as(x)
        return moved(board[None], self._move_of(x, image)[None])[0], "The move, on a chessboard"

    def _nearest(self, image: Tensor, proposal: Tensor) -> Tensor:
        """A few pixels put the grid in order, so that a proposal from the grid is found at once."""
        moves, best, least = self.moves(), image, (image - proposal).square().sum()
        probes = torch.linspace(0, image[0].numel() - 1, _PROBES + 2, device=image.device).long()[1:-1]
        seen = sample_at(image.expand(len(moves), -1, -1, -1), moves, probes)
        for some_moves in moves[(seen - proposal.flatten(1)[:, probes]).square().sum((1, 2)).argsort().cpu()].split(
            _AT_ONCE
        ):
            if least <= 1e-12 * image.numel():
                break
            images = moved(image.expand(len(some_moves), -1, -1, -1), some_moves)
            error, place = (images - proposal).square().sum((1, 2, 3)).min(0)
            best, least = (images[place], error) if error < least else (best, least)
        return best
