"""The inside of a model that does more than return one network's logits: other class scores, and choices.

A router, a vote or a rescoring hides these values from the gradient of the output, but each has a gradient of its own.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel, Context
from muonbench.arena.backward_passes import IgnoreNoGrad, StraightThrough
from muonbench.arena.criterion import MASKED_LOGIT
from muonbench.arena.recorder import SCORES, Place, Recorder
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import is_out_of_memory

_BATCHES = (13, 7, 5, 3, 2, 1)
"""Few layers have one of these as a size, so the batch's axis can be told from the others."""
_MOST_SCORES = 8
_MOST_CHOICES = 8
_LEAST_AGREEMENT = 1 / 3
"""Values are class scores if they give the model's own class for this share of the images."""
_USUAL_GAP = 5.0


class Scores(NamedTuple):
    """Inner values with one entry for each class, such as an ensemble member's or the logits before a rescoring."""

    place: Place
    group: int
    scale: float
    """It gives them the usual size of logits, and is negative for distances."""
    decides: bool
    """Whether they gave the model's own class on every image that was tried."""


class Choice(NamedTuple):
    """Inner values of which the model takes the highest, or nearly so."""

    place: Place
    group: int
    options: int


@dataclass(frozen=True)
class Interior:
    """Empty for an ordinary network."""

    scores: Sequence[Scores] = ()
    choices: Sequence[Choice] = ()
    class_counts: tuple[int, ...] = ()
    """The number of the model's outputs first, and the number without a last reject class."""
    contexts: Sequence[Context] = ()
    largest_batch: int | None = None
    """1 for a model that takes its images one by one."""

    def __bool__(self) -> bool:
        return bool(self.scores or self.choices)

    def read(self, model: AttackedModel, images: Tensor) -> tuple[Tensor, dict[Place, Tensor]]:
        """The logits of one batch of `images` that require gradients, and the inner values. It counts no pass."""
        places = [each.place for each in self.scores] + [each.place for each in self.choices]
        return _recorded_pass(model, images, Recorder(len(images), self.class_counts, places), self.contexts)

    def view(self, model: AttackedModel, scores: Sequence[Scores]) -> AttackedModel:
        """`model`, with the mean of these scores as what a search sees. It counts its own passes."""

        def mean_scores(images: Tensor) -> Tensor:
            logits, values = self.read(model, images if images.requires_grad else images.detach().requires_grad_())
            found = [each.scale * values[each.place][:, each.group] for each in scores if each.place in values]
            if found:
                padded = [F.pad(each, (0, logits.shape[1] - each.shape[1]), value=-MASKED_LOGIT) for each in found]
                logits = torch.stack(padded).mean(0)
            return logits if images.requires_grad else logits.detach()

        size = self.largest_batch or model.batch_size
        plain = AttackedModel(model.model, model.shape, Runtime(model.runtime.device), size)
        return replace(plain, eot=model.eot, criterion=model.criterion, stand_in=mean_scores, slack=1e-3)


def _recorded_pass(
    model: AttackedModel, images: Tensor, recorder: Recorder, contexts: Sequence[Context]
) -> tuple[Tensor, dict[Place, Tensor]]:
    source = model.twin or model
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for context in contexts:
            stack.enter_context(context())
        with recorder:
            logits = source.model(images).float()
        if source.probabilities:
            logits = logits.clamp_min(1e-37).log()
    return logits, recorder.values


def _alike(one: Tensor, other: Tensor) -> bool:
    """Whether they differ only by a scale and a shift for each image, perhaps after a logarithm, as after a softmax."""

    def forms(values: Tensor) -> list[Tensor]:
        both = [values, values.clamp_min(1e-37).log()] if bool((values >= 0).all()) else [values]
        centred = [(each - each.mean(1, keepdim=True)).flatten() for each in both]
        return [F.normalize(each / each.abs().max().clamp_min(1e-37), dim=0) for each in centred]

    if one.shape != other.shape:
        return False
    pairs = [(first, second) for first in forms(one) for second in forms(other)]
    return any(min((first - second).norm(), (first + second).norm()) < 1e-3 for first, second in pairs)


def _distinct(values: dict[Place, Tensor], known: list[Tensor]) -> list[tuple[Place, int, Tensor]]:
    """The groups that are unlike the `known` values and those before them, with their values on the CPU."""
    kept: list[tuple[Place, int, Tensor]] = []
    for place, groups in values.items():
        for group, value in enumerate(groups.detach().cpu().unbind(1)):
            others = known + [each for *_, each in kept]
            usable = value.isfinite().all() and (value != value[:, :1]).any()
            if usable and not any(_alike(value, other) for other in others):
                kept.append((place, group, value))
    return kept


def _as_scores(place: Place, group: int, value: Tensor, logits: Tensor) -> Scores | None:
    classes = logits[:, : value.shape[1]].argmax(1)
    agreement, sign = max((float(((sign * value).argmax(1) == classes).float().mean()), sign) for sign in (1, -1))
    highest = (sign * value).topk(2).values
    gap = float((highest[:, 0] - highest[:, 1]).mean())
    if agreement < _LEAST_AGREEMENT or not gap:
        return None
    return Scores(place, group, sign * _USUAL_GAP / gap, decides=agreement == 1)


def _trace(model: AttackedModel, images: Tensor, blank: Interior) -> Interior:
    recorder = Recorder(len(images), blank.class_counts)
    try:
        logits, values = _recorded_pass(model, images.clone().requires_grad_(), recorder, blank.contexts)
    except Exception as error:  # A model that leaves torch may refuse an input that requires gradients.
        if is_out_of_memory(error):
            raise
        return blank
    logits = logits.detach().cpu()
    outputs = [logits[:, :count] for count in blank.class_counts]
    of_scores = {place: value for place, value in values.items() if place.operation == SCORES}
    of_choices = {place: value for place, value in values.items() if place.operation != SCORES}
    scores = [_as_scores(*each, logits) for each in _distinct(of_scores, outputs)]
    choices = [Choice(place, group, value.shape[1]) for place, group, value in _distinct(of_choices, outputs)]
    choices.sort(key=lambda choice: choice.options in blank.class_counts)  # The scores cover those among classes.
    return replace(blank, scores=[each for each in scores if each][:_MOST_SCORES], choices=choices[:_MOST_CHOICES])


def find_interior(model: AttackedModel, x: Tensor, classes: int) -> Interior:
    """From a few passes over the flat images `x` and over blends of them, which lie nearer to a boundary."""
    size = next(each for each in _BATCHES if each <= model.batch_size)
    numbers = torch.arange(size, device=x.device)
    shares = (0.6 * numbers / size * (numbers % 2))[:, None]
    images = x[numbers % len(x)].lerp(x[(numbers + 1) % len(x)], shares).view(-1, *model.shape)
    counts = tuple(dict.fromkeys([classes, model.criterion.labelled_classes(classes)]))
    plain = Interior(class_counts=counts, contexts=(model.twin or model).contexts)
    # A choice needs no gradient in training, so its inputs are often detached or computed under no_grad.
    unblocked = replace(plain, contexts=[*plain.contexts, IgnoreNoGrad, StraightThrough])
    found = [_trace(model, images, blank) for blank in (plain, unblocked)]
    if not any(found):
        found = [_trace(model, images[:1], replace(blank, largest_batch=1)) for blank in (plain, unblocked)]
    return max(found, key=lambda interior: len(interior.scores) + len(interior.choices))
