"""Processes started by torchrun. With one process, everything here is a no-op."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from muonbench.errors import MuonbenchError
from muonbench.store import locked

Value = TypeVar("Value")
_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Work as a single process, whatever group this one belongs to."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the process group that torchrun describes, unless the caller has."""
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized() and not _alone.get()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ours:
        # One rank can spend hours on a block of AutoAttack while the others wait.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
    failed = True
    try:
        yield
        failed = False
    finally:
        # NCCL's teardown waits for the other ranks, which wait for this one. Exiting lets torchrun end them all.
        if ours and not (failed and device.type == "cuda"):
            dist.destroy_process_group()


def gather(value: Value) -> list[Value]:
    """Every rank's `value`, on every rank. It is also a barrier."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def total(tensor: Tensor) -> Tensor:
    """The sum over ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def on_first(action: Callable[[], Value]) -> Value:
    """Run `action` on rank 0 alone. Every rank gets its result, or its refusal."""
    result: Any = None
    if rank() == 0:
        try:
            result = action()
        except MuonbenchError as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, MuonbenchError):
        raise result
    return result


@contextmanager
def exclusive(lock_file: Path, what: object) -> Iterator[None]:
    """Rank 0 holds the lock for the whole group."""
    with ExitStack() as stack:
        on_first(lambda: stack.enter_context(locked(lock_file, what)))
        yield
