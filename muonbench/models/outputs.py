"""Finding the logits in whatever a network returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from muonbench.errors import MuonbenchError


def _fits(value: Any, count: int) -> bool:
    """Whether `value` could be the logits of `count` images. Axes of length 1 may follow the classes."""
    shaped = isinstance(value, Tensor) and value.ndim >= 1 and value.shape[0] == count and set(value.shape[2:]) <= {1}
    return shaped and value.is_floating_point()


def _pick(output: Any, count: int, training: bool) -> Any:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if named is not None:
        return named
    if not isinstance(output, Mapping | tuple | list):
        return output
    parts = output.items() if isinstance(output, Mapping) else enumerate(output)
    fitting = {key: value for key, value in parts if _fits(value, count)}
    # A network that is clear in eval mode adds its auxiliary heads after the main one in train mode.
    if len(fitting) == 1 or (fitting and training):
        return next(iter(fitting.values()))
    key = next(iter(fitting), 0)
    raise MuonbenchError(
        f"the model must return logits, not a {type(output).__name__} in which {len(fitting)} entries could be them."
        f" Wrap it to say which: lambda x: model(x)[{key!r}], or a module whose forward returns self.model(x)[{key!r}]"
    )


def find_logits(output: Any, images: Tensor, training: bool) -> Tensor:
    """(batch, outputs), from a tensor, from `.logits` or `["logits"]`, or from the one entry that has their shape."""
    count = images.shape[0]
    logits = _pick(output, count, training)
    if not _fits(logits, count):
        found = f"a {type(logits).__name__}"
        found = f"{logits.dtype} of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else found
        raise MuonbenchError(
            f"the model must return (batch, classes) logits as floats, not {found} for {count} images. Wrap it in a"
            " function or a module that does"
        )
    if training and logits is not output:  # DDP expects a gradient for every parameter, an auxiliary head's too.
        others = (each for each in tree_leaves(output) if isinstance(each, Tensor) and each is not logits)
        logits = logits + 0 * sum(each.sum() for each in others if each.requires_grad)
    return logits if logits.ndim == 2 else logits.reshape(count, -1)


def two_classes(output: Tensor, is_probability: bool) -> Tensor:
    """One output stands for class 1, and class 0 is its opposite."""
    return torch.cat([1 - output if is_probability else torch.zeros_like(output), output], 1)


def finite_masks(logits: Tensor) -> Tensor:
    """A class that is masked with −∞ gets the lowest float instead. A row with no finite logit stays as it is."""
    masked = logits.isneginf() & logits.isfinite().any(1, keepdim=True)
    return logits.masked_fill(masked, torch.finfo(logits.dtype).min)
