"""A first look at a model: whether its answers repeat, what its outputs mean, and so how to search on it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.criterion import MASKED_LOGIT
from muonbench.arena.fast_path import on_a_proven_path
from muonbench.arena.gradient_checks import with_checked_gradients
from muonbench.arena.twin import require_alike
from muonbench.data.images import Images
from muonbench.errors import MuonbenchError
from muonbench.findings import Findings
from muonbench.formats.criterion import EVERY_MISTAKE, Criterion
from muonbench.models.adapter import adapt, require_finite
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.runtime.randomness import forked

PROBED = 16
_LARGEST_GAP, _USUAL_GAP = 60.0, 5.0
"""Between the two highest logits. Masked classes do not enter that gap, so it is the unit of all sizes here."""
_REPEAT_NOISE, _PLACE_NOISE, _BATCH_NOISE = 1e-4, 0.01, 0.1
"""In gaps: more than rounding can change in the same batch, at another place in it, and in a batch of another size."""
_WIDE_RATIO = 4.0
_TINY = 1e-3
"""Positive outputs stay as they are unless an image's highest is `_WIDE_RATIO` times its lowest, or all are tiny."""
_NEAR_UNDERFLOW = 1e-20
_NOT_RANKED = "The figures are not to be trusted, and the model is not ranked."


class Probed(NamedTuple):
    model: AttackedModel
    classes: int
    findings: Findings


def probed_images(images: Images, device: torch.device) -> Tensor:
    return images.take(torch.arange(min(PROBED, len(images)))).to(device)


def probe(
    network: nn.Module,
    images: Tensor,
    runtime: Runtime,
    batch_size: int,
    eot: int | None = None,
    criterion: Criterion = EVERY_MISTAKE,
    twin: Probed | None = None,
) -> Probed:
    """Decide from a few `images` how to search on `network`, and what a reader of its record should know."""
    adapter, classes = adapt(network, images[:1])
    _check_classes(classes, criterion, twin)
    shape = (images.shape[1], images.shape[2], images.shape[3])
    plain = AttackedModel(adapter, shape, Runtime(runtime.device), batch_size, eot, twin=twin and twin.model)

    def examine() -> Probed:
        x, found = images.flatten(1), Findings()
        if adapter.convention.single_output:
            found.note(
                f"The model has one output, which was read as the {adapter.convention.single_output} of class 1."
            )
        logits = require_finite(plain.true_logits(x)).float()
        repeats = _check_randomness(plain, x, logits, found)
        model = _with_usable_scale(plain, x, logits, found)
        if repeats and not twin:
            sample = images[: min(2, plain.batch_size)]
            model = replace(model, stand_in=frozen_copy(adapter, sample, subpixel=not runtime.compile))
        if twin:
            require_alike(replace(model, criterion=criterion), twin.model, x)
            model = replace(
                model, usable_gradients=twin.model.usable_gradients, gradient_error=twin.model.gradient_error
            )
            found.note("The attacks took their gradients from another model. Values and verdicts are this model's.")
            found.adopt(twin.findings, "Of the model that gives the gradients: ")
        else:
            model = with_checked_gradients(model, x, logits.argmax(1), found)
        model = on_a_proven_path(model, runtime, x, logits.argmax(1), found)
        return Probed(replace(model, criterion=criterion), classes, found)

    return plain.with_enough_memory(examine)


def _check_classes(classes: int, criterion: Criterion, twin: Probed | None) -> None:
    criterion.require_outputs(classes)
    if twin and twin.classes not in (classes, criterion.labelled_classes(classes)):
        raise MuonbenchError(
            f"the model of --gradients-from has {twin.classes} classes, and the attacked one {classes}"
        )


def _gap(logits: Tensor) -> float:
    highest = logits.topk(2).values
    return float((highest[:, 0] - highest[:, 1]).mean())


def _check_randomness(model: AttackedModel, x: Tensor, logits: Tensor, found: Findings) -> bool:
    """Warns of answers that the attacks can't count on. Returns whether the model gives one answer to one input."""
    rounding = 1e-5 * (logits.abs() + logits.amax(1).abs().max()).amax(0)

    def differ(one: Tensor, other: Tensor, share: float) -> bool:
        return bool(((one.float() - other.float()).abs() > share * _gap(logits) + rounding).any())

    def seeded(points: Tensor) -> Tensor:
        with forked(x.device, "probe"):
            return model.true_logits(points)

    repeats = not differ(model.true_logits(x), logits, _REPEAT_NOISE)
    if not repeats and model.eot == 1:
        raise MuonbenchError("the model is randomised, and --eot 1 averages nothing: give --eot 20 (eot=20 in Python)")
    if not (repeats or model.eot):
        advice = "Pass --eot 20 (eot=20 in Python) to attack it as such. If it keeps state instead, reset that."
        found.warn("randomised", f"The model is randomised: it gave two answers to one input. {_NOT_RANKED} {advice}")
        return False
    # With the same random numbers, an image's answer must stay when the other images change.
    first = seeded(x)[:1]
    depends = not differ(seeded(x)[:1], first, _REPEAT_NOISE)
    depends = depends and differ(seeded(torch.cat([x[:1], (1 - x[1:]) / 2]))[:1], first, _PLACE_NOISE)
    if repeats and not depends:
        # A full batch, as an answer may change only at its far end.
        places = torch.arange(model.batch_size, device=x.device) % len(x)
        depends = differ(model.true_logits(x.roll(1, 0)), logits.roll(1, 0), _PLACE_NOISE) or any(
            differ(model.true_logits(x[rows]), logits[rows], _BATCH_NOISE) for rows in (places[:1], places)
        )
    if depends:
        found.warn(
            "randomised",
            "The model's answer for an image depends on its place in the batch or on the other images, as BatchNorm's"
            f" does in train mode. {_NOT_RANKED} No option mends that: make each answer depend on its own image alone.",
        )
    if model.eot:
        found.note(f"The attacks averaged {model.eot} passes, and each verdict is the majority of fresh passes.")
    return repeats and not depends


def _need_logarithms(model: AttackedModel, x: Tensor, outputs: Tensor) -> bool:
    """Whether the outputs are positive and far apart in size, as kernels are, and stay positive on other images."""
    positive = outputs[outputs > 0]
    if (outputs < 0).any() or not len(positive):
        return False
    if (outputs == 0).any() and positive.min() > _NEAR_UNDERFLOW:  # Such zeros are a ReLU's, or votes.
        return False
    ratio = (outputs.amax(1) / outputs.amin(1).clamp_min(1e-37)).median()
    if ratio < _WIDE_RATIO and positive.max() > _TINY:
        return False
    return bool((model.true_logits(1 - x[:4]) >= 0).all())


def _with_usable_scale(model: AttackedModel, x: Tensor, logits: Tensor, found: Findings) -> AttackedModel:
    sum_to_one = bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-3).all())
    probabilities = sum_to_one or _need_logarithms(model, x, logits)
    saturated = False
    if probabilities:
        kind = "probabilities" if sum_to_one else "only positive scores"
        found.note(f"The model returns {kind}; the attacks worked on their logarithms.")
        if saturated := bool((logits.topk(2).values[:, 1] < 1e-37).any()) and not model.twin:
            found.warn(
                "saturated",
                "The model's outputs are saturated at 0, which hides its gradients: the figures may be"
                " too high. Return logits instead, or give a model that does to --gradients-from.",
            )
        logits = logits.clamp_min(1e-37).log()
    temperature, gap = 1.0, _gap(logits)
    if gap > _LARGEST_GAP:
        temperature, gap = gap / _USUAL_GAP, _USUAL_GAP
        found.note(f"The logits are very large; the attacks divided them by {temperature:.3g}.")
    masks = bool((logits < logits.amax(1, keepdim=True) - MASKED_LOGIT * temperature).any())
    if masks:
        found.note(
            "Some classes are masked with very low logits; the attacks raised those to keep their losses finite."
        )
    return replace(
        model,
        probabilities=probabilities,
        temperature=temperature,
        masks_classes=masks,
        slack=gap * 5e-5,
        usable_gradients=not saturated,
    )
