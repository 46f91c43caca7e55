"""`muonbench.Adversary`: the training attack, for a loop of the user's own."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.fast_path import search_mismatch
from muonbench.arena.losses import Loss, cross_entropy
from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.documents import validate
from muonbench.formats.recipe import Steps, normalise
from muonbench.formats.threat import parse_threats
from muonbench.models.adapter import adapt, materialise
from muonbench.models.modes import buffers_kept, untouched
from muonbench.options import Options
from muonbench.plugins import ADVERSARIES, resolve_options
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import FrozenCopy, frozen_copy
from muonbench.runtime.layout import prefers_channels_last
from muonbench.runtime.self_check import fallback_notice, simpler
from muonbench.threats.lookup import is_norm, threat_name
from muonbench.training.adversaries.base import Setting, TrainingAttack
from muonbench.training.batch_adversary import BatchAdversary
from muonbench.training.plan import DEFAULT_ATTACK_STEPS
from muonbench.training.sampler import NormSampler

log = logging.getLogger(__name__)

_CHECKED_IMAGES = 16
_ROUNDING = 1e-3
"""A share of the logits' length. A copy that is further from its model computes something else."""
_BOX_SLACK = 1e-4
"""Interpolation can leave a pixel so far outside [0,1]."""


class _Choices(Options):
    steps: Steps | dict[str, Steps]
    norm_choice: Literal["error", "uniform", "max"]
    precision: Literal["auto", "fp32", "bf16"]


class _Prepared(NamedTuple):
    """What is made once for a model."""

    network: nn.Module
    device: torch.device
    attack: TrainingAttack


def _unwrapped(model: Any) -> nn.Module:
    """A pass through DDP would wait for gradients of the weights, and one through `torch.compile` would compile."""
    if not isinstance(model, nn.Module):
        raise MuonbenchError(
            f"the adversary takes a torch.nn.Module, not a {type(model).__name__}, as it must switch it to eval mode."
            " Put the normalisation and the network in one, such as a torch.nn.Sequential"
        )
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _check_images(images: Any) -> None:
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise MuonbenchError("the images must be a float tensor of the shape (batch, channels, height, width)")
    if len(images):
        lowest, highest = torch.stack(images.aminmax()).tolist()
        if not -_BOX_SLACK <= lowest <= highest <= 1 + _BOX_SLACK:
            raise MuonbenchError(
                f"the images must lie in [0,1], but go from {lowest:.3g} to {highest:.3g}."
                " Move their normalisation into the model"
            )


def _checked_labels(labels: Any, images: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.shape != images.shape[:1] or labels.is_floating_point():
        raise MuonbenchError(
            "the labels must be a tensor with one class index for each image."
            " For soft labels, give the likeliest class, and your own loss with the soft labels as its extra"
        )
    return labels.to(images.device, torch.long, copy=True)


def _checked_mask(mask: Any, images: Tensor) -> Tensor:
    """In the shape of the images."""
    mask = torch.as_tensor(mask, device=images.device)
    count, _, height, width = images.shape
    if mask.dtype != torch.bool or mask.shape not in ((height, width), (count, height, width)):
        raise MuonbenchError(
            f"the mask must be bools of the shape {(height, width)} or {(count, height, width)},"
            f" not {mask.dtype} of the shape {tuple(mask.shape)}"
        )
    return mask.unsqueeze(-3).expand_as(images).clone()


def _follows(frozen: FrozenCopy, model: nn.Module, images: Tensor) -> bool:
    """Gives the copy the model's present weights. A user's loop may have changed more than those."""
    try:
        frozen.refresh(model)
    except (AttributeError, KeyError, RuntimeError):  # A layer has been replaced.
        return False
    with true_fp32(images.device):
        ours = frozen(images)
        theirs = model(images)
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _ROUNDING * theirs.norm())


class Adversary:
    """The attack of `muonbench train`, for any loop: `attacked = adversary(model, images, labels)`.

    `threats` has a radius for each norm. `method` is a name from `muonbench list adversaries`, and `options` are its
    own. `steps` and `norm_choice` are a recipe's `attack_steps` and `norm_choice`. Make one for each model, and keep it
    between batches, as it holds a faster copy of the model.
    """

    def __init__(
        self,
        threats: Mapping[str, Any] | str,
        steps: int | Mapping[str, int] = DEFAULT_ATTACK_STEPS,
        *,
        method: str = "apgd",
        norm_choice: str = "error",
        precision: str = "auto",
        **options: Any,
    ) -> None:
        self.threats = parse_threats(threats)
        norms = [threat.norm for threat in self.threats]
        if not norms or len(set(norms)) < len(norms) or not all(is_norm(threat_name(norm)) for norm in norms):
            raise MuonbenchError('the adversary takes one radius for each of its norms, such as {"linf": "8/255"}')
        steps = normalise({"attack_steps": steps}).get("attack_steps", DEFAULT_ATTACK_STEPS)
        given = {"steps": steps, "norm_choice": norm_choice, "precision": precision}
        self._choices = validate(_Choices, given, "the adversary")
        by_norm = self._choices.steps
        if isinstance(by_norm, int):
            by_norm = dict.fromkeys(norms, by_norm)
        if strangers := sorted(set(by_norm) - set(norms)):
            raise unknown("norm of this adversary", strangers[0], norms)
        self._steps = [by_norm.get(norm, DEFAULT_ATTACK_STEPS) for norm in norms]
        self._method = method
        self._options = resolve_options(ADVERSARIES.get(method)[0], options, method, supplied=("setting",))
        self._sampler: NormSampler | None = None
        self._prepared: _Prepared | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold its adversary, as a LightningModule does. A copy of it leaves out our copy of that model."""
        return vars(self) | {"_prepared": None}

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        mask: Any = None,
        loss: Loss = cross_entropy,
        extra: Tensor | None = None,
    ) -> Tensor:
        """The attacked images, without gradients. The model's modes, buffers and gradients stay as they were.

        `model` maps images in [0,1] to logits. Only the pixels that are True in `mask` change. The attack raises
        `loss(logits, labels, extra)`, which gives one value for each image.
        """
        network = _unwrapped(model)
        _check_images(images)
        labels = _checked_labels(labels, images)
        mask = None if mask is None else _checked_mask(mask, images)
        if not len(images):
            return images.clone()
        # These copies are contiguous, and can take part in a backward pass even if they were made in inference mode.
        x = images.float().clamp(0, 1).contiguous()
        extra = None if extra is None else extra.clone()
        with torch.autocast(x.device.type, enabled=False):
            materialise(network, (x.shape[1], x.shape[2], x.shape[3]), x.device)
            with untouched(network):
                attack = self._attack_on(network, x, labels)
                if attack.searches_frozen_copy:
                    return self._attacked(attack, x, labels, mask, loss, extra).to(images.dtype)
            with buffers_kept(network):  # A single step sees the model in the mode in which it trains.
                return self._attacked(attack, x, labels, mask, loss, extra).to(images.dtype)

    def _attack_on(self, network: nn.Module, images: Tensor, labels: Tensor) -> TrainingAttack:
        """For `network` as it is now, in eval mode."""
        if self._prepared and self._prepared.network is network and self._prepared.device == images.device:
            setting = self._prepared.attack.setting
            if not isinstance(setting.frozen, FrozenCopy) or _follows(setting.frozen, setting.model, images[:2]):
                return self._prepared.attack
        self._prepared = None  # It must not be held while the next copy is made.
        self._prepared = _Prepared(network, images.device, self._new_attack(network, images, labels))
        return self._prepared.attack

    def _new_attack(self, network: nn.Module, images: Tensor, labels: Tensor) -> TrainingAttack:
        images = images[:_CHECKED_IMAGES]
        model, classes = adapt(network, images[:1])
        if not 0 <= int(labels.min()) <= int(labels.max()) < classes:
            raise MuonbenchError(f"the labels must go from 0 to {classes - 1}, as the model has {classes} classes")
        runtime = Runtime.choose(images.device, self._choices.precision, compile=False)
        method: Any = ADVERSARIES.get(self._method)[0]
        frozen = None
        if method.searches_frozen_copy:
            frozen = frozen_copy(model, images[:2], channels_last=prefers_channels_last(model, images, runtime))
        if runtime.precision != "fp32":
            shape = (images.shape[1], images.shape[2], images.shape[3])
            eager = AttackedModel(model, shape, Runtime(runtime.device), len(images))
            fast = replace(eager, runtime=runtime, stand_in=frozen)
            if cause := search_mismatch(fast, eager, images.flatten(1), labels[: len(images)]):
                log.warning("%s", fallback_notice(runtime, cause))
                runtime = simpler(runtime)
        needs_scores = len(self.threats) > 1 and self._choices.norm_choice != "uniform"
        setting = Setting(model, frozen, self.threats, self._steps, runtime, needs_scores)
        return method(setting, **self._options)

    def _attacked(
        self,
        attack: TrainingAttack,
        images: Tensor,
        labels: Tensor,
        mask: Tensor | None,
        loss: Loss,
        extra: Tensor | None,
    ) -> Tensor:
        choice = self._choices.norm_choice
        self._sampler = self._sampler or NormSampler(len(self.threats), choice, len(images), seed=0)
        seed = int(torch.randint(2**62, (), device="cpu"))  # So `torch.manual_seed` repeats the attack.
        norms = list(range(len(self.threats))) if attack.splits_batches else self._sampler.choose(seed)
        tally = images.new_zeros(2, len(self.threats))
        points = BatchAdversary(attack, norms, choice == "max", tally, (seed,), mask=mask)(images, labels, loss, extra)
        if not attack.splits_batches:
            self._sampler.observe(*tally.tolist())
        return points
