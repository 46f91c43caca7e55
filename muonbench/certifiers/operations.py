"""The few kinds of operation that certifiers reason about.

A value has the shape that it has for a batch of one image, after a leading axis of rows: images, or bounds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from muonbench.certifiers.conv_norm import conv_norm, largest_singular_value


def rounding(terms: int) -> float:
    """What float32 may lose in a sum of so many terms, as a share of the sum of their sizes.

    Rounding errors grow as the root of the count (Higham and Mary, SIAM J. Sci. Comput. 41(5), 2019). The factor 8
    leaves room for the model's errors and the certifier's own, each several times over.
    """
    return 8 * 2.0**-24 * math.sqrt(terms + 1)


@dataclass(eq=False)
class Operation:
    name: str
    inputs: list["Operation"]
    shape: torch.Size

    @property
    def size(self) -> int:
        return self.shape.numel()

    def __call__(self, *values: Tensor) -> Tensor:
        return values[0]


@dataclass(eq=False)
class Sum(Operation):
    def __call__(self, *values: Tensor) -> Tensor:
        return values[0] + values[1]


@dataclass(eq=False)
class Nonlinear(Operation):
    function: Callable[[Tensor], Tensor]
    norm: float
    """Its Lipschitz constant in L2."""

    def __call__(self, *values: Tensor) -> Tensor:
        return self.function(values[0])


@dataclass(eq=False)
class Affine(Operation, ABC):
    bias: Tensor = field(kw_only=True)
    bias_size: Tensor = field(kw_only=True)
    """The sum of the sizes of the constants that went into `bias`. They may cancel there, but their rounding stays."""

    def __call__(self, *values: Tensor) -> Tensor:
        return self.linear(values[0]) + self.bias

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
        """In the sum that makes one output."""

    @cached_property
    def norm(self) -> float:
        """An upper bound in L2, by Schur's test. It serves where no coefficient is negative."""
        rows = self.absolute(self.bias.new_ones(1, *self.inputs[0].shape))
        return math.sqrt(float(rows.max()) * float(self.transposed(torch.ones_like(rows)).max()))


@dataclass(eq=False)
class Scale(Affine):
    weight: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return x * self.weight

    def transposed(self, y: Tensor) -> Tensor:
        return y * self.weight

    def absolute(self, x: Tensor) -> Tensor:
        return x * self.weight.abs()

    @property
    def terms(self) -> int:
        return 1

    @cached_property
    def norm(self) -> float:
        return float(self.weight.abs().max())


@dataclass(eq=False)
class Dense(Affine):
    weight: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return x @ self.weight.T

    def absolute(self, x: Tensor) -> Tensor:
        return x @ self.weight.abs().T

    def transposed(self, y: Tensor) -> Tensor:
        return y @ self.weight

    @property
    def terms(self) -> int:
        return self.weight.shape[1]

    @cached_property
    def norm(self) -> float:
        return largest_singular_value(self.weight)


@dataclass(eq=False)
class Conv(Affine):
    weight: Tensor
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    def _with(self, weight: Tensor, x: Tensor) -> Tensor:
        return F.conv2d(x[:, 0], weight, None, self.stride, self.padding, self.dilation, self.groups)[:, None]

    def linear(self, x: Tensor) -> Tensor:
        return self._with(self.weight, x)

    def absolute(self, x: Tensor) -> Tensor:
        return self._with(self.weight.abs(), x)

    def transposed(self, y: Tensor) -> Tensor:
        shape, how = (len(y), *self.inputs[0].shape[1:]), (self.stride, self.padding, self.dilation, self.groups)
        return conv2d_input(shape, self.weight, y[:, 0], *how)[:, None]

    @property
    def terms(self) -> int:
        return self.weight[0].numel()

    @cached_property
    def norm(self) -> float:
        sides = self.inputs[0].shape[2:], self.shape[2:]
        return conv_norm(self.weight, *sides, self.stride, self.padding, self.dilation, self.groups)


@dataclass(eq=False)
class Mixing(Affine):
    """A linear map without weights and with no negative coefficient, such as a reshape or an average."""

    function: Callable[[Tensor], Tensor]
    only_reshapes: bool

    def linear(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape) if self.only_reshapes else torch.vmap(self.function)(x.contiguous())

    absolute = linear

    def transposed(self, y: Tensor) -> Tensor:
        if self.only_reshapes:
            return y.reshape(len(y), *self.inputs[0].shape)
        return torch.func.vjp(self.linear, y.new_zeros(len(y), *self.inputs[0].shape))[1](y)[0]

    @property
    def terms(self) -> int:
        return 9 * math.ceil(self.inputs[0].size / self.size) * (not self.only_reshapes)


@dataclass(eq=False)
class Network:
    operations: list[Operation]
    """In the order in which they run. The first is the image, and the last gives the logits."""

    def values(self, images: Tensor) -> dict[Operation, Tensor]:
        found = {self.operations[0]: images[:, None]}
        for operation in self.operations[1:]:
            found[operation] = operation(*(found[each] for each in operation.inputs))
        return found

    @property
    def size(self) -> int:
        return sum(operation.size for operation in self.operations)
