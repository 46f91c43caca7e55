"""CUDA graphs."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from muonbench.errors import brief
from muonbench.runtime.memory import is_out_of_memory

log = logging.getLogger(__name__)


class _Pool(NamedTuple):
    """Memory that graphs share, and the stream that they must all be captured on to reuse it."""

    device: torch.device
    handle: Any
    stream: torch.cuda.Stream


_WITH_A_GRAPH: "WeakSet[Captured]" = WeakSet()


def _pool_on(device: torch.device) -> _Pool:
    """One that a living graph uses, as torch frees a pool with its last graph.

    Sharing is safe because graphs run one at a time, and each one's outputs are copied out before the next runs.
    """
    shared = [each.pool for each in _WITH_A_GRAPH if each.pool.device == device]
    return shared[0] if shared else _Pool(device, torch.cuda.graph_pool_handle(), torch.cuda.Stream())


@contextmanager
def _raising_on_host_syncs() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch warns that this check misses some.
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _undone_on_failure(pool: _Pool) -> Iterator[None]:
    """torch 2.11 leaves the generator and the allocator as if a failed capture still went on, and both then raise."""
    generator = torch.cuda.default_generators[pool.device.index]
    spare_state = generator.clone_state()
    try:
        yield
    except Exception:
        generator.graphsafe_set_state(spare_state)
        with suppress(RuntimeError, TypeError):  # A later torch has done this itself.
            torch._C._cuda_endAllocateToPool(pool.device.index, pool.handle)
        raise


class Captured:
    """A function of CUDA tensors, recorded as one graph for the shapes of its first call and replayed after.

    A function that can't be recorded, as it waits for the host, is called as it is.
    """

    pool: _Pool

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.inputs is None:
            self.inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.device(inputs[0].device):
                self._capture(self.inputs)
        if self.graph is None or [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self.inputs]:
            return self.function(*inputs)
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return tuple(tensor.clone() for tensor in self.outputs)

    def _capture(self, inputs: list[Tensor]) -> None:
        self.pool = _pool_on(inputs[0].device)
        self.pool.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.pool.stream):  # Unlike `graph`, this also ends when a capture fails.
            # Compilation and cuDNN's autotuning sync with the host, so they must be over before the capture.
            for _ in range(2):
                self.function(*inputs)
            try:
                self._record(inputs)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                log.warning("The attack cannot be recorded as a CUDA graph (%s). It runs without one.", brief(error))
        torch.cuda.current_stream().wait_stream(self.pool.stream)

    def _record(self, inputs: list[Tensor]) -> None:
        with _raising_on_host_syncs():  # That is the usual cause of a failure, and here it leaves nothing to undo.
            self.function(*inputs)
        graph = torch.cuda.CUDAGraph()
        options = {"pool": self.pool.handle, "stream": self.pool.stream, "capture_error_mode": "thread_local"}
        with _undone_on_failure(self.pool), torch.cuda.graph(graph, **options):
            self.outputs = self.function(*inputs)
        self.graph = graph
        _WITH_A_GRAPH.add(self)
