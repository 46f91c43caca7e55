"""Whether a model hides its low scores, as one that rounds its probabilities or keeps only the top few does.

That misleads no attack on the nearest class. But under `--errors` the target may lie far down, and have no gradient.
"""

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.criterion import counted
from muonbench.arena.gradient_checks import ADVICE
from muonbench.findings import Findings

CHECKED = 64
"""The number of images. Each takes three passes."""


def _score(logits: Tensor, _: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets[:, None])[:, 0]


def _count_hidden(model: AttackedModel, x: Tensor, labels: Tensor) -> int:
    logits = model.true_logits(x).float()
    counts = counted(model.criterion, labels, logits.shape[1])
    targets = logits.nan_to_num().masked_fill(~counts, -torch.inf).argmax(1)
    with model.counting_every_mistake(), model.in_fp32():
        gradient = model.look(x, labels, _score, targets).gradient
    is_low = logits.gather(1, targets[:, None])[:, 0] < logits.topk(2).values[:, 1]
    is_tied = (logits == logits.gather(1, targets[:, None])).sum(1) > 1
    return int(((gradient == 0).all(1) & (is_low | is_tied)).sum())


def check_for_hidden_targets(model: AttackedModel, x: Tensor, labels: Tensor, findings: Findings) -> None:
    """`x` are flat images against whose `labels` some mistake counts."""
    if hidden := model.with_enough_memory(lambda: _count_hidden(model, x, labels)):
        findings.warn(
            "saturated",
            f"On {hidden} of the first {len(x)} images, the score of the class that --errors aims at has no gradient,"
            " as when a model rounds its probabilities or keeps only its top classes. The figures may be too high."
            f" Return all the logits instead. {ADVICE}",
        )
