"""The operations that are not linear, each with its Lipschitz constant and, where known, lines that enclose it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.certifiers.operations import Grid, Operation, Sliding, pulled_back, rounding

_STEPS = 32
"""A curved activation is sampled at this many even steps through an interval."""


class Lines(NamedTuple):
    """lower × z + lower_offset ≤ f(z) ≤ upper × z + upper_offset, for all z in the intervals that they were made for.

    For a pooling layer, `lower` and `upper` have a column for each input of a window, and the products are summed.
    """

    lower: Tensor
    upper: Tensor
    lower_offset: Tensor | None
    """None stands for zeros."""
    upper_offset: Tensor


@dataclass(eq=False)
class Relaxable(Operation, ABC):
    """An operation that linear bounds can pass. `low` and `high` are the ends of its inputs' intervals."""

    @abstractmethod
    def lines(self, low: Tensor, high: Tensor) -> Lines: ...

    @abstractmethod
    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The ends of the outputs' intervals."""

    @abstractmethod
    def undecided(self, low: Tensor, high: Tensor) -> Tensor:
        """For each input, whether a narrower interval could bring the lines closer together."""


@dataclass(eq=False)
class Activation(Relaxable):
    """A continuous function of each input alone."""

    function: Callable[[Tensor], Tensor]
    slope: float
    """The largest size of its derivative."""
    kinks: Sequence[Tensor | float] = ()
    """The places at which its derivative jumps."""
    curvature: float = 0.0
    """The largest size of its second derivative between those places."""

    def __call__(self, *values: Tensor) -> Tensor:
        return self.function(values[0])

    def stretched(self, *lengths: Any) -> Any:
        return self.slope * lengths[0]

    @cached_property
    def grid(self) -> Grid | None:
        return self.inputs[0].grid

    @property
    def hidden_size(self) -> float:
        """A curved function is computed from terms of about this size, whose rounding stays where its value is tiny."""
        return self.slope * (self.curvature > 0)

    def _samples(self, low: Tensor, high: Tensor) -> Iterator[Tensor]:
        yield high
        for kink in self.kinks:
            yield low.clamp_min(kink).minimum(high)  # type: ignore[arg-type]
        for step in range(1, _STEPS if self.curvature else 0):
            yield low.lerp(high, step / _STEPS)

    def _offsets(self, slopes: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on the least and the largest value of f(z) − slope × z. They hold for any slope."""
        start = self.function(low)
        least = most = start - slopes * low
        for z in self._samples(low, high):
            rest = self.function(z) - slopes * z
            least = least.minimum(rest)
            most = most.maximum(rest)
        between_samples = self.curvature / 8 * ((high - low) / _STEPS).square()
        size = 3 * self.slope * high.maximum(-low) + start.abs() + self.hidden_size
        room = between_samples + rounding(1) * size
        return least - room, most + room

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """Each line has the slope of the tangent or of the chord, whichever comes closer in the interval's middle."""
        middle = (low + high) / 2
        tangent = pulled_back(self.function, middle, 1.0)
        chord = (self.function(high) - self.function(low)) / (high - low).clamp_min(1e-30)
        chord = torch.where(high > low, chord.clamp(-self.slope, self.slope), tangent)
        least, most = self._offsets(torch.stack([tangent, chord]), low, high)
        lead = (chord - tangent) * middle
        chord_below = lead + least[1] > least[0]
        chord_above = lead + most[1] < most[0]
        return Lines(
            torch.where(chord_below, chord, tangent),
            torch.where(chord_above, chord, tangent),
            torch.where(chord_below, least[1], least[0]),
            torch.where(chord_above, most[1], most[0]),
        )

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self._offsets(torch.zeros_like(low), low, high)

    def undecided(self, low: Tensor, high: Tensor) -> Tensor:
        found = torch.full_like(low, self.curvature > 0, dtype=torch.bool)
        for kink in self.kinks:
            found |= (low < kink) & (high > kink)
        return found


@dataclass(eq=False)
class Relu(Activation):
    """The same lines in closed form, and without room for rounding, of which a ReLU has none."""

    function: Callable[[Tensor], Tensor] = torch.relu
    slope: float = 1.0
    kinks: Sequence[Tensor | float] = (0.0,)

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        low = low.clamp_max(0)
        high = high.clamp_min(0)
        upper = high / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
        return Lines((high > -low).to(low), upper, None, -low * upper)

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low.relu(), high.relu()


@dataclass(eq=False)
class MaxPool(Relaxable):
    sliding: Sliding
    ceil_mode: bool
    device: torch.device

    def __call__(self, *values: Tensor) -> Tensor:
        kernel, stride, padding, dilation, sides, _ = self.sliding
        maps = values[0].reshape(len(values[0]), -1, *sides)
        return F.max_pool2d(maps, kernel, stride, padding, dilation, self.ceil_mode).flatten(1)

    @property
    def taps(self) -> int:
        return math.prod(self.sliding.kernel)

    @cached_property
    def grid(self) -> Grid:
        return (self.size // math.prod(self.sliding.output_sides), *self.sliding.output_sides)

    def _lines_read(self, axis: int) -> tuple[Tensor, Tensor]:
        """The rows or the columns that each window reads, and whether each lies in the image and not in its padding."""
        kernel, stride, padding, dilation, side, outputs = (pair[axis] for pair in self.sliding)
        places = stride * torch.arange(outputs)[:, None] + dilation * torch.arange(kernel) - padding
        return places.clamp(0, side - 1), (places >= 0) & (places < side)

    @cached_property
    def _overlap(self) -> int:
        """The most windows in which one input lies."""
        return math.prod(int(places[inside].bincount().max()) for places, inside in map(self._lines_read, (0, 1)))

    def stretched(self, *lengths: Any) -> Any:
        return math.sqrt(self._overlap) * lengths[0]

    @cached_property
    def windows(self) -> tuple[Tensor, Tensor]:
        """Two tensors of (outputs, taps): the input that each tap reads, and whether it reads one at all."""
        rows, rows_inside = self._lines_read(0)
        columns, columns_inside = self._lines_read(1)
        height, width = self.sliding.input_sides
        planes = torch.arange(self.grid[0]).view(-1, 1, 1, 1, 1)
        places = (planes * height + rows[:, None, :, None]) * width + columns[:, None, :]
        inside = (rows_inside[:, None, :, None] & columns_inside[:, None, :]).expand_as(places)
        return places.reshape(self.size, -1).to(self.device), inside.reshape(self.size, -1).to(self.device)

    def _by_window(self, values: Tensor) -> Tensor:
        places, inside = self.windows
        return values[places].masked_fill(~inside, torch.finfo(values.dtype).min / 2)

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """The maximum is at least any one input. For any level t it is at most t + Σ relu(z − t), and each ReLU lies
        under its chord. At the level that is chosen here, at most two of them can be positive."""
        low = self._by_window(low)
        high = self._by_window(high)
        lower = torch.zeros_like(low).scatter_(1, (low + high).argmax(1, keepdim=True), 1.0)
        level = low.amax(1, keepdim=True)
        if low.shape[1] > 2:
            level = level.maximum(high.topk(3).values[:, 2:])
        upper = (high - level).clamp_min(0) / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
        offset = level[:, 0] - (upper * low).sum(1)
        offset = offset + rounding(1) * (level[:, 0].abs() + (upper * high.maximum(-low)).sum(1))
        # In a window that has no room to move, the lower line is exact too.
        fixed = (low == high).all(1)
        return Lines(lower, torch.where(fixed[:, None], lower, upper), None, offset.masked_fill(fixed, 0.0))

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self(low[None])[0], self(high[None])[0]

    def undecided(self, low: Tensor, high: Tensor) -> Tensor:
        can_win = self._by_window(high) > self._by_window(low).amax(1, keepdim=True)
        contested = can_win & (can_win.sum(1, keepdim=True) > 1)
        return torch.zeros_like(low).index_add_(0, self.windows[0].flatten(), contested.flatten().to(low)) > 0


@dataclass(eq=False)
class SortedPairs(Operation):
    """The larger of each pair from the input's two halves, and then the smaller. That never stretches a distance."""

    def __call__(self, *values: Tensor) -> Tensor:
        first, second = values[0].chunk(2, 1)
        return torch.cat([first.maximum(second), first.minimum(second)], 1)


@dataclass(eq=False)
class Softmax(Operation):
    """A softmax or its logarithm. It has no bound here, but as the last operation it keeps the order of the classes."""

    is_logarithm: bool
