"""Per-sample losses that attacks maximise.

Each takes the logits, the labels and one more tensor with a row for each sample: the target classes of a targeted loss,
or the reference logits of a divergence. The other losses ignore it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with the true class at −∞."""
    return logits.scatter(1, labels[:, None], -torch.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The lead of the true class over its best rival: negative when misclassified."""
    return _pick(logits, labels) - rivals(logits, labels).amax(1)


def misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Logits that are not finite are wrong for every class, although their argmax is one."""
    return (logits.argmax(1) != labels) | ~logits.isfinite().all(1)


def cross_entropy(logits: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    """The log-odds of a wrong class, of which cross-entropy is the softplus.

    It orders points as cross-entropy does and its gradient points the same way, which is all that a normalised
    step uses, but it does not round to zero on a confident model.
    """
    return rivals(logits, labels).logsumexp(1) - _pick(logits, labels)


def carlini_wagner(logits: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    return -margin(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return _pick(logits, targets) - _pick(logits, labels)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The difference-of-logits ratio of Croce and Hein (arXiv:2003.01690). It needs four classes."""
    top = logits.topk(4).values
    return targeted_margin(logits, labels, targets) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def divergence(logits: Tensor, labels: Tensor, reference: Tensor) -> Tensor:
    """KL(reference ‖ prediction), from the logits of both."""
    log_reference = reference.log_softmax(1)
    return (log_reference.exp() * (log_reference - logits.log_softmax(1))).sum(1)


def finite(loss: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN loss is never the best, and a NaN gradient moves nothing."""
    return loss.nan_to_num(-torch.inf, torch.inf, -torch.inf), gradient.nan_to_num(0.0, 1e30, -1e30)
