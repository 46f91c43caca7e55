"""Whether the model of --gradients-from is a twin of the attacked one. The gradients of any other lead nowhere."""

import torch
from torch import Tensor, nn

from muonbench.arena.attacked_model import AttackedModel
from muonbench.errors import MuonbenchError

_WITH_SHARED_WEIGHTS, _WITH_OTHER_WEIGHTS = 0.85, 0.98
"""The least correlation of the logits. A defence moves them, but so little does a second training on the same data."""
_AGREEMENT = 0.8


def _have_other_weights(model: nn.Module, twin: nn.Module) -> bool:
    """Whether both show weights, and the largest of the twin's is not among the model's."""
    largest, own = max(twin.parameters(), key=Tensor.numel, default=None), list(model.parameters())
    if largest is None or not own:
        return False
    return not any(each.shape == largest.shape and torch.equal(each.to(largest), largest) for each in own)


@torch.no_grad()
def require_alike(model: AttackedModel, twin: AttackedModel, x: Tensor) -> None:
    with model.in_fp32():
        ours, theirs = (torch.cat([each.logits(part) for part in x.split(model.batch_size)]) for each in (model, twin))
    kept = model.criterion.real_classes(min(ours.shape[1], theirs.shape[1]))
    ours, theirs = (each[:, kept].cpu().double() for each in (ours, theirs))
    agreement = float((ours.argmax(1) == theirs.argmax(1)).double().mean())
    if len(ours.unique()) <= max(2, ours.numel() // 4):  # Votes or saturated probabilities, which show only the class.
        alike, measure = agreement >= _AGREEMENT, ""
    else:
        usable = (ours.amin(0) > ours.max() - 1e4) & (theirs.amin(0) > theirs.max() - 1e4)  # No masked class.
        centred = [each[:, usable] - each[:, usable].mean(1, keepdim=True) for each in (ours, theirs)]
        one, other = ((each - each.mean(0) if len(x) >= 4 else each).flatten() for each in centred)
        correlation = float(torch.cosine_similarity(one, other, 0))
        least = _WITH_OTHER_WEIGHTS if _have_other_weights(model.model, twin.model) else _WITH_SHARED_WEIGHTS
        alike = correlation >= least and agreement >= 0.5
        measure = f", and their logits have a correlation of {correlation:.2f}, where {least} is needed"
    if not alike:
        raise MuonbenchError(
            "the model of --gradients-from is no twin of the attacked one: they give the same class for"
            f" {agreement:.0%}"
            f" of the first {len(x)} images{measure}. Give the same network, with its weights and its normalisation,"
            " but without the step that hides the gradients. For any other model, use --surrogate"
        )
