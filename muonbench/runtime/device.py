"""Where work runs and at what precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any

import torch
from torch import nn

import muonbench
from muonbench.errors import MuonbenchError, brief, unknown
from muonbench.runtime import ranks
from muonbench.runtime.amx import FullTiles, has_amx

PRECISIONS = ("auto", "fp32", "bf16")


def has_native_bf16(device: torch.device) -> bool:
    """Elsewhere bf16 is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "fp32"
    compile: bool = False
    automatic: bool = field(default=False, compare=False)
    """Whether the precision was left to `choose`."""
    compile_is_automatic: bool = field(default=False, compare=False)
    """Whether `choose` turned `compile` on. An attack then compiles only if it is long enough to repay that."""
    channels_last: bool = field(default=True, compare=False)
    """Whether convs may take that layout."""

    @classmethod
    def choose(
        cls, device: str | torch.device | None = None, precision: str = "auto", compile: bool | None = None
    ) -> "Runtime":
        """Unless the caller says otherwise: CUDA when present, compilation on CUDA, and bf16 where it is native."""
        try:
            where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            if where.type == "cuda" and where.index is None:
                where = torch.device("cuda", ranks.local_rank())
            where = torch.empty(1, device=where).device  # With its index, as that of a model on it has.
        except (RuntimeError, AssertionError) as error:
            raise MuonbenchError(f"cannot use the device {device}: {brief(error)}") from error
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if automatic := precision == "auto":
            precision = "bf16" if has_native_bf16(where) else "fp32"
        compile_is_automatic = compile is None and where.type == "cuda"
        return cls(where, precision, bool(compile) or compile_is_automatic, automatic, compile_is_automatic)

    def keywords(self) -> dict[str, Any]:
        """For `train`, which chooses its runtime itself."""
        return {"device": self.device, "precision": self.precision, "compile": self.compile}

    @property
    def nominal_precision(self) -> str:
        """What names a record. `auto` counts as fp32 on every CPU, so that a study can move between processors."""
        return "fp32" if self.automatic and self.device.type == "cpu" else self.precision

    @property
    def path(self) -> str:
        """As messages call it."""
        return f"{'compiled' if self.compile else 'eager'} {self.precision}"

    @contextmanager
    def autocast(self) -> Iterator[None]:
        bf16 = self.precision == "bf16"
        tiles = FullTiles() if bf16 and not self.compile and has_amx(self.device) else nullcontext()
        # A cached cast of the weights would be frozen into a CUDA graph.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False), tiles:
            yield

    def describe(self) -> dict[str, Any]:
        cuda = self.device.type == "cuda"
        return {
            "muonbench": muonbench.__version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "timm", "pyautoattack")},
            "device": torch.cuda.get_device_name(self.device) if cuda else f"{self.device.type} {platform.machine()}",
            "threads": torch.get_num_threads(),
            "ranks": ranks.count(),
            "precision": self.precision,
            "tf32": False,
            "compile": self.compile,
        }


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in float64, or complex128, on its own device, or on the CPU if its device is Apple's, which has neither.

    It moves first and widens second. On Apple's device, some versions of torch give zeros for both in one `to`.
    """
    if tensor.device.type == "mps":
        tensor = tensor.cpu()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def first_float(model: nn.Module) -> torch.Tensor | None:
    """A tensor that tells the model's device and dtype."""
    return next((t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each activation, and the next pass faults it in again.

    This affects the whole process, so only the command line calls it.
    """
    # oneDNN and ideep each keep 1,024 kernels, and every new count of survivors adds some, scattered over that heap.
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, "256")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**30)
        mallopt(trim_threshold, 2**30)


def return_free_memory() -> None:
    """Small results that are kept leave holes in glibc's heap that no activation fits, so it grows with each batch."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
