"""Whether a model's gradients exist, and whether they are those of the function that it computes."""

from dataclasses import replace

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.backward_passes import StraightThrough, without_checkpointing
from muonbench.arena.losses import carlini_wagner, rivals, targeted_margin
from muonbench.errors import located
from muonbench.findings import Findings
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import forked, generator

ADVICE = "Give a differentiable twin of the model to --gradients-from (gradients_from= in Python)."
MASKING_SHARE = 0.002
"""Of all samples: more new breaks than this by black-box attacks mean masking. It is AutoAttack's own threshold."""
_STEPS = (1e-4, 1e-3, 1e-2, 1e-5)
"""Of the finite differences, in the order in which they are tried."""
_DIRECTIONS = 4
_AGREES = 0.15
"""A sound gradient's relative error is under this at some step. Kinks spoil long steps, and rounding short ones."""
_MISLEADS = 0.6
"""A gradient with a larger error at every step of 0.001 and more describes ripples, and not the function."""


def _missing(model: AttackedModel, x: Tensor, classes: Tensor) -> int | Exception:
    """On how many of the images the gradient is zero or not finite, or the error that asking for it raised."""
    try:
        steepness = model.look(x, classes, carlini_wagner, classes).gradient.abs().sum(1)
    except Exception as error:  # A user's model may raise anything.
        if is_out_of_memory(error):
            raise
        return error
    return int((~(steepness.isfinite() & (steepness > 0))).sum())


def gradient_error(model: AttackedModel, x: Tensor, classes: Tensor) -> float | None:
    """The relative error of the gradient against central finite differences, or None if they agree.

    Each image is moved a little into the box, off its walls and off ties such as a plain background's. A randomised
    model gets the same random numbers in every pass; if that does not make it repeat, it can't be checked.
    """
    model = replace(model, eot=None, reject_class=None)
    random = generator("finite differences")
    x = torch.lerp(x, 0.25 + 0.5 * torch.rand(x.shape, generator=random).to(x), 0.06)
    directions = (torch.rand(_DIRECTIONS, *x.shape, generator=random).to(x) - 0.5).sign()
    targets = rivals(model.true_logits(x), classes).argmax(1)

    def look(points: Tensor, gradient: bool = False) -> tuple[Tensor, Tensor]:
        with forked(x.device, "finite differences"), true_fp32(x.device):
            seen = model.look(points, classes, targeted_margin, targets, gradient)
        return seen.loss, seen.gradient

    if not torch.equal(look(x)[0], look(x)[0]):
        return None
    predicted, errors = (directions * look(x, gradient=True)[1]).sum(2), {}
    for step in _STEPS:
        measured = torch.stack([look(x + step * each)[0] - look(x - step * each)[0] for each in directions]) / (
            2 * step
        )
        size = measured.norm(dim=0).maximum(predicted.norm(dim=0)).clamp_min(1e-30)
        errors[step] = float(((measured - predicted).norm(dim=0) / size).nan_to_num(1.0).median())
        coarse = min((error for each, error in errors.items() if each >= 1e-3), default=1.0)
        if min(errors.values()) < _AGREES and coarse < _MISLEADS:
            return None
    return coarse


def _clamps_at_the_walls(model: AttackedModel, x: Tensor, classes: Tensor) -> bool:
    """Whether the pixels at 0 and 1 get a gradient only because the search takes it just inside the box."""
    walls = (x == 0) | (x == 1)
    if not walls.any() or not model.look(x, classes, carlini_wagner, classes).gradient[walls].any():
        return False
    beyond = torch.where(walls, 1.002 * x - 0.001, x)
    try:
        return not model.look(beyond, classes, carlini_wagner, classes).gradient[walls].any()
    except Exception:  # It checks its input.
        return False


def with_checked_gradients(model: AttackedModel, x: Tensor, classes: Tensor, found: Findings) -> AttackedModel:
    """`model` with whatever helps its gradients along. `found` gets each help and each fault that remains."""
    missing = _missing(model, x, classes)
    if isinstance(missing, Exception):
        plain = replace(model, contexts=[without_checkpointing])
        if not isinstance(count := _missing(plain, x, classes), Exception):
            model, missing = plain, count
            found.note("The attacks ran the model without its gradient checkpointing.")
    if isinstance(missing, Exception):
        found.warn(
            "gradients",
            f"Taking the model's gradient failed ({located(missing)}), so gradient attacks could not work."
            f" Gradient-free search was added. {ADVICE}",
        )
        adapter = model.model
        return replace(model, stand_in=lambda images: adapter(images.detach()), usable_gradients=False)

    through = replace(model, contexts=[*model.contexts, StraightThrough])
    if missing:
        found.warn(
            "gradients",
            f"Gradients are zero, absent or not finite on {missing} of the first {len(x)} images, so gradient attacks"
            f" can't be trusted. Gradient-free search was added. {ADVICE}",
        )
        helps = isinstance(count := _missing(through, x, classes), int) and count < missing
        model = replace(through if helps else model, usable_gradients=False)
    elif error := gradient_error(model, x, classes):
        helps = _missing(through, x, classes) == 0 and gradient_error(through, x, classes) is None
        model = through if helps else replace(model, gradient_error=error)
        if not helps:
            found.warn(
                "masking",
                f"Gradient masking: the model's gradients differ from finite differences by {error:.0%}. Part of it may"
                " run under torch.no_grad(), or its output may ripple. Gradient-free search was added, but the true"
                f" robustness may be lower. {ADVICE}",
            )
    else:
        helps = False
        if _clamps_at_the_walls(model, x, classes):
            found.note("The model clamps its input; the attacks took its gradients just inside the box [0,1].")
    if helps:
        found.note("The attacks passed gradients straight through the model's rounding and detaching.")
    return model
