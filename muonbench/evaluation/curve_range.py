"""How far a curve must go, when no radius was given for it."""

from bisect import bisect_left
from fractions import Fraction

import torch

from muonbench.arena.losses import carlini_wagner, misclassified
from muonbench.attacks.fast.race import Race
from muonbench.evaluation.blocks import BlockRunner
from muonbench.formats.ladder import round_radii
from muonbench.formats.threat import Threat

_IMAGES, _FALLEN = 96, 0.9


def curve_range(runner: BlockRunner, norm: str) -> Fraction:
    """The first round radius at which a short race breaks nine in ten of the first correctly classified images."""
    ids, radii, model = torch.arange(min(_IMAGES, len(runner.images))), round_radii(norm), runner.model
    arena = runner.arena(Threat(norm), ids)
    whole_box = float(arena.norm.size(torch.ones_like(arena.x[:1])))
    radii = radii[: bisect_left(radii, whole_box) + 1]
    right = ~misclassified(model.true_logits(arena.x), arena.labels)
    if not right.any():
        return radii[len(radii) // 2]
    margins, gradients = arena.look(arena.rows[right], arena.x[right], carlini_wagner)
    estimate = float((-margins / arena.norm.dual_size(gradients)).nan_to_num(0.0, 0.0, 0.0).median())
    ids, may_stand = ids[right.cpu()], (1 - _FALLEN) * int(right.sum())
    for radius in radii[max(0, bisect_left(radii, min(estimate / 2, whole_box / 100)) - 1) :]:
        Race(rounds=1).run(arena := runner.arena(Threat(norm, radius), ids))
        if len(ids := ids[~arena.fooled.cpu()]) <= may_stand:
            break
    return radius
