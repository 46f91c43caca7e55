"""AutoAttack (Croce and Hein, arXiv:2003.01690), run by pyautoattack, one of its four attacks a stage."""

import logging
import sys
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from muonbench.arena.arena import Arena
from muonbench.attacks.apgd import APGD, DLR_CLASSES
from muonbench.attacks.base import Attack, CannotRun, Stage
from muonbench.attacks.square import Square
from muonbench.errors import brief
from muonbench.plugins import register_attack
from muonbench.runtime.memory import is_out_of_memory

_ROUNDING = 0.01
"""pyautoattack's float32 projections may overshoot the radius, by far less than this share of it."""


class _Searched(nn.Module):
    """What pyautoattack sees: the fast copy in fp32, which counts passes and notes every NaN."""

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self.arena, self.model = arena, arena.model
        self.bad_gradient = False

    def _on_gradient(self, gradient: Tensor) -> Tensor:
        self.model.backwards += len(gradient)
        steepness = torch.linalg.vector_norm(gradient.flatten(1), 1, dim=1)
        if steepness.isfinite().all():
            return gradient
        self.bad_gradient = True
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        points = x.contiguous().flatten(1)
        if points.requires_grad:
            points.register_hook(self._on_gradient)
        logits = self.model.logits(points, autocast=False)
        broken = ~logits.isfinite().all(1)
        if broken.any():
            self._submit_broken(points.detach()[broken])
        return logits

    def _submit_broken(self, points: Tensor) -> None:
        """pyautoattack takes NaN logits for class 0. A query names no sample, so it counts for each ball it is in."""
        arena = self.arena
        for point in points:
            rows = arena.rows[~arena.errored]
            rows = rows[arena.norm.size(point - arena.x[rows]) <= arena.radius * (1 + _ROUNDING)]
            arena.submit(rows, point.expand(len(rows), -1))


def _run_reference(component: str, arena: Arena) -> None:
    from pyautoattack import AutoAttack as Reference

    classes, model = arena.clean_logits().shape[1], _Searched(arena)
    if arena.norm.reference_name is None:
        raise CannotRun(f"it has no {arena.threat.norm} norm")
    if not arena.model.criterion.is_plain:
        raise CannotRun("it would take any wrong answer for a success, even a rejection or one that does not count")
    if arena.mask is not None:
        raise CannotRun("it takes no mask")
    if component == "apgd-t" and classes < DLR_CLASSES:
        raise CannotRun(f"its DLR loss needs {DLR_CLASSES} classes")
    logger, tracer = logging.getLogger("auto-attack"), sys.gettrace()
    silenced, logger.disabled = logger.disabled, True  # It warns of what the probe reports in its own words.
    try:
        attack = Reference(
            model, norm=arena.norm.reference_name, eps=arena.radius, seed=arena.seed, device=arena.x.device
        )
        attack.attacks_to_run = [component]
        for targeted in (attack.apgd_targeted, attack.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
        images = arena.x.view(-1, *arena.shape)
        points, _ = attack.run_standard_evaluation(images, arena.labels, batch_size=arena.model.batch_size)
    except Exception as error:
        # A stand-in starts afresh, and would not know of a NaN that was met here.
        if is_out_of_memory(error) or arena.errored.any():
            raise
        raise CannotRun(brief(error)) from error
    finally:
        logger.disabled = silenced
        sys.settrace(tracer)  # Its check for a dynamic defence drops a debugger's.
    # It divides by gradients, and takes the NaN image that a zero one gives for a success.
    sound = points.flatten(1).isfinite().all(1)
    arena.no_gradient |= ~sound | model.bad_gradient
    arena.submit(arena.rows[sound], points[sound])


def _stage(component: str, stand_in: Attack | None) -> Stage:
    return Stage(component, partial(_run_reference, component), component == "square", stand_in)


@register_attack("autoattack")
class AutoAttack(Attack):
    """pyautoattack's standard version: APGD-CE, APGD-T, FAB-T and Square."""

    def stages(self) -> list[Stage]:
        return [*(_stage(name, APGD()) for name in ("apgd-ce", "apgd-t", "fab-t")), _stage("square", Square())]


@register_attack("reference-square")
class ReferenceSquare(Attack):
    """pyautoattack's Square alone, with 5,000 queries."""

    black_box: ClassVar[bool] = True

    def stages(self) -> list[Stage]:
        return [_stage("square", Square())]
