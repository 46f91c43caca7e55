"""Watches a model run on an ordinary tensor, and writes down each operation of torch's that it calls.

The model is told nothing and nothing is refused to it, so it takes the path that it always takes.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_READ_ONLY_THE_SHAPE = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_empty_strided"),
    *("new_zeros", "new_ones", "new_full", "_assert_tensor_metadata"),
}
_READ_MEMORY = {
    *("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "_typed_storage"),
    *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "apply_", "map_", "map2_"),
}
"""Methods that get at a tensor's values without an operation of torch's."""
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
"""Functions that do the same to the tensors in a list."""


@dataclass(eq=False)
class Snapshot:
    """A tensor as it was at one moment: its values, and where in which block of memory they lay."""

    data: Tensor
    block: Any = None
    """None for a tensor that is not laid out in strides, such as a sparse one."""
    strides: tuple[int, ...] = ()
    offset: int = 0


@dataclass
class Step:
    name: str
    arguments: dict[str, Any]
    """By name, with a `Snapshot` from before the call for each tensor."""
    function: Any = None
    """None where values were read without an operation."""
    outputs: list[Snapshot] = field(default_factory=list)
    """What it returned, and what else it wrote to."""


@dataclass
class Recording:
    images: Snapshot
    steps: list[Step]
    output: Snapshot


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._bases: dict[Any, Any] = {}
        """The view of a tensor subclass may have a storage object of its own. This leads from that to its base's."""
        self._uncopied: dict[Any, list[Snapshot]] = defaultdict(list)
        """By block. A snapshot gets a copy of its values only when they are about to be overwritten."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import its compiler, which takes longer than the trace."""
        return False

    def _block(self, tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage() if _is_strided(tensor) else None
        return self._bases.get(storage, storage)

    def snapshot(self, tensor: Tensor) -> Snapshot:
        if not _is_strided(tensor):
            return Snapshot(tensor)
        snapshot = Snapshot(tensor.detach(), self._block(tensor), tensor.stride(), int(tensor.storage_offset()))
        self._uncopied[snapshot.block].append(snapshot)
        return snapshot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _READ_ONLY_THE_SHAPE or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.namespace == "aten" and (func.is_view or name in _UNDECLARED_VIEWS):
            result = func(*args, **kwargs)
            for view in filter(_is_strided, _tensors(result)):
                self._bases[self._block(view)] = self._block(args[0]) if _is_strided(args[0]) else self._block(view)
            return result
        step = Step(name.removesuffix("_"), {}, func)
        written = []
        for place, declared in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(declared.name, declared.default_value)
            step.arguments[declared.name] = tree_map_only(Tensor, self.snapshot, given)
            if declared.alias_info and declared.alias_info.is_write:
                written += _tensors(given)
        for tensor in written:
            for snapshot in self._uncopied.pop(self._block(tensor), []):
                snapshot.data = snapshot.data.clone()
        # A step that raises stays without outputs: whether it raises is something that Python has learnt.
        self.steps.append(step)
        result = func(*args, **kwargs)
        outputs = _tensors(result) + [tensor for tensor in written if tensor is not result]
        step.outputs = [self.snapshot(tensor) for tensor in outputs]
        return result


class _MemoryWatch(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _READ_MEMORY or name in _READ_LISTS:
            read = [each for each in (*args, *kwargs.values()) if name in _READ_MEMORY or not isinstance(each, Tensor)]
            self.recorder.steps.append(Step(name, {"read": [self.recorder.snapshot(each) for each in _tensors(read)]}))
        return func(*args, **kwargs)


@contextmanager
def _operation_by_operation() -> Iterator[None]:
    """Compilers would fuse torch's basic operations, and inference mode would not break functions down into them."""
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, torch.jit.optimized_execution(False), torch.inference_mode(False), torch.no_grad():
        yield


def record(model: Callable[[Tensor], Tensor], images: Tensor) -> Recording:
    recorder = _Recorder()
    with _operation_by_operation():
        images = images.clone()
        before = recorder.snapshot(images)
        with _MemoryWatch(recorder), recorder:
            output = model(images)
        return Recording(before, recorder.steps, recorder.snapshot(output))
