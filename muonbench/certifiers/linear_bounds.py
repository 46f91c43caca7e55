"""CROWN (Zhang et al., arXiv:1811.00866): each activation lies between two lines, so each logit between two planes.

Intervals say which activations can bend within the ball. Only those get the costly bounds of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from muonbench.certifiers.base import WHOLE, NotAvailable, Scope, treats_pixels_alike
from muonbench.certifiers.nonlinear import Lines, MaxPool, Relaxable
from muonbench.certifiers.operations import Affine, Concatenation, Dense, Operation, Sum, rounding
from muonbench.certifiers.rows import Rows, unit_rows
from muonbench.certifiers.tracing import Traced, TracingCertifier
from muonbench.plugins import register_certifier
from muonbench.threats.l2 import L2
from muonbench.threats.norm import Norm

MOST_WORK = 2e11
"""The most multiply-adds for one image, if every activation needs a bound. They take a core some tens of seconds."""
_WORK_OF_A_VISIT = 20
"""Going over one coefficient, outside a product of matrices, takes about as long as so many multiply-adds."""
_NUMBERS_AT_ONCE = 2**20
"""The most coefficients in one tensor. It bounds the memory, and keeps the work in the processor's cache."""
_HOPELESS = 0.25
"""An image is given up when the bound, with the later activations still held linear, is this many clean margins
under 0."""
_NEAREST_RIVALS = 9
"""That is tested on so many classes."""


@dataclass
class _Cost:
    """What one row takes on its way back to the image."""

    work: int = 0
    width: int = 1

    def count(self, rows: Rows, terms: int = 0, taps: int = 1) -> None:
        numbers = rows.coefficients.shape[1] * taps
        self.work += numbers * (terms + _WORK_OF_A_VISIT)
        self.width = max(self.width, numbers)

    @property
    def rows_at_once(self) -> int:
        return max(1, _NUMBERS_AT_ONCE // self.width)


def _by_tap(lines: Lines, rows: Rows) -> Tensor:
    coefficients = rows.coefficients[:, :, None]
    shares = coefficients.clamp_max(0) * rows.beside(lines.upper - lines.lower)
    return shares.addcmul_(coefficients, rows.beside(lines.lower))


class _Relaxation:
    """The network around one image, with lines in the place of its activations. At first they are the tangents."""

    def __init__(self, traced: Traced, image: Tensor, norm: Norm) -> None:
        self.operations = traced.network.operations
        self.norm = norm
        self.values = {operation: value[0] for operation, value in traced.network.values(image).items()}
        self.lines: dict[Operation, Lines] = {}
        for operation in self.operations:
            if isinstance(operation, Relaxable):
                value = self.values[operation.inputs[0]]
                self.lines[operation] = operation.lines(value, value)
        self.errors: dict[Operation, Tensor] = {}
        """What float32 may add to each value, or take from it."""

    def _step(self, operation: Operation, rows: Rows, constants: Tensor) -> list[Rows]:
        """The rows for each input of `operation`. What does not depend on those inputs goes into `constants`."""
        coefficients = rows.coefficients
        if operation in self.errors:
            constants -= rows.dot(coefficients.abs(), self.errors[operation])
        if isinstance(operation, Affine):
            constants += rows.dot(coefficients, operation.bias)
            return [rows.before(operation)]
        if isinstance(operation, Sum):
            return [rows, rows]
        if isinstance(operation, Concatenation):
            return [Rows(part) for part in rows.full().coefficients.split([x.size for x in operation.inputs], 1)]
        # A positive coefficient takes the lower line, and a negative one the upper.
        lines = self.lines[operation]
        negative = coefficients.clamp_max(0)
        constants += rows.dot(negative, lines.upper_offset)
        if lines.lower_offset is not None:
            constants += rows.dot(coefficients.clamp_min(0), lines.lower_offset)
        if isinstance(operation, MaxPool):
            return [rows.before_pool(operation, partial(_by_tap, lines))]
        slopes = negative.mul_(rows.beside(lines.upper - lines.lower)).addcmul_(coefficients, rows.beside(lines.lower))
        return [rows.with_coefficients(slopes)]

    def planes(self, start: Operation, rows: Rows, cost: _Cost | None = None) -> tuple[Rows, Tensor]:
        """Linear functions of the image and their constants, which lie under `rows` of the value of `start`."""
        cost = cost or _Cost()
        waiting = {start: rows}
        constants = rows.coefficients.new_zeros(len(rows.coefficients))
        for operation in reversed(self.operations[1:]):
            if operation not in waiting:
                continue
            rows = waiting.pop(operation)
            terms = operation.terms if isinstance(operation, Affine) else 0
            cost.count(rows, terms, operation.taps if isinstance(operation, MaxPool) else 1)
            for source, earlier in zip(operation.inputs, self._step(operation, rows, constants), strict=True):
                waiting[source] = waiting[source] + earlier if source in waiting else earlier
        rows = waiting[self.operations[0]]
        rows = rows if treats_pixels_alike(self.norm) else rows.full()
        cost.count(rows)
        return rows, constants

    def leads(self, label: int, rivals: Tensor, cost: _Cost | None = None) -> tuple[Rows, Tensor]:
        """The planes under the true class's lead over each rival."""
        last = self.operations[-1]
        if isinstance(last, Dense) and last.is_one_matrix:  # No row as long as the list of classes is needed.
            rows, constants = self.planes(last.inputs[0], Rows(last.weight[label] - last.weight[rivals]), cost)
            errors = self.errors.get(last, torch.zeros_like(last.bias))
            return rows, constants + (last.bias[label] - last.bias[rivals]) - (errors[label] + errors[rivals])
        signs = torch.full((len(rivals),), -1.0, device=rivals.device)
        coefficients = unit_rows(last, rivals, signs).full().coefficients
        coefficients[:, label] = 1.0
        return self.planes(last, Rows(coefficients), cost)


class _Plan:
    """What is the same for every image under one norm. Raises `NotAvailable` if the work would be too much."""

    def __init__(self, traced: Traced, image: Tensor, norm: Norm) -> None:
        self._relaxation = _Relaxation(traced, image, norm)
        self._device = image.device
        self._work = 0
        self._slopes: dict[Operation, Tensor] = {}
        operations = traced.network.operations
        self.lead_cost = _Cost()
        self._relaxation.leads(0, torch.ones(1, dtype=torch.long, device=image.device), self.lead_cost)
        self._spend(self.lead_cost.work * operations[-1].size)
        self.costs: dict[Operation, _Cost] = {}
        for start in dict.fromkeys(each.inputs[0] for each in operations if isinstance(each, Relaxable)):
            self.costs[start] = _Cost()
            # Two rows that lie far apart show whether windows keep in step.
            self._planes(start, torch.tensor([0, start.size - 1], device=image.device), self.costs[start])
            self._spend(self.costs[start].work * start.size)

    def _planes(self, start: Operation, places: Tensor, cost: _Cost | None = None) -> Rows:
        rows = unit_rows(start, places, torch.ones(len(places), device=self._device))
        return self._relaxation.planes(start, rows, cost)[0]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise NotAvailable(f"the network is too large: over {MOST_WORK:.0e} operations an image")

    def slopes(self, first_layer: Operation) -> Tensor:
        """How far each output of a layer that is linear in the image can move in the unit ball."""
        if first_layer not in self._slopes:
            found = torch.empty(first_layer.size, device=self._device)
            for places in torch.arange(len(found), device=self._device).split(self.costs[first_layer].rows_at_once):
                found[places] = self._relaxation.norm.dual_size(self._planes(first_layer, places).coefficients)
            self._slopes[first_layer] = found
        return self._slopes[first_layer]


class _Proof(_Relaxation):
    """Goes through the network once, and puts lines that hold in the whole ball in the place of each tangent."""

    def __init__(
        self, traced: Traced, plan: _Plan, image: Tensor, label: int, norm: Norm, radius: float, scope: Scope = WHOLE
    ) -> None:
        super().__init__(traced, image, norm)
        self.traced = traced
        self.plan = plan
        self.label = label
        self.radius = radius
        self.x = self.values[self.operations[0]]
        reach: Tensor | float = radius * (1.0 if treats_pixels_alike(norm) else norm.l2_bound(len(self.x)))
        self.rivals = None if scope.rivals is None else scope.rivals[0]
        self.mask = None if scope.mask is None else scope.mask[0].to(self.x)
        if self.mask is not None:
            reach = reach * self.mask
        self.intervals = {self.operations[0]: ((self.x - reach).clamp_min(0), (self.x + reach).clamp_max(1))}

    def _least(self, rows: Rows) -> Tensor:
        """A lower bound on each linear function of the image, from the ball alone or from each pixel's interval."""
        low, high = self.intervals[self.operations[0]]
        coefficients = rows.coefficients
        free = coefficients if self.mask is None else coefficients * rows.beside(self.mask)
        by_ball = rows.dot(coefficients, self.x) - self.radius * self.norm.dual_size(free)
        by_box = rows.dot(coefficients, (low + high) / 2) - rows.dot(coefficients.abs(), (high - low) / 2)
        return by_ball.maximum(by_box)

    def _leads_exceed(self, rivals: Tensor, level: float) -> bool:
        for part in rivals.split(self.plan.lead_cost.rows_at_once) if len(rivals) else ():
            rows, constants = self.leads(self.label, part)
            # The exact least value over ball ∩ box costs a sort, so only the rows that are in doubt get it.
            in_doubt = ~(constants + self._least(rows) > level)
            if in_doubt.any():
                slopes = rows.coefficients[in_doubt]
                free = slopes if self.mask is None else slopes * self.mask
                least = slopes @ self.x - self.norm.most_gain(self.x.expand_as(slopes), -free, self.radius)
                if not (constants[in_doubt] + least > level).all():
                    return False
        return True

    def _enclose(self, operation: Operation) -> None:
        """Finds the interval of each output by interval arithmetic."""
        lows, highs = zip(*(self.intervals[source] for source in operation.inputs), strict=True)
        low, high = lows[0], highs[0]
        if isinstance(operation, Affine):
            error = self.errors[operation] = operation.error(high.maximum(-low)[None])[0]
            centre = operation((low + high)[None] / 2)[0]
            width = operation.absolute((high - low)[None] / 2)[0] + 2 * error
            self.intervals[operation] = centre - width, centre + width
        elif isinstance(operation, Sum):
            error = self.errors[operation] = rounding(1) * (high.maximum(-low) + highs[1].maximum(-lows[1]))
            self.intervals[operation] = low + lows[1] - error, high + highs[1] + error
        elif isinstance(operation, Relaxable):
            self.intervals[operation] = operation.interval(low, high)
        else:
            self.intervals[operation] = torch.cat(lows), torch.cat(highs)

    def _undecided(self, activation: Relaxable, low: Tensor, high: Tensor) -> Iterator[Tensor]:
        places = activation.undecided(low, high).nonzero()[:, 0]
        if len(places):
            yield from places.split(self.plan.costs[activation.inputs[0]].rows_at_once)

    def _tighten(self, activation: Relaxable) -> None:
        """Narrows the intervals of the activation's inputs, where that can help."""
        source = activation.inputs[0]
        if source is self.operations[0]:  # The intervals of the pixels are exact.
            return
        low, high = (end.clone() for end in self.intervals[source])
        if isinstance(source, Affine) and source.inputs == self.operations[:1]:
            width = self.radius * self.plan.slopes(source) + 2 * self.errors[source]
            low = low.maximum(self.values[source] - width)
            high = high.minimum(self.values[source] + width)
        else:
            # One bound settles a ReLU that keeps its sign, so the side nearer to 0 goes first.
            nearer = torch.where(self.values[source] > 0, 1.0, -1.0)
            for all_signs in (nearer, -nearer):
                for places in self._undecided(activation, low, high):
                    signs = all_signs[places]
                    rows, constants = self.planes(source, unit_rows(source, places, signs))
                    found = constants + self._least(rows)
                    low[places] = torch.where(signs > 0, low[places].maximum(found), low[places])
                    high[places] = torch.where(signs < 0, high[places].minimum(-found), high[places])
        self.intervals[source] = low, high

    def holds(self) -> bool:
        logits = self.values[self.operations[-1]]
        is_rival = ~self.traced.masked if self.rivals is None else self.rivals & ~self.traced.masked
        is_rival[self.label] = False
        rivals = is_rival.nonzero()[:, 0]
        rivals = rivals[logits[rivals].argsort(descending=True)]
        margin = float(logits[self.label] - logits[rivals[0]]) if len(rivals) else 0.0
        for operation in self.operations[1:]:
            if isinstance(operation, Relaxable):
                if not self._leads_exceed(rivals[:_NEAREST_RIVALS], -_HOPELESS * margin):
                    return False
                self._tighten(operation)
                self.lines[operation] = operation.lines(*self.intervals[operation.inputs[0]])
            self._enclose(operation)
        if not torch.cat([end for ends in self.intervals.values() for end in ends]).isfinite().all():
            return False
        return self._leads_exceed(rivals, self.traced.least_lead)


@register_certifier("linear-bounds")
class LinearBounds(TracingCertifier):
    """CROWN, for small networks with convs, BatchNorm, pooling, residual sums and common activations."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__(model, images)
        for operation in self.operations[1:]:
            if not isinstance(operation, Affine | Relaxable | Sum | Concatenation):
                raise NotAvailable(f"no bound is known for {operation.name}")
        self._plans: dict[type[Norm], _Plan] = {}
        self._plan(images[:1], L2())

    def _plan(self, image: Tensor, norm: Norm) -> _Plan:
        if type(norm) not in self._plans:
            self._plans[type(norm)] = _Plan(self.traced, image, norm)
        return self._plans[type(norm)]

    def prove(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope = WHOLE) -> Tensor:
        plan = self._plan(images[:1], norm)
        proofs = []
        for index, label in enumerate(labels.tolist()):
            row = slice(index, index + 1)
            proofs.append(_Proof(self.traced, plan, images[row], label, norm, radius, scope.part(row)).holds())
        return torch.tensor(proofs, device=images.device)
