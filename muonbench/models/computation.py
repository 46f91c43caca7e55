"""A model's identity: a hash of what it computes, which equal weights alone do not settle.

The model runs once on fixed noise, and every tensor operation is noted with its constants, its weights and where its
inputs came from. So another activation, normalisation or defence gives another identity, while another processor,
class name or wrapper does not.
"""

import hashlib
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from muonbench.checkpoint import raw_bytes
from muonbench.runtime.code_digest import code_digest
from muonbench.runtime.randomness import forked, generator

_LEAVING_TORCH = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__int__", "__index__"}
)
"""After one of these, Python code that the trace can't see may act on a value."""


class _Trace(TorchFunctionMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.sha, self.whole = hashlib.sha256(), True
        self.tensors: list[Tensor] = []
        """Holding them keeps their ids from being used again."""
        self.places: dict[int, int] = {}
        self._number(images)

    def _number(self, tensor: Tensor) -> None:
        self.places[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)

    def _note(self, value: Any) -> None:
        if isinstance(value, Tensor) and id(value) in self.places:
            self.sha.update(f"#{self.places[id(value)]},".encode())
        elif isinstance(value, Tensor):
            self.sha.update(raw_bytes(value.to_dense()))
        elif isinstance(value, bool | int | float | str | slice | torch.dtype):
            self.sha.update(f"{value!a},".encode())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        self.whole &= name not in _LEAVING_TORCH
        if made or name == "__setitem__":
            for value in (name, *tree_leaves((args, kwargs))):
                self._note(value)
        for tensor in made:
            self._number(tensor)
        return result


@torch.no_grad()
def computation_digest(model: nn.Module, shape: tuple[int, int, int], device: torch.device) -> str:
    """`model` is an adapter, in eval mode. Where the trace can't follow it, its code and attributes count as well."""
    images = torch.rand(1, *shape, generator=generator("identity")).to(device)
    compiled = "torch._dynamo" in sys.modules  # Importing it takes a second.
    eager = torch.compiler.set_stance("force_eager") if compiled else nullcontext()
    with eager, forked(device, "identity"), _Trace(images) as trace:
        logits = model(images)
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
    if scripted or not trace.whole or id(logits) not in trace.places:
        # Rounded, so that the last bits, in which processors differ, seldom count.
        trace.sha.update(code_digest(model, logits.bfloat16()).encode())
    return trace.sha.hexdigest()
