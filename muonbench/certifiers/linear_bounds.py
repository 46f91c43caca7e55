"""CROWN (Zhang et al., arXiv:1811.00866): each ReLU lies between two lines, so each logit lies between two planes.

Intervals say which ReLUs can switch within the ball. Only those get the costly bounds of their own.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.certifiers.base import Certifier, NotAvailable
from muonbench.certifiers.operations import Affine, Nonlinear, Operation, Sum, rounding
from muonbench.certifiers.tracing import Traced
from muonbench.plugins import register_certifier
from muonbench.threats.norm import Norm

MOST_WORK = 1e11
"""ReLUs × the multiply-adds before each. At this, one image takes up to ten seconds on a core."""
_NUMBERS_AT_ONCE = 2**20
"""In one tensor of coefficients. It bounds the memory, and keeps the work in the processor's cache."""
_HOPELESS = 0.25
"""An image is given up when the bound, with the later ReLUs still held fixed, is this many clean margins under 0."""


class _Lines(NamedTuple):
    """lower × z ≤ relu(z) ≤ upper × z + offset."""

    lower: Tensor
    upper: Tensor
    offset: Tensor


def _lines(low: Tensor, high: Tensor) -> _Lines:
    low, high = low.clamp_max(0), high.clamp_min(0)
    upper = high / (high - low).clamp_min(1e-30)
    return _Lines((high > -low).to(low), upper, -low * upper)


def _rows(count: int, places: Tensor, signs: Tensor | float = 1.0) -> Tensor:
    return torch.zeros(len(places), count, device=places.device).scatter_(1, places[:, None], 1.0) * signs


class _Bounds:
    """Of one image."""

    def __init__(
        self, certifier: "LinearBounds", values: dict[Operation, Tensor], label: int, norm: Norm, radius: float
    ) -> None:
        self.certifier, self.values, self.label, self.norm, self.radius = certifier, values, label, norm, radius
        self.operations = certifier.operations
        self.x, reach = values[self.operations[0]], radius * certifier.slopes(self.operations[0], type(norm))
        self.intervals = {self.operations[0]: ((self.x - reach).clamp_min(0), (self.x + reach).clamp_max(1))}
        self.errors: dict[Operation, Tensor] = {}
        """What float32 may add to each value, or take from it."""
        relus = (each for each in self.operations if isinstance(each, Nonlinear))
        self.lines = {relu: _lines(*[values[relu.inputs[0]]] * 2) for relu in relus}

    def _least(self, rows: Tensor) -> Tensor:
        """A lower bound on each row · image, from the ball alone or from each pixel's own interval."""
        low, high = (each.flatten() for each in self.intervals[self.operations[0]])
        by_ball = rows @ self.x.flatten() - self.radius * self.norm.dual_size(rows)
        return by_ball.maximum(rows @ ((low + high) / 2) - rows.abs_() @ ((high - low) / 2))

    def _least_exactly(self, rows: Tensor) -> Tensor:
        return rows @ self.x.flatten() - self.norm.most_gain(self.x.flatten(1).expand_as(rows), -rows, self.radius)

    def lower_bounds(self, start: Operation, rows: Tensor, least: Callable[[Tensor], Tensor]) -> Tensor:
        """On each of `rows` · the value of `start`. The rows go back through the network to the image."""
        waiting, total = {start: rows.view(-1, *start.shape)}, rows.new_zeros(len(rows))
        for operation in reversed(self.operations[1:]):
            if (own := waiting.pop(operation, None)) is None:
                continue
            if operation in self.errors:
                total -= own.flatten(1).abs() @ self.errors[operation].flatten()
            if isinstance(operation, Affine):
                total += own.flatten(1) @ operation.bias.expand(operation.shape).flatten()
                own = operation.transposed(own)
            elif isinstance(operation, Nonlinear):
                (lower, upper, offset), negative = self.lines[operation], own.clamp_max(0)
                total += negative.flatten(1) @ offset.flatten()
                own = negative.mul_(upper - lower).addcmul_(own, lower)
            for source in operation.inputs:
                waiting[source] = waiting[source] + own if source in waiting else own
        return total + least(waiting[self.operations[0]].reshape(len(rows), -1).clone())

    def _leads(self, least: Callable[[Tensor], Tensor]) -> Tensor:
        """Lower bounds on the true class's lead over each other class."""
        last = self.operations[-1]
        others = torch.tensor([each for each in range(last.size) if each != self.label], device=self.x.device)
        rows = _rows(last.size, others, -1.0).index_fill_(1, others.new_tensor([self.label]), 1.0)
        return torch.cat([self.lower_bounds(last, part, least) for part in rows.split(self.certifier.rows_at_once)])

    def _enclose(self, operation: Operation) -> None:
        """By interval arithmetic."""
        low, high = self.intervals[operation.inputs[0]]
        if isinstance(operation, Affine):
            size = operation.absolute(high.maximum(-low)) + operation.bias_size
            error = self.errors[operation] = rounding(operation.terms) * size
            centre, width = operation((low + high) / 2), operation.absolute((high - low) / 2) + 2 * error
            low, high = centre - width, centre + width
        elif isinstance(operation, Sum):
            more_low, more_high = self.intervals[operation.inputs[1]]
            error = self.errors[operation] = rounding(1) * (high.maximum(-low) + more_high.maximum(-more_low))
            low, high = low + more_low - error, high + more_high + error
        else:
            low, high = low.relu(), high.relu()
        self.intervals[operation] = low, high

    def _tighten(self, operation: Operation) -> None:
        """Where the interval of a ReLU's input has 0 inside."""
        low, high = (each.flatten().clone() for each in self.intervals[operation])
        if operation.inputs == self.operations[:1] and operation in self.errors:
            # The first layer's rows are the same for every image.
            width = self.radius * self.certifier.slopes(operation, type(self.norm)) + 2 * self.errors[operation]
            low = low.maximum((self.values[operation] - width).flatten())
            high = high.minimum((self.values[operation] + width).flatten())
        else:
            # One bound settles a ReLU that keeps its sign, so the side nearer to 0 goes first.
            nearer = torch.where(self.values[operation].flatten() > 0, 1.0, -1.0)
            for signs in (nearer, -nearer):
                unstable = ((low < 0) & (high > 0)).nonzero()[:, 0]
                for places in unstable.split(self.certifier.rows_at_once) if len(unstable) else ():
                    found = self.lower_bounds(operation, _rows(len(low), places, signs[places, None]), self._least)
                    low[places] = torch.where(signs[places] > 0, low[places].maximum(found), low[places])
                    high[places] = torch.where(signs[places] < 0, high[places].minimum(-found), high[places])
        self.intervals[operation] = low.view(1, *operation.shape), high.view(1, *operation.shape)

    def holds(self) -> bool:
        logits = self.values[self.operations[-1]].flatten()
        floor = -_HOPELESS * (logits[self.label] - logits.topk(2).values[1])
        for operation in self.operations[1:]:
            if isinstance(operation, Nonlinear):
                if self._leads(self._least_exactly).min() < floor:
                    return False
                self._tighten(operation.inputs[0])
                self.lines[operation] = _lines(*self.intervals[operation.inputs[0]])
            self._enclose(operation)
        return bool(self._leads(self._least_exactly).min() > 0)


@register_certifier("linear-bounds")
class LinearBounds(Certifier):
    """CROWN, for small ReLU networks with convs, BatchNorm and residual sums."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.traced = Traced(model, images)
        self.operations, self.device = self.traced.network.operations, images.device
        before, work = 0, 0
        for operation in self.operations:
            if isinstance(operation, Nonlinear) and operation.name != "relu":
                raise NotAvailable(f"no bound is known for {operation.name}")
            before += operation.size * (1 + getattr(operation, "terms", 0))
            work += before * operation.size if isinstance(operation, Nonlinear) else 0
        if work > MOST_WORK:
            raise NotAvailable(f"the network is too large: {work:.0e} operations an image, over {MOST_WORK:.0e}")
        self.rows_at_once = max(1, _NUMBERS_AT_ONCE // max(operation.size for operation in self.operations))
        self.slopes = cache(self._slopes)

    def _slopes(self, operation: Operation, norm: Callable[[], Norm]) -> Tensor:
        """How far each value of the image, or of the first layer, can move in the unit ball."""
        places = torch.arange(operation.size, device=self.device).split(self.rows_at_once)
        rows = (_rows(operation.size, part).view(-1, *operation.shape) for part in places)
        rows = (operation.transposed(part) for part in rows) if isinstance(operation, Affine) else rows
        return torch.cat([norm().dual_size(part.flatten(1)) for part in rows]).view(operation.shape)

    def certify(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> Tensor:
        def holds(image: Tensor, label: int) -> bool:
            values = self.traced.network.values(image)
            return bool(self.traced.agrees(image, values)) and _Bounds(self, values, label, norm, radius).holds()

        return torch.tensor([*map(holds, images.split(1), labels.tolist())], device=images.device)
