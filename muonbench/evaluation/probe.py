"""A first look at a model: what it returns, whether its gradients are usable, and how to search on it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.attacks.attacked_model import AttackedModel
from muonbench.attacks.losses import carlini_wagner, rivals
from muonbench.data.images import Images
from muonbench.findings import Findings
from muonbench.models.adapter import adapt, require_finite
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.runtime.memory import is_out_of_memory

PROBED = 16
_LARGEST_SPREAD, _USUAL_SPREAD = 30.0, 3.0
_BATCH_NOISE = 0.1
"""Of the logits' spread: more than another batch size can change by rounding, even in half precision."""


class Probed(NamedTuple):
    model: AttackedModel
    classes: int
    findings: Findings


def probed_images(images: Images, device: torch.device) -> Tensor:
    return images.take(torch.arange(min(PROBED, len(images)))).to(device)


def probe(network: nn.Module, images: Tensor, runtime: Runtime, batch_size: int) -> Probed:
    """Decide from a few `images` how to search on `network`, and what a reader of its record should know."""
    adapter, classes = adapt(network, images[:1])
    plain = AttackedModel(adapter, (images.shape[1], images.shape[2], images.shape[3]), runtime, batch_size)

    def examine() -> Probed:
        x, found = images.flatten(1), Findings()
        logits = require_finite(plain.true_logits(x)).float()
        model = plain
        if _is_deterministic(plain, x, logits, found) and not adapter.mutates_input:
            frozen = frozen_copy(adapter, images[: min(2, plain.batch_size)], subpixel=not runtime.compile)
            model = replace(model, stand_in=frozen)
        model = _with_usable_scale(model, logits, found)
        model = _with_usable_gradients(model, x, logits.argmax(1), found)
        if runtime.compile:
            model = replace(model, stand_in=torch.compile(model.stand_in or adapter, dynamic=True))
        usable = {"gradients", "saturated"}.isdisjoint(found.flags)
        return Probed(replace(model, usable_gradients=usable), classes, found)

    return plain.with_enough_memory(examine)


def _is_deterministic(model: AttackedModel, x: Tensor, logits: Tensor, found: Findings) -> bool:
    def changes(count: int, share: float) -> bool:
        """Whether the first `count` images get other logits in a second pass, by this share of their spread."""
        gap = (model.true_logits(x[:count]) - logits[:count]).abs().max()
        return bool(gap > share * logits.std(1).mean() + 1e-5 * logits.abs().max())

    if changes(len(x), 1e-4):
        found.warn(
            "randomised",
            "The model is randomised: it gave two answers to one input. These attacks assume that it is not, so the"
            " figures are not to be trusted and the model is not ranked.",
        )
    elif changes(1, _BATCH_NOISE):
        found.warn(
            "randomised",
            "The model's answer for an image depends on the rest of its batch, as BatchNorm's does in train mode. The"
            " figures are not to be trusted and the model is not ranked.",
        )
    return "randomised" not in found.flags


def _with_usable_scale(model: AttackedModel, logits: Tensor, found: Findings) -> AttackedModel:
    probabilities = bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-3).all())
    if probabilities:
        found.note("The model returns probabilities; the attacks worked on their logarithms.")
        if (rivals(logits, logits.argmax(1)).amax(1) < 1e-37).any():
            found.warn(
                "saturated",
                "The model's probabilities are saturated at 0 and 1, which hides its gradients: the figures may be"
                " too high. Return logits instead.",
            )
        logits = logits.clamp_min(1e-37).log()
    temperature, spread = 1.0, float(logits.std(1).mean())
    if spread > _LARGEST_SPREAD:
        temperature, spread = spread / _USUAL_SPREAD, _USUAL_SPREAD
        found.note(f"The logits are very large; the attacks divided them by {temperature:.3g}.")
    slack = spread * (0.02 if model.runtime.precision == "bf16" else 1e-5)
    return replace(model, probabilities=probabilities, temperature=temperature, slack=slack)


def _without_gradient(model: AttackedModel, x: Tensor, classes: Tensor) -> int | None:
    """On how many of the images the gradient is zero or not finite; None if asking for it raises an error."""
    try:
        steepness = model.look(x, classes, carlini_wagner, classes).gradient.abs().sum(1)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return None
    return int((~(steepness.isfinite() & (steepness > 0))).sum())


def _with_usable_gradients(model: AttackedModel, x: Tensor, classes: Tensor, found: Findings) -> AttackedModel:
    missing = _without_gradient(model, x, classes)
    if missing == 0:
        return model
    found.warn(
        "gradients",
        f"Gradients are zero, absent or not finite on {missing or len(x)} of the first {len(x)} images, so gradient"
        " attacks can't be trusted. Gradient-free search was added.",
    )
    if missing is None:  # Code outside autograd, such as `.numpy()`, raises on an input that requires a gradient.
        return replace(model, stand_in=lambda images: model.model(images.detach()))
    through = replace(model, straight_through=True)
    remaining = _without_gradient(through, x, classes)
    return through if remaining is not None and remaining < missing else model
