"""The adversary that an objective gets for one batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from muonbench.arena.losses import Loss, cross_entropy
from muonbench.errors import MuonbenchError
from muonbench.models.modes import in_eval_mode
from muonbench.runtime.frozen import weights_frozen
from muonbench.runtime.randomness import forked
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.base import Request, TrainingAttack

Value = TypeVar("Value")


class BatchAdversary:
    """Implements `objectives.base.Adversary`. After `rewind`, it gives the same answers again, in their order."""

    def __init__(
        self,
        attack: TrainingAttack,
        norms: list[int],
        worst_of_all: bool,
        tally: Tensor,
        key: tuple[int | str, ...],
        strength: float = 1.0,
        mask: Tensor | None = None,
    ) -> None:
        """`tally` is (2, threats), and receives the counts of fooled and of attacked images. `key` seeds the noise.

        Each change is scaled to `strength` times its length, and keeps to the pixels of `mask`.
        """
        self._attack = attack
        self._norms = norms
        self._worst_of_all = worst_of_all
        self._tally = tally
        self._key = key
        self._strength = strength
        self._mask = mask
        self._answers: list[Any] = []
        self._asked, self._counted = 0, False

    def rewind(self) -> "BatchAdversary":
        self._asked = 0
        return self

    def _once(self, work: Callable[[], Value]) -> Value:
        if self._asked == len(self._answers):
            # With a stream of its own, the attack shifts none of the objective's random numbers when it is replayed.
            with torch.no_grad(), forked(self._tally.device, *self._key, self._asked):
                self._answers.append(work())
        self._asked += 1
        return self._answers[self._asked - 1]

    def _find(
        self, images: Tensor, labels: Tensor, loss: Loss, extra: Tensor | None, every_norm: bool
    ) -> tuple[Tensor, Tensor]:
        if not (isinstance(images, Tensor) and images.ndim == 4):
            raise MuonbenchError(
                "call the adversary as adversary(images, labels), or with a loss and its extra after them"
            )
        if not self._norms:
            return images[None], torch.zeros_like(images[:, 0, 0, 0], dtype=torch.long)
        norms = list(range(len(self._attack.setting.threats))) if every_norm else self._norms
        extra = labels if extra is None else extra.detach()
        # A loss that compares with the clean output, as a divergence does, is flat at the image itself.
        request = Request(
            images.detach(), labels, norms, loss, extra, loss is not cross_entropy, every_norm, self._mask
        )
        with weights_frozen(self._attack.setting.model):
            found = self._attack(request)
        if not self._counted:
            self._tally += torch.stack([found.fooled, found.attacked])
            self._counted = True
        points = found.points
        if self._strength != 1:
            points = torch.lerp(request.images, points, self._strength).clamp(0, 1)
        return points, found.losses.argmax(0)

    def __call__(
        self, images: Tensor, labels: Tensor, loss: Loss = cross_entropy, extra: Tensor | None = None
    ) -> Tensor:
        points, worst = self._once(lambda: self._find(images, labels, loss, extra, self._worst_of_all))
        return points[worst, torch.arange(len(worst), device=worst.device)]

    def in_each_norm(
        self, images: Tensor, labels: Tensor, loss: Loss = cross_entropy, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._once(lambda: self._find(images, labels, loss, extra, every_norm=True))

    def logits(self, images: Tensor) -> Tensor:
        setting = self._attack.setting
        model = (self._attack.searches_frozen_copy and self._norms and setting.frozen) or setting.model

        def work() -> Tensor:
            with in_eval_mode(setting.model), setting.runtime.autocast():
                return model(images).float()

        return self._once(work)

    def most_rise(self, labels: Tensor) -> Tensor:
        model: Any = self._attack.setting.model
        if not (hasattr(model.network, "margin_slopes") and (threats := self._attack.setting.threats)):
            raise MuonbenchError(
                "this objective needs a norm, and a network that knows its Lipschitz bound: use --arch lipschitz-cnn"
            )
        length = max(float(each.radius) * get_norm(each.norm).l2_bound(model.pixels) for each in threats)
        return model.network.margin_slopes(labels) * (self._strength * length / model.normalize.std.min())
