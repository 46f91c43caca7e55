"""Theorem 2.2 of arXiv:2605.26929, with tight norms for convs and a bound for each pair of classes."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.certifiers.base import WHOLE, Scope, treats_pixels_alike
from muonbench.certifiers.conv_norm import matrix_norm
from muonbench.certifiers.nonlinear import Activation
from muonbench.certifiers.operations import Affine, Dense, Operation, rounding
from muonbench.certifiers.tracing import TracingCertifier
from muonbench.plugins import register_certifier
from muonbench.threats.norm import Norm

_LARGEST_MATRIX = 2**24
"""The most numbers in a matrix that is made here, and is not one of the model's weights."""


class _Error(NamedTuple):
    """How far float32 may move a value, in L2, for each image."""

    added: Tensor
    """By the operation that makes the value."""
    total: Tensor


def _length(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=1)


@register_certifier("lipschitz")
class Lipschitz(TracingCertifier):
    """The product of the layers' norms bounds how far the logits move. It suits networks that were trained for it."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__(model, images)
        # The last affine layers count as one matrix, whose rows give each pair of classes a bound of its own.
        self.features = self.operations[-1]
        self.rows: Tensor | None = None
        """That matrix, from `features` to the logits. None stands for the identity."""
        self.tail: dict[Operation, float] = {}
        """For each of those layers, the most that a change of its output moves the lead of one class over another."""
        while isinstance(layer := self.features, Affine) and (rows := self._rows_through(layer)) is not None:
            self.tail[layer] = 2.0 if self.rows is None else 2 * float(_length(self.rows).max())
            self.features = layer.inputs[0]
            self.rows = rows

    def _rows_through(self, layer: Affine) -> Tensor | None:
        """The matrix with `layer` in it too, unless that is too large."""
        if self.rows is None and isinstance(layer, Dense) and layer.is_one_matrix:
            return layer.weight
        if self.operations[-1].size * max(layer.size, layer.inputs[0].size) > _LARGEST_MATRIX:
            return None
        return layer.transposed(torch.eye(layer.size, device=layer.bias.device) if self.rows is None else self.rows)

    @cached_property
    def constants(self) -> dict[Operation, float]:
        """The Lipschitz constant of each value, in L2. A residual block gets 1 + ‖F‖."""
        found = {self.operations[0]: 1.0}
        for operation in self.operations[1:]:
            found[operation] = operation.stretched(*(found[source] for source in operation.inputs))
        return found

    @property
    def bound(self) -> float:
        """An upper bound on the Lipschitz constant of the logits, in L2."""
        return self.constants[self.features] * (1.0 if self.rows is None else matrix_norm(self.rows))

    def _errors(self, values: dict[Operation, Tensor], reach: float) -> dict[Operation, _Error]:
        """These bounds hold anywhere within the L2 distance `reach` of each image."""
        lengths = {operation: _length(value) for operation, value in values.items()}
        nothing = torch.zeros_like(lengths[self.operations[0]])
        found = {self.operations[0]: _Error(nothing, nothing)}
        for operation in self.operations[1:]:
            inputs = (lengths[source] + self.constants[source] * reach for source in operation.inputs)
            size = operation.stretched(*inputs) + lengths[operation]
            if isinstance(operation, Affine):
                size = size + operation.bias_size.norm()
            if isinstance(operation, Activation):
                size = size + operation.hidden_size * math.sqrt(operation.size)
            added = rounding(operation.terms if isinstance(operation, Affine) else 1) * size
            carried = operation.stretched(*(found[source].total for source in operation.inputs))
            found[operation] = _Error(added, added + carried)
        return found

    def _gaps(self, labels: Tensor) -> Tensor:
        """(images, classes): how far each class's row lies from the true one's."""
        if self.rows is None:
            return torch.full((len(labels), self.features.size), math.sqrt(2), device=labels.device)
        return torch.cdist(self.rows[labels], self.rows, compute_mode="donot_use_mm_for_euclid_dist")

    def _radii(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope) -> Tensor:
        values = self.traced.network.values(images)
        stretch = norm.l2_bound(images[0].numel())
        errors = self._errors(values, radius * stretch)
        gaps = self._gaps(labels)
        slopes = gaps * (self.constants[self.features] * stretch)
        if scope.mask is not None and treats_pixels_alike(norm):
            stretches = gaps.new_tensor([norm.l2_bound(count) for count in scope.mask.sum(1).tolist()])
            slopes = gaps * (self.constants[self.features] * stretches[:, None])
        if self.rows is not None and self.features is self.operations[0]:  # The model is linear.
            masks = [1] * len(labels) if scope.mask is None else scope.mask
            pairs = zip(self.rows[labels], masks, strict=True)
            slopes = torch.stack([norm.dual_size((self.rows - row) * mask) for row, mask in pairs])
        lost = gaps * errors[self.features].total[:, None] + self.traced.least_lead
        lost = lost + sum(factor * errors[layer].added[:, None] for layer, factor in self.tail.items())
        logits = values[self.operations[-1]]
        leads = logits.gather(1, labels[:, None]) - logits - lost
        radii = (leads / (slopes * (1 + rounding(self.features.size)))).nan_to_num(0.0, math.inf, 0.0)
        if scope.rivals is not None:
            radii = radii.masked_fill(~scope.rivals, math.inf)
        return (
            radii.masked_fill(self.traced.masked, math.inf).scatter(1, labels[:, None], math.inf).amin(1).clamp_min(0)
        )

    def _all_radii(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope = WHOLE) -> Tensor:
        """Rounding is allowed for out to `radius`."""
        count = self.traced.images_at_once
        parts = (slice(start, start + count) for start in range(0, len(images), count))
        return torch.cat([self._radii(images[rows], labels[rows], norm, radius, scope.part(rows)) for rows in parts])

    def prove(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope = WHOLE) -> Tensor:
        return self._all_radii(images, labels, norm, radius, scope) > radius

    @torch.no_grad()
    def radii(self, images: Tensor, labels: Tensor, norm: Norm) -> Tensor:
        """Radii within which no image changes its class. The model is compared with its trace at their median."""
        radii = self._all_radii(images, labels, norm, 0.0).masked_fill(self.traced.masked[labels], 0.0)
        typical = float(radii.median().clamp(1e-6, 1.0))
        for part, part_labels in zip(images.split(32), labels.split(32), strict=True):
            self.traced.compare_in_ball(part, part_labels, norm, typical)
        return radii
