"""Whether a model's gradients exist, and whether they are those of the function that it computes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from muonbench.arena.attacked_model import AttackedModel, Context
from muonbench.arena.backward_passes import IgnoreNoGrad, StraightThrough, without_checkpointing
from muonbench.arena.losses import carlini_wagner, rivals, targeted_margin
from muonbench.errors import located
from muonbench.findings import Findings
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import first_float
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import forked, generator

ADVICE = "Give a differentiable twin of the model to --gradients-from (gradients_from= in Python)."
_NO_GRAD_ADVICE = (
    "A part of the model runs under torch.no_grad() or torch.inference_mode(): remove that from its forward pass. To"
    " freeze a backbone, call requires_grad_(False) on it."
)
MASKING_SHARE = 0.002
"""A share of all samples. More new breaks than this by black-box attacks mean masking. It is AutoAttack's own
threshold."""
_STEPS = (1e-4, 1e-3, 1e-2, 1e-5)
"""The steps of the finite differences, in the order in which they are tried."""
_DIRECTIONS = 4
_AGREES = 0.15
"""A sound gradient's relative error is under this at some step. Kinks spoil long steps, and rounding short ones."""
_HALF_STEPS = (1e-2, 3e-2)
_HALF_AGREES = 0.45
"""The same for a model with 16-bit weights, whose rounding leaves only the long steps."""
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


def _signs(x: Tensor, random: torch.Generator) -> Tensor:
    """A random direction for each image, in one byte a value."""
    return torch.rand(x.shape, generator=random).sub_(0.5).sign_().to(x.device, torch.int8)


def gradient_error(model: AttackedModel, x: Tensor, classes: Tensor) -> float | None:
    """The relative error of the gradient against central finite differences, or None if they agree.

    Each image is moved a little into the box, off its walls and off ties such as a plain background's. A randomised
    model gets the same random numbers in every pass; if that does not make it repeat, it can't be checked.
    """
    model = replace(model, eot=None)
    random = generator("finite differences")
    x = torch.lerp(x, 0.25 + 0.5 * torch.rand(x.shape, generator=random).to(x), 0.06)
    directions = [_signs(x, random) for _ in range(_DIRECTIONS)]
    targets = rivals(model.true_logits(x), classes).argmax(1)

    def look(points: Tensor, gradient: bool = False) -> tuple[Tensor, Tensor]:
        with forked(x.device, "finite differences"), true_fp32(x.device):
            seen = model.look(points, classes, targeted_margin, targets, gradient)
        return seen.loss, seen.gradient

    if not torch.equal(look(x)[0], look(x)[0]):
        return None
    _, gradient = look(x, gradient=True)
    predicted = torch.stack([(each * gradient).sum(1) for each in directions])
    errors = {}
    weight = first_float(model.model)
    is_half = weight is not None and weight.element_size() == 2
    agrees = _HALF_AGREES if is_half else _AGREES
    for step in _HALF_STEPS if is_half else _STEPS:
        rises = [look(x.add(each, alpha=step))[0] - look(x.sub(each, alpha=step))[0] for each in directions]
        measured = torch.stack(rises) / (2 * step)
        size = measured.norm(dim=0).maximum(predicted.norm(dim=0)).clamp_min(1e-30)
        errors[step] = float(((measured - predicted).norm(dim=0) / size).nan_to_num(1.0).median())
        coarse = min((error for each, error in errors.items() if each >= 1e-3), default=1.0)
        if min(errors.values()) < agrees and coarse < _MISLEADS:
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
        advice = _NO_GRAD_ADVICE if _enters_inference_mode(model, x) else ADVICE
        found.warn(
            "gradients",
            f"Taking the model's gradient failed ({located(missing)}), so gradient attacks could not work."
            f" Gradient-free search was added. {advice}",
        )
        adapter = model.model
        return replace(model, stand_in=lambda images: adapter(images.detach()), usable_gradients=False)

    error = None if missing else gradient_error(model, x, classes)
    if missing or error:
        return _with_help(model, x, classes, missing, error, found)
    if _clamps_at_the_walls(model, x, classes):
        found.note("The model clamps its input; the attacks took its gradients just inside the box [0,1].")
    return model


def _with_help(
    model: AttackedModel, x: Tensor, classes: Tensor, missing: int, error: float | None, found: Findings
) -> AttackedModel:
    """For a model whose gradients are `missing` on some images, or else wrong by this `error`."""

    def helps(contexts: list[Context]) -> bool:
        helped = replace(model, contexts=[*model.contexts, *contexts])
        still_missing = _missing(helped, x, classes)
        if missing:
            return isinstance(still_missing, int) and still_missing < missing
        return still_missing == 0 and gradient_error(helped, x, classes) is None

    remedies: list[list[Context]] = [[StraightThrough], [IgnoreNoGrad], [StraightThrough, IgnoreNoGrad]]
    remedy = next(filter(helps, remedies), [])
    helped = replace(model, contexts=[*model.contexts, *remedy])
    if StraightThrough in remedy:
        found.note("The attacks passed gradients straight through the model's rounding and detaching.")
    if not missing and remedy == [StraightThrough]:
        return helped
    blocked = IgnoreNoGrad in remedy or _enters_inference_mode(model, x)
    advice = _NO_GRAD_ADVICE if blocked else ADVICE
    if missing:
        found.warn(
            "gradients",
            f"Gradients are zero, absent or not finite on {missing} of the first {len(x)} images, so gradient attacks"
            f" can't be trusted. Gradient-free search was added. {advice}",
        )
        return replace(helped, usable_gradients=False)
    found.warn(
        "masking",
        f"Gradient masking: the model's gradients differ from finite differences by {error:.0%}. Gradient-free search"
        f" was added, but the true robustness may be lower. {advice}",
    )
    return replace(helped, gradient_error=error)


class _InferenceModeWatch(TorchFunctionMode):
    entered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.entered |= torch.is_inference_mode_enabled()
        return func(*args, **(kwargs or {}))


def _enters_inference_mode(model: AttackedModel, x: Tensor) -> bool:
    with _InferenceModeWatch() as watch:
        model.true_logits(x[:1])
    return watch.entered
