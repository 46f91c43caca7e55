"""Theorem 2.2 of arXiv:2605.26929, with tight norms for convs and a bound for each pair of classes."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from muonbench.certifiers.base import Certifier
from muonbench.certifiers.operations import Affine, Nonlinear, Operation, rounding
from muonbench.certifiers.tracing import Traced
from muonbench.plugins import register_certifier
from muonbench.threats.norm import Norm

_NUMBERS_AT_ONCE = 2**24


def _stretch(operation: Operation) -> float:
    return operation.norm if isinstance(operation, Affine | Nonlinear) else 1.0


def _length(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values.flatten(1), dim=1)


@register_certifier("lipschitz")
class Lipschitz(Certifier):
    """The product of the layers' norms bounds how far the logits move. It suits networks that were trained for it."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.traced = Traced(model, images)
        self.operations = self.traced.network.operations
        # The last affine layers count as one matrix, whose rows give each pair of classes a bound of its own.
        self.features = self.operations[-1]
        self.rows = torch.eye(self.features.size, device=images.device).view(-1, *self.features.shape)
        self.tail: dict[Operation, float] = {}
        """For each of those layers, the most that a change of its output moves the lead of one class over another."""
        while isinstance(last := self.features, Affine) and len(self.rows) * last.inputs[0].size <= _NUMBERS_AT_ONCE:
            self.tail[last] = 2 * float(_length(self.rows).max())
            self.features, self.rows = last.inputs[0], last.transposed(self.rows)
        self.rows = self.rows.flatten(1)

    @cached_property
    def constants(self) -> dict[Operation, float]:
        """Of each value, in L2. A residual block gets 1 + ‖F‖."""
        found = {self.operations[0]: 1.0}
        for operation in self.operations[1:]:
            found[operation] = _stretch(operation) * sum(found[each] for each in operation.inputs)
        return found

    @property
    def bound(self) -> float:
        """On the Lipschitz constant of the logits, in L2."""
        return self.constants[self.features] * float(torch.linalg.matrix_norm(self.rows.cpu().double(), 2))

    def _rounding(self, values: dict[Operation, Tensor], length: float) -> dict[Operation, tuple[Tensor, Tensor]]:
        """For each value, in L2 and anywhere within `length` of the image: its own rounding error, and its total."""
        found = {self.operations[0]: (torch.zeros_like(_length(values[self.operations[0]])),) * 2}
        for operation in self.operations[1:]:
            reach = sum(_length(values[each]) + self.constants[each] * length for each in operation.inputs)
            size, terms = _stretch(operation) * reach + _length(values[operation]), 1
            if isinstance(operation, Affine):
                size, terms = size + operation.bias_size.expand(operation.shape).norm(), operation.terms
            own = rounding(terms) * size
            found[operation] = own, own + _stretch(operation) * sum(found[each][1] for each in operation.inputs)
        return found  # type: ignore[return-value]

    def _radii(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> Tensor:
        values, stretch = self.traced.network.values(images), norm.l2_bound(images[0].numel())
        logits, errors = values[self.operations[-1]].flatten(1), self._rounding(values, radius * stretch)
        gaps = torch.cdist(self.rows[labels], self.rows, compute_mode="donot_use_mm_for_euclid_dist")
        slopes = gaps * (self.constants[self.features] * stretch)
        if self.features is self.operations[0]:  # The model is linear.
            slopes = torch.stack([norm.dual_size(self.rows - row) for row in self.rows[labels]])
        lost = gaps * errors[self.features][1][:, None]
        lost = lost + sum(factor * errors[operation][0][:, None] for operation, factor in self.tail.items())
        leads = logits.gather(1, labels[:, None]) - logits - lost
        radii = (leads / (slopes * (1 + rounding(self.rows.shape[1])))).nan_to_num(0.0, math.inf, 0.0)
        return radii.scatter(1, labels[:, None], math.inf).amin(1).clamp_min(0) * self.traced.agrees(images, values)

    def radii(self, images: Tensor, labels: Tensor, norm: Norm, radius: float = 0.0) -> Tensor:
        """Within these, no image changes its class. Rounding is allowed for out to `radius`."""
        count = max(1, _NUMBERS_AT_ONCE // self.traced.network.size)
        parts = zip(images.split(count), labels.split(count), strict=True)
        return torch.cat([self._radii(own, classes, norm, radius) for own, classes in parts])

    def certify(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> Tensor:
        return self.radii(images, labels, norm, radius) > radius
