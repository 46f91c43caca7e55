"""A first look at a model: what it returns, whether its gradients are usable, and how to search on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.attacks.losses import carlini_wagner, rivals
from muonbench.attacks.target import Target, is_out_of_memory
from muonbench.data.images import Images
from muonbench.errors import MuonbenchError, brief
from muonbench.evaluation.findings import Findings
from muonbench.runtime.frozen import frozen_copy

PROBED = 16
_LARGEST_SPREAD, _USUAL_SPREAD = 30.0, 3.0
_BATCH_NOISE = 0.1
"""Of the logits' spread: more than another batch size can change by rounding, even in half precision."""


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Eval mode and frozen parameters inside; afterwards the model's modes, buffers and flags are as they were."""
    modes = {module: module.training for module in model.modules()}
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [(m, name, value, value.clone()) for m in modes for name, value in m.named_buffers(recurse=False)]
    try:
        model.eval()
        for parameter, _ in flags:
            parameter.requires_grad_(False)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        with torch.no_grad():
            for module, name, buffer, value in buffers:
                # A write to an unchanged buffer would invalidate a graph that the caller has yet to run backward.
                setattr(module, name, buffer if torch.equal(buffer, value) else buffer.copy_(value))


def first_logits(target: Target, x: Tensor) -> Tensor:
    image = x[:1].view(-1, *target.shape).to(target.dtype, copy=True)
    before = image.clone()
    try:
        with torch.no_grad():
            output: Any = target.model(image)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise MuonbenchError(f"the model cannot take images of shape {target.shape}: {brief(error)}") from error
    target.mutates_input = not torch.equal(image, before)
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 1 or output.shape[1] < 2:
        found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise MuonbenchError(f"the model must return (batch, classes) logits of at least 2 classes, not {found}")
    return checked(target.true_logits(x)).float()


def checked(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise MuonbenchError("the model gives NaN or infinite logits on clean images")
    return logits


def _blind(target: Target, x: Tensor, classes: Tensor) -> int:
    """On how many of the images the gradient is zero or not finite."""
    try:
        steepness = target.look(x, classes, carlini_wagner, classes).gradient.abs().sum(1)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        # Code outside autograd, such as `.numpy()`, raises on an input that requires a gradient.
        target.searched, target.straight_through = (lambda images: target.model(images.detach())), False
        return len(x)
    return int((~(steepness.isfinite() & (steepness > 0))).sum())


def probed_images(images: Images, device: torch.device) -> Tensor:
    return images.take(torch.arange(min(PROBED, len(images)))).to(device)


def probe(target: Target, images: Tensor) -> tuple[int, Findings]:
    """Sets up `target` for the search. Returns the number of classes, and what a reader should know."""
    x, found = images.flatten(1), Findings()
    logits = first_logits(target, x)
    predicted = logits.argmax(1)

    def changes(count: int, share: float) -> bool:
        """Whether the first `count` images get other logits in a second pass, by this share of their spread."""
        gap = (target.true_logits(x[:count]) - logits[:count]).abs().max()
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
    elif not target.mutates_input:
        sample = images[: min(2, target.batch_size)].to(target.dtype)
        target.searched = frozen_copy(target.model, sample, subpixel=not target.runtime.compile) or target.model

    target.probabilities = bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-3).all())
    if target.probabilities:
        found.note("The model returns probabilities; the attacks worked on their logarithms.")
        if (rivals(logits, predicted).amax(1) < 1e-37).any():
            found.warn(
                "saturated",
                "The model's probabilities are saturated at 0 and 1, which hides its gradients: the figures may be"
                " too high. Return logits instead.",
            )
        logits = logits.clamp_min(1e-37).log()
    spread = float(logits.std(1).mean())
    if spread > _LARGEST_SPREAD:
        target.temperature, spread = spread / _USUAL_SPREAD, _USUAL_SPREAD
        found.note(f"The logits are very large; the attacks divided them by {target.temperature:.3g}.")
    target.slack = spread * (0.02 if target.runtime.precision == "bf16" else 1e-5)

    if blind := _blind(target, x, predicted):
        found.warn(
            "gradients",
            f"Gradients are zero, absent or not finite on {blind} of the first {len(x)} images, so gradient attacks"
            " can't be trusted. Gradient-free search was added.",
        )
        target.straight_through = True
        target.straight_through = _blind(target, x, predicted) < blind
    if target.runtime.compile:
        target.searched = torch.compile(target.searched, dynamic=True)
    return logits.shape[1], found
