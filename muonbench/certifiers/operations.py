"""A network as a list of operations, and those of them that are linear.

Every value is flat: a row holds the numbers of one image, or the coefficients of one bound. So a reshape is nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from muonbench.certifiers.conv_norm import conv_norm, matrix_norm

Pair = tuple[int, int]
Grid = tuple[int, int, int]
"""Channels, height and width."""


def rounding(terms: int) -> float:
    """What float32 may lose in a sum of so many terms, as a share of the sum of their sizes.

    Rounding errors grow as the root of the count (Higham and Mary, SIAM J. Sci. Comput. 41(5), 2019). The factor 8
    leaves room for the model's errors and the certifier's own, each several times over.
    """
    return 8 * 2.0**-24 * math.sqrt(terms + 1)


def pulled_back(function: Callable[[Tensor], Tensor], x: Tensor, weights: Tensor | float) -> Tensor:
    """The gradient at `x` of the sum of the function's outputs, each times its weight."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((function(x) * weights).sum(), x)[0]


class Sliding(NamedTuple):
    """Where the windows of a conv or a pooling layer lie."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    input_sides: Pair
    output_sides: Pair


@dataclass(eq=False)
class Operation:
    """One step of the network. The base class itself stands for the image."""

    name: str
    inputs: list["Operation"] = field(repr=False)
    size: int

    def __call__(self, *values: Tensor) -> Tensor:
        return values[0]

    @cached_property
    def grid(self) -> Grid | None:
        """The layout of the value as feature maps, if it is known to have one."""
        return None

    def stretched(self, *lengths: Any) -> Any:
        """How far the value moves at most, in L2, when each input moves by its length."""
        return sum(lengths)


@dataclass(eq=False)
class Sum(Operation):
    def __call__(self, *values: Tensor) -> Tensor:
        return values[0] + values[1]

    @cached_property
    def grid(self) -> Grid | None:
        return self.inputs[0].grid or self.inputs[1].grid


@dataclass(eq=False)
class Concatenation(Operation):
    def __call__(self, *values: Tensor) -> Tensor:
        return torch.cat(values, 1)

    def stretched(self, *lengths: Any) -> Any:
        return sum(length * length for length in lengths) ** 0.5


@dataclass(eq=False)
class Affine(Operation, ABC):
    bias: Tensor = field(kw_only=True)
    bias_size: Tensor = field(kw_only=True)
    """The sum of the sizes of the constants that went into `bias`. They may cancel there, but their rounding stays."""

    def __call__(self, *values: Tensor) -> Tensor:
        return self.linear(values[0]) + self.bias

    def stretched(self, *lengths: Any) -> Any:
        return self.norm * lengths[0]

    def error(self, sizes: Tensor) -> Tensor:
        """What float32 may add to each output or take from it, where the inputs are no larger than `sizes`."""
        return rounding(self.terms) * (self.absolute(sizes) + self.bias_size)

    @abstractmethod
    def linear(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def absolute(self, x: Tensor) -> Tensor:
        """The linear map with each of its coefficients made positive."""

    @abstractmethod
    def transposed(self, y: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def terms(self) -> int:
        """The number of terms in the sum that makes one output."""

    @cached_property
    def norm(self) -> float:
        """An upper bound in L2, by Schur's test. It serves where no coefficient is negative."""
        rows = self.absolute(self.bias.new_ones(1, self.inputs[0].size))
        return math.sqrt(float(rows.max()) * float(self.transposed(torch.ones_like(rows)).max()))


@dataclass(eq=False)
class Selection(Affine):
    """Each output is a multiple of one input. That covers scaling, slicing, padding, permuting and broadcasting."""

    weight: Tensor
    index: Tensor | None = None
    """The input that each output reads. Without it, each reads the input at its own place."""

    def picked(self, x: Tensor) -> Tensor:
        return x if self.index is None else x.index_select(-1, self.index)

    def linear(self, x: Tensor) -> Tensor:
        return self.picked(x) * self.weight

    def absolute(self, x: Tensor) -> Tensor:
        return self.picked(x) * self.weight.abs()

    def transposed(self, y: Tensor) -> Tensor:
        if self.index is None:
            return y * self.weight
        return y.new_zeros(len(y), self.inputs[0].size).index_add_(1, self.index, y * self.weight)

    @property
    def terms(self) -> int:
        return 1

    @cached_property
    def grid(self) -> Grid | None:
        return self.inputs[0].grid if self.index is None else None

    @cached_property
    def norm(self) -> float:
        """The columns are orthogonal, so this is the length of the longest. An input that is read n times counts √n."""
        squares = self.weight.cpu().double().square()
        return math.sqrt(float((squares if self.index is None else self.index.cpu().bincount(squares)).max()))


@dataclass(eq=False)
class Dense(Affine):
    """A matrix, applied to each run of as many inputs as it has columns."""

    weight: Tensor

    @property
    def is_one_matrix(self) -> bool:
        """Whether there is only one such run, so that each row of the weight gives one output."""
        return self.size == len(self.weight)

    def linear(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, self.terms) @ self.weight.T).view(len(x), -1)

    def absolute(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, self.terms) @ self.weight.abs().T).view(len(x), -1)

    def transposed(self, y: Tensor) -> Tensor:
        return (y.reshape(-1, len(self.weight)) @ self.weight).view(len(y), -1)

    @property
    def terms(self) -> int:
        return self.weight.shape[1]

    @cached_property
    def norm(self) -> float:
        return matrix_norm(self.weight)


@dataclass(eq=False)
class Conv(Affine):
    weight: Tensor
    sliding: Sliding
    groups: int

    @property
    def input_grid(self) -> Grid:
        return (self.groups * self.weight.shape[1], *self.sliding.input_sides)

    @property
    def output_grid(self) -> Grid:
        return (len(self.weight), *self.sliding.output_sides)

    @cached_property
    def grid(self) -> Grid | None:
        """A model may also put several parts of one image through a conv, as if they were a batch."""
        return self.output_grid if math.prod(self.output_grid) == self.size else None

    @property
    def _options(self) -> tuple[Pair, Pair, Pair, int]:
        return self.sliding.stride, self.sliding.padding, self.sliding.dilation, self.groups

    def _convolved(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x.reshape(-1, *self.input_grid), weight, None, *self._options).reshape(len(x), -1)

    def linear(self, x: Tensor) -> Tensor:
        return self._convolved(x, self.weight)

    def absolute(self, x: Tensor) -> Tensor:
        return self._convolved(x, self.weight.abs())

    def transposed(self, y: Tensor) -> Tensor:
        maps = y.reshape(-1, *self.output_grid)
        return conv2d_input((len(maps), *self.input_grid), self.weight, maps, *self._options).reshape(len(y), -1)

    @property
    def terms(self) -> int:
        return math.prod(self.weight.shape[1:])

    @cached_property
    def norm(self) -> float:
        return conv_norm(self.weight, self.sliding.input_sides, self.sliding.output_sides, *self._options)


@dataclass(eq=False)
class Mixing(Affine):
    """A linear map with no negative coefficient that is known only as a function, such as an average."""

    function: Callable[[Tensor], Tensor]
    most_terms: int

    def linear(self, x: Tensor) -> Tensor:
        return self.function(x).reshape(len(x), -1)

    absolute = linear

    def transposed(self, y: Tensor) -> Tensor:
        return pulled_back(self.linear, y.new_zeros(len(y), self.inputs[0].size), y)

    @property
    def terms(self) -> int:
        return self.most_terms


@dataclass(eq=False)
class Network:
    operations: list[Operation]
    """In the order in which they run. The first is the image, and the last gives the logits."""

    @classmethod
    def ending_in(cls, last: Operation, operations: list[Operation]) -> "Network":
        """Only those of `operations`, which are in running order, that `last` depends on."""
        needed = {last}
        for operation in reversed(operations):
            if operation in needed:
                needed.update(operation.inputs)
        return cls([operation for operation in operations if operation in needed])

    def values(self, images: Tensor) -> dict[Operation, Tensor]:
        found = {self.operations[0]: images.flatten(1)}
        for operation in self.operations[1:]:
            found[operation] = operation(*(found[each] for each in operation.inputs))
        return found

    def logits(self, images: Tensor) -> Tensor:
        return self.values(images)[self.operations[-1]]

    def shaken_logits(self, images: Tensor, draws: torch.Generator) -> Tensor:
        """With each value moved at random, by up to the rounding error that certifiers allow it."""
        found = {self.operations[0]: images.flatten(1)}
        for operation in self.operations[1:]:
            inputs = [found[each] for each in operation.inputs]
            value = operation(*inputs)
            error = operation.error(inputs[0].abs()) if isinstance(operation, Affine) else rounding(1) * value.abs()
            found[operation] = value + error * (2 * torch.rand(value.shape, generator=draws).to(value) - 1)
        return found[self.operations[-1]]

    @property
    def size(self) -> int:
        return sum(operation.size for operation in self.operations)
