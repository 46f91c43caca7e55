"""Linear functions of one value of a network, many at a time, on their way back to the image.

A unit of a conv layer sees only a window of each earlier layer. Rows that keep to that window cost the same in an image
of any size, where full rows would make the work grow with the square of the pixels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.certifiers.nonlinear import MaxPool
from muonbench.certifiers.operations import Affine, Conv, Grid, Operation, Pair, Selection, Sliding

_LARGEST_WINDOW = 0.3
"""The largest share of the feature map that a window covers. Past this, full rows are faster."""


@dataclass(eq=False)
class Rows:
    """Full rows, with a coefficient for each element of the value."""

    coefficients: Tensor
    """(rows, elements). It may be shared, so it is never written to."""

    def beside(self, values: Tensor) -> Tensor:
        """`values`, whose first axis is the value's elements, lined up with the coefficients."""
        return values

    def dot(self, coefficients: Tensor, values: Tensor) -> Tensor:
        """For each row, the sum of the products of `values` with coefficients that are laid out like these."""
        return coefficients @ values

    def with_coefficients(self, coefficients: Tensor) -> "Rows":
        return Rows(coefficients)

    def full(self) -> "Rows":
        return self

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(self.full().coefficients + other.full().coefficients)

    def before(self, layer: Affine) -> "Rows":
        """The same functions of the layer's input, without its bias."""
        return Rows(layer.transposed(self.full().coefficients))

    def before_pool(self, pool: MaxPool, by_tap: Callable[["Rows"], Tensor]) -> "Rows":
        """`by_tap` gives (rows, coefficients, taps): what each coefficient hands to each input of its window."""
        shares = by_tap(self.full()).flatten(1)
        return Rows(shares.new_zeros(len(shares), pool.inputs[0].size).index_add_(1, pool.windows[0].flatten(), shares))


@dataclass(eq=False)
class WindowRows(Rows):
    """Each row has coefficients for all channels of one window. Those that lie outside the feature map are 0."""

    grid: Grid
    sides: Pair
    corners: Tensor
    """(rows, 2): the top and the left of each window."""

    def _lines(self, axis: int) -> Tensor:
        return self.corners[:, axis, None] + torch.arange(self.sides[axis], device=self.corners.device)

    @property
    def _maps(self) -> Tensor:
        return self.coefficients.view(-1, self.grid[0], *self.sides)

    @cached_property
    def places(self) -> Tensor:
        """The element of the value that each coefficient belongs to."""
        channels, height, width = self.grid
        in_map = self._lines(0).clamp(0, height - 1)[:, :, None] * width + self._lines(1).clamp(0, width - 1)[:, None]
        starts = height * width * torch.arange(channels, device=in_map.device)
        return (starts[:, None] + in_map.flatten(1)[:, None]).flatten(1)

    def beside(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def dot(self, coefficients: Tensor, values: Tensor) -> Tensor:
        return self.beside(values).mul_(coefficients).sum(1)

    def with_coefficients(self, coefficients: Tensor) -> "WindowRows":
        rows = WindowRows(coefficients, self.grid, self.sides, self.corners)
        rows.places = self.places
        return rows

    def full(self) -> Rows:
        empty = self.coefficients.new_zeros(len(self.coefficients), math.prod(self.grid))
        return Rows(empty.scatter_add_(1, self.places, self.coefficients))

    def __add__(self, other: Rows) -> Rows:
        if not (isinstance(other, WindowRows) and other.grid == self.grid):
            return super().__add__(other)
        shifts = other.corners - self.corners
        if (shifts != shifts[0]).any():
            return super().__add__(other)
        down, right = shifts[0].tolist()
        top = min(0, down)
        left = min(0, right)
        height = max(self.sides[0], down + other.sides[0]) - top
        width = max(self.sides[1], right + other.sides[1]) - left
        maps = self.coefficients.new_zeros(len(shifts), self.grid[0], height, width)
        for rows, row, column in ((self, -top, -left), (other, down - top, right - left)):
            maps[:, :, row : row + rows.sides[0], column : column + rows.sides[1]] += rows._maps
        return WindowRows(maps.flatten(1), self.grid, (height, width), self.corners.minimum(other.corners))

    def _sides_before(self, sliding: Sliding) -> Pair:
        axes = zip(self.sides, sliding.kernel, sliding.stride, sliding.dilation, strict=True)
        height, width = ((side - 1) * stride + dilation * (kernel - 1) + 1 for side, kernel, stride, dilation in axes)
        return height, width

    def _in_input(self, maps: Tensor, sliding: Sliding) -> Rows:
        """The rows whose windows of the layer's padded input are `maps`."""
        corners = self.corners * self.corners.new_tensor(sliding.stride) - self.corners.new_tensor(sliding.padding)
        grid = (maps.shape[1], *sliding.input_sides)
        rows = WindowRows(maps.flatten(1), grid, self._sides_before(sliding), corners)
        if sliding.padding != (0, 0):
            down, across = ((rows._lines(axis) >= 0) & (rows._lines(axis) < grid[1 + axis]) for axis in (0, 1))
            rows.coefficients = (maps * (down[:, None, :, None] & across[:, None, None])).flatten(1)
        return rows.full() if math.prod(rows.sides) > _LARGEST_WINDOW * math.prod(grid[1:]) else rows

    def before(self, layer: Affine) -> Rows:
        if isinstance(layer, Selection) and layer.index is None:
            return self.with_coefficients(self.coefficients * self.beside(layer.weight))
        if not (isinstance(layer, Conv) and layer.grid == self.grid):
            return super().before(layer)
        sliding = layer.sliding
        maps = F.conv_transpose2d(self._maps, layer.weight, None, sliding.stride, 0, 0, layer.groups, sliding.dilation)
        return self._in_input(maps, sliding)

    def before_pool(self, pool: MaxPool, by_tap: Callable[[Rows], Tensor]) -> Rows:
        if pool.grid != self.grid:
            return super().before_pool(pool, by_tap)
        sliding = pool.sliding
        shares = by_tap(self).unflatten(1, (self.grid[0], -1)).transpose(2, 3).flatten(1, 2)
        maps = F.fold(shares, self._sides_before(sliding), sliding.kernel, sliding.dilation, 0, sliding.stride)
        return self._in_input(maps, sliding)


def unit_rows(operation: Operation, places: Tensor, signs: Tensor) -> Rows:
    """One row for each of `places`: that element of the value of `operation`, times its sign."""
    if operation.grid is None:
        return Rows(signs.new_zeros(len(places), operation.size).scatter_(1, places[:, None], signs[:, None]))
    channels, height, width = operation.grid
    coefficients = signs.new_zeros(len(places), channels)
    coefficients.scatter_(1, places[:, None] // (height * width), signs[:, None])
    corners = torch.stack([places // width % height, places % width], 1)
    return WindowRows(coefficients, operation.grid, (1, 1), corners)
