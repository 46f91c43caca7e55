"""Whether a model's margin folds: it rises and falls as a function of some other margin, which decides the class.

Such a model is continuous and its gradients are exact, but every fold is a false summit for an attack. A fold shows as
a gradient that turns exactly round between two neighbouring points, which among hundreds of pixels is no accident.
"""

from dataclasses import replace

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.gradient_checks import ADVICE
from muonbench.arena.jumps import segments_from
from muonbench.arena.losses import targeted_margin
from muonbench.findings import Findings
from muonbench.formats.criterion import EVERY_MISTAKE
from muonbench.threats.l2 import L2

_POINTS = 12
_BISECTIONS = 4
_REVERSED = -0.97
"""The cosine between the gradients on the two sides of a fold is under this."""
_FEWEST_FOLDS = 2


def _directions(model: AttackedModel, points: Tensor, classes: Tensor) -> Tensor:
    """The unit gradient of the second class's lead over the first."""
    gradient = model.look(points, classes[:, 0], targeted_margin, classes[:, 1]).gradient.nan_to_num(0.0, 0.0, 0.0)
    return L2().ascent(gradient, gradient)


def count_folds(model: AttackedModel, x: Tensor, segments: int) -> int:
    """On so many segments from the flat images `x`. At most as many suspect pieces are looked at closely."""
    start, end = segments_from(model, x, segments)
    places = torch.linspace(0, 1, _POINTS, device=x.device)[:, None, None]
    points = start.lerp(end, places).transpose(0, 1).flatten(0, 1)
    classes = model.true_logits(points).topk(2).indices
    directions = _directions(model, points, classes)
    same_margin = (classes[:-1] == classes[1:]).all(1)
    same_margin[_POINTS - 1 :: _POINTS] = False  # These pairs span two segments.
    cosines = (directions[:-1] * directions[1:]).sum(1) * same_margin
    suspects = cosines.topk(segments, largest=False).indices
    suspects = suspects[cosines[suspects] < 0]
    if len(suspects) < _FEWEST_FOLDS:
        return 0
    ends = torch.stack([points[suspects], points[suspects + 1]])
    at_the_ends = torch.stack([directions[suspects], directions[suspects + 1]])
    each = torch.arange(len(suspects), device=x.device)
    for _ in range(_BISECTIONS):
        middle = ends.mean(0)
        direction = _directions(model, middle, classes[suspects])
        nearer_end = (at_the_ends * direction).sum(2).argmax(0)
        ends[nearer_end, each] = middle
        at_the_ends[nearer_end, each] = direction
    return int((at_the_ends.prod(0).sum(1) < _REVERSED).sum())


def check_for_folds(model: AttackedModel, x: Tensor, segments: int, findings: Findings) -> None:
    """For a model that gives one answer to one input."""
    source = replace(model.twin or model, criterion=EVERY_MISTAKE)
    with source.in_fp32():
        folds = source.with_enough_memory(lambda: count_folds(source, x, segments))
    if folds >= _FEWEST_FOLDS:
        findings.warn(
            "masking",
            "Gradient masking: the lead of the model's top class rises and falls along one direction, as when logits"
            " are rescored, so a gradient may point away from the nearest error. More attacks were added, but the true"
            f" robustness may be lower. {ADVICE}",
        )
