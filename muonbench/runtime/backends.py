"""torch's global switches for TF32 and for cuDNN's tuning, each set for a while and then put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def _set(stack: ExitStack, backend: Any, precision: str) -> None:
    stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    backend.fp32_precision = precision


def _cudnn_allows_tf32() -> bool:
    """The older switch. With the newer ones cleared, reading it raises exactly when it is on."""
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return True


@contextmanager
def without_tf32() -> Iterator[None]:
    """Work in float32 keeps all its bits: no TF32 on a GPU, and none of the bf16 that a CPU may use in its place.

    torch has an older and a newer set of switches, and raises when code reads one that the other contradicts, as
    `cudnn.flags` does. So both sets are changed. A newer switch reads as its parent until it is set, so parents
    go first.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        for backend in (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul):
            _set(stack, backend, "none")
        stack.callback(setattr, cudnn, "allow_tf32", _cudnn_allows_tf32())
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, whose 10-bit mantissa can flip a close verdict."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def cudnn_tuning(enabled: bool) -> Iterator[None]:
    """Not `cudnn.flags`, which also resets every other switch of cuDNN."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def set_for_training(device: torch.device) -> Iterator[None]:
    """From the first pass on: cuDNN keeps the algorithm that it first chose for a shape, and so does a CUDA graph."""
    with true_fp32(device), cudnn_tuning(True):
        yield
