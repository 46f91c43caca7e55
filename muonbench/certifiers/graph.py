"""The operations that a model has run so far, and which of their outputs each element of a tensor holds.

Every output of every operation has a number. A tensor is described by a tensor of such numbers, so whatever only
moves elements around, from a view to a `cat`, is followed by doing the same to the numbers.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.operations import Concatenation, Operation, Selection

_MIXED = "the model does not keep the images of a batch apart"


@dataclass
class Tracked:
    """A tensor that depends on the image."""

    numbers: Tensor
    """On the CPU. 0 marks a constant, and a negative number the result of an operation that has no bound."""
    data: Tensor
    """What the tensor held in this run. Only its constants are used."""

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Tracked":
        return Tracked(rearrange(self.numbers), rearrange(self.data))


class Graph:
    """The model may need a batch of several images. Each operation stands for what happens to every one of them."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.batch = batch
        self.device = device
        self.operations: list[Operation] = []
        self._starts = [1]
        self._reasons: list[str] = []

    def add(self, operation: Operation) -> Operation:
        self.operations.append(operation)
        self._starts.append(self._starts[-1] + operation.size)
        return operation

    def numbered(self, operation: Operation) -> Tensor:
        """Adds `operation`, and returns the numbers of its outputs, with a row for each image."""
        start = self._starts[-1]
        self.add(operation)
        return self.batch * torch.arange(start, start + operation.size) + torch.arange(self.batch)[:, None]

    def unknown(self, reason: str) -> Tensor:
        """A number for outputs that have no bound. They do no harm unless the logits depend on them."""
        self._reasons.append(reason)
        return torch.tensor(-len(self._reasons))

    def require_known(self, value: Tracked) -> None:
        unknown = value.numbers[value.numbers < 0]
        if len(unknown):
            raise NotAvailable(self._reasons[-int(unknown.max()) - 1])

    def per_image(self, count: int) -> int:
        if count % self.batch:
            raise NotAvailable(_MIXED)
        return count // self.batch

    def weight(self, constant: Any) -> Tensor:
        """A copy in float32, which later writes to the original do not reach."""
        return torch.as_tensor(constant).detach().to(torch.float32, copy=True).to(self.device)

    def constant(self, constant: Any, shape: Sequence[int]) -> Tensor:
        """`constant` broadcast to `shape`, as one flat row that holds for every image."""
        full = self.weight(constant).expand(tuple(shape))
        rows = full.reshape(self.batch, self.per_image(full.numel()))
        if self.batch > 1 and not (rows == rows[0]).all():
            raise NotAvailable(_MIXED)
        return rows[0].contiguous()

    def read(self, value: Tracked, run: int = 1) -> Operation:
        """The operation whose outputs are the elements of `value`, in order. Its reader takes them in runs of `run`."""
        self.require_known(value)
        self.per_image(value.numbers.numel() // run)
        numbers = value.numbers.reshape(self.batch, -1)
        places = numbers[0] // self.batch
        is_constant = places == 0
        expected = (self.batch * places + torch.arange(self.batch)[:, None]).masked_fill(is_constant, 0)
        if not torch.equal(numbers, expected):
            raise NotAvailable(_MIXED)
        if is_constant.all():
            raise NotAvailable("the model's logits do not depend on the image")
        source, index = self._source(places[~is_constant])
        if not is_constant.any() and torch.equal(index, torch.arange(source.size)):
            return source
        index = torch.zeros_like(places).masked_scatter(~is_constant, index)
        bias = self.constant(value.data.masked_fill((value.numbers != 0).to(value.data.device), 0), value.shape)
        weight = self.weight(~is_constant)
        selection = Selection(
            "selection", [source], len(index), weight, index.to(self.device), bias=bias, bias_size=bias.abs()
        )
        return self.add(selection)

    def _source(self, places: Tensor) -> tuple[Operation, Tensor]:
        """One operation that has all these outputs, and the index of each in it."""
        first = bisect_right(self._starts, int(places.min())) - 1
        if int(places.max()) < self._starts[first + 1]:
            return self.operations[first], places - self._starts[first]
        starts = torch.tensor(self._starts)
        owners = torch.bucketize(places, starts, right=True) - 1
        used, part_of_each = owners.unique(return_inverse=True)
        parts = [self.operations[owner] for owner in used.tolist()]
        sizes = torch.tensor([part.size for part in parts])
        index = places - starts[owners] + (sizes.cumsum(0) - sizes)[part_of_each]
        return self.add(Concatenation("cat", parts, int(sizes.sum()))), index
