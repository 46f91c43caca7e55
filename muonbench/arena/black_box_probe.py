"""A first look at a model that gives no gradients, in as few queries as will do."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.probe import Probed
from muonbench.findings import Findings
from muonbench.formats.criterion import Criterion
from muonbench.models.adapter import adapt, require_finite
from muonbench.runtime.device import Runtime

_IMAGES = 6
_ROUNDING = 0.01
"""A share of the range of an image's scores. It is more than another place in another batch changes them."""
_SUM_TOLERANCE = 0.05
"""Probabilities that were rounded to eight bits add up to nearly the same sum."""
_LOWEST_ZERO_POINT = -128
_MASKED = -1e30
"""The adapter puts the lowest float in the place of −∞."""


def _are_probabilities(scores: Tensor) -> bool:
    """On any scale, such as percent or 0 to 255."""
    sums = scores.sum(1)
    return bool((scores >= 0).all() and sums.min() > 0 and sums.max() <= (1 + _SUM_TOLERANCE) * sums.min())


def _as_the_search_reads(model: AttackedModel, scores: Tensor) -> AttackedModel:
    """Probabilities also come as logarithms with −∞ for 0, and with a zero point, as from an int8 output."""
    if _are_probabilities(scores):
        return replace(model, probabilities=True)
    lowest = float(scores.min())
    if lowest < _MASKED and _are_probabilities(scores.exp()):
        return replace(model, probabilities=True, stand_in=lambda images: model.model(images).exp())
    if lowest >= _LOWEST_ZERO_POINT and (scores == lowest).sum() > len(scores) and _are_probabilities(scores - lowest):
        return replace(model, probabilities=True, stand_in=lambda images: model.model(images) - lowest)
    return replace(model, masks_classes=lowest < _MASKED)


def probe_black_box(
    network: nn.Module, images: Tensor, device: torch.device, batch_size: int, criterion: Criterion
) -> Probed:
    adapter, classes = adapt(network, images[:1])
    criterion.require_outputs(classes)
    shape = (images.shape[1], images.shape[2], images.shape[3])
    model = AttackedModel(adapter, shape, Runtime(device), batch_size, criterion=criterion, usable_gradients=False)
    x = images[:_IMAGES].flatten(1)
    scores = require_finite(model.true_logits(x))
    again = torch.cat([model.true_logits(part) for part in x.flip(0).split(_IMAGES // 2 + 1)]).flip(0)
    findings = Findings()
    if adapter.convention.single_output:
        findings.note(f"The model has one output, which was read as the {adapter.convention.single_output} of class 1.")
    spans = scores.amax(1) - scores.clamp_min(-1e4).amin(1)
    if ((again - scores).abs() > _ROUNDING * spans.clamp_min(0).median()).any():
        findings.warn(
            "randomised",
            "The model gave two answers to one input: it is randomised, keeps state, or looks at the other images of"
            " its batch. The figures are not to be trusted, and the model is not ranked.",
        )
    return Probed(_as_the_search_reads(model, scores), classes, findings)
