"""State that a model keeps from one call to the next, which would make its answer depend on the images before."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from muonbench.errors import MuonbenchError
from muonbench.runtime.randomness import all_forked

ADVICE = "Reset that state at the start of its forward()"


def _held_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its buffers, and the tensors in its other attributes, also inside lists and tables. Each has its name."""
    for name, value in (dict(module.named_buffers(recurse=False)) | vars(module)).items():
        for leaf in () if name == "_buffers" else tree_leaves(value):
            is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta
            if is_dense and not isinstance(leaf, nn.Parameter):
                yield name, leaf


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Passes inside leave no trace in the attributes and the buffers of the model's modules."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [value for attributes in holders for value in attributes.values() if type(value) in (list, dict)]
    contents = [holder.copy() for holder in holders]
    tensors = [(tensor, tensor.clone()) for module in model.modules() for _, tensor in _held_tensors(module)]
    try:
        yield
    finally:
        for holder, content in zip(holders, contents, strict=True):
            if isinstance(holder, list):
                holder[:] = content
            else:
                holder.update(content)
        for tensor, value in tensors:
            if not torch.equal(tensor, value):
                tensor.data = value


def require_stateless(model: nn.Module, image: Tensor) -> None:
    """A model keeps state if its answer depends on its earlier calls, but not once its attributes are put back."""

    def answer(images: Tensor) -> Tensor:
        with all_forked(image.device, "state"):
            return model(images.clone()).float().nan_to_num(0.0, 0.0, 0.0)

    def from_the_same_state() -> Tensor:
        with state_kept(model):
            return answer(image)

    def same(one: Tensor, other: Tensor) -> bool:
        return torch.allclose(one, other, rtol=1e-3, atol=1e-4 * float(one.abs().median()))

    first = answer(image)
    answer(image.flip(2, 3).roll(1, 1) / 2 + image.mean() / 4)
    again = answer(image)
    if not same(first, again) and same(from_the_same_state(), from_the_same_state()):
        raise MuonbenchError(
            "the model keeps state between calls, so its answer for an image depends on the images before it. " + ADVICE
        )


def held_batch_sizes(model: nn.Module) -> dict[int, str]:
    """The batch sizes that the model's tensors, other than its weights, could be left from, each with a tensor's name.

    The batch is a tensor's first axis or, in the state of a recurrent layer, its second.
    """
    sizes: dict[int, str] = {}
    for axis in (0, 1):
        for path, module in model.named_modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                continue
            for name, tensor in _held_tensors(module):
                if tensor.ndim > axis:
                    sizes.setdefault(tensor.shape[axis], f"{path}.{name}".lstrip("."))
    return sizes
