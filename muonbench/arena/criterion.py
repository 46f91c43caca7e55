"""A `Criterion` on batches of labels and logits."""

from functools import lru_cache

import torch
from torch import Tensor

from muonbench.formats.criterion import Criterion

MASKED_LOGIT = 1e5
"""The search raises a logit that lies further under the highest, so that no loss overflows."""


@lru_cache(8)
def _table(criterion: Criterion, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The answers that count, and each label's row in that table. The labels that no pair names share the first."""
    named = [label for label in criterion.true_classes if label < classes]
    with torch.inference_mode(False):
        table = torch.tensor([[criterion.counts(label, each) for each in range(classes)] for label in [None, *named]])
        row_of_label = torch.zeros(classes, dtype=torch.long)
        row_of_label[named] = torch.arange(1, len(table))
        return table.to(device), row_of_label.to(device)


def counted(criterion: Criterion, labels: Tensor, classes: int) -> Tensor:
    """(batch, classes): the answers that would be a break."""
    table, row_of_label = _table(criterion, classes, labels.device)
    return table[row_of_label[labels]].scatter_(1, labels[:, None], False)


def is_break(criterion: Criterion, labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    if criterion.is_plain:
        return predicted != labels
    return counted(criterion, labels, classes).gather(1, predicted[:, None])[:, 0]


@lru_cache(8)
def most_targets(criterion: Criterion, classes: int) -> int:
    """The largest number of answers that count against one label."""
    table, row_of_label = _table(criterion, classes, torch.device("cpu"))
    itself = table[row_of_label, torch.arange(classes)]
    return int((table.sum(1)[row_of_label] - itself.long()).max())


def judged_logits(criterion: Criterion, logits: Tensor, labels: Tensor) -> Tensor:
    """The logits as if every harmless answer were the label: it gets the highest of them, and the others drop out.

    A point is then a break exactly if it looks misclassified, so every loss and attack serves any criterion. A target
    must pass all the harmless classes, so the gradient is shared among those that are nearly the highest.
    """
    if criterion.is_plain:
        return logits
    counts = counted(criterion, labels, logits.shape[1])
    values = logits.detach()
    harmless = values.masked_fill(counts, -torch.inf)
    highest = harmless.amax(1, keepdim=True)
    lowest = values.amin(1, keepdim=True) - MASKED_LOGIT
    judged = logits.where(counts, lowest)
    if logits.requires_grad:
        margin = highest - judged.detach().amax(1, keepdim=True)
        # A soft maximum at this temperature is too high by at most the margin, so it sharpens as a break comes near.
        temperature = margin.abs() / (~counts).sum(1, keepdim=True).clamp_min(2).log()
        shares = ((harmless - highest) / temperature.clamp_min(1e-20)).softmax(1)
        highest = highest + (shares * (logits - values).nan_to_num(0.0)).sum(1, keepdim=True)
    return judged.scatter(1, labels[:, None], highest)
