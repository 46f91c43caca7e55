"""What Apple's `mps` device refuses to compute."""

from functools import cache
from importlib.resources import files

import torch
import yaml

aten = torch.ops.aten

LACKING_IN_THE_OLDEST_TORCH = {
    "_cdist_backward",
    "_linalg_eigh",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa_backward",
    "geqrf",
    "grid_sampler_2d_backward",
    "index_reduce",
    "linalg_lstsq",
    "linalg_matrix_exp",
    "linalg_qr",
    "poisson",
}
"""Operations that torch 2.11 has no MPS kernel for, and a later torch has."""


@cache
def lacking_kernels():
    """The operations for which torch's own table lists a kernel for the CPU, and none that serves MPS."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def backends(entry):
        listed = {name.strip() for names in entry.get("dispatch", {}) for name in names.split(",")}
        if "ufunc_inner_loop" in entry:
            listed.add("CPU")
        if "structured_delegate" in entry:
            listed |= backends(entries[entry["structured_delegate"]])
        return listed

    def is_lacking(entry):
        listed = backends(entry)
        return "CPU" in listed and not any(name == "MPS" or name.startswith("Composite") for name in listed)

    return {name for name, entry in entries.items() if is_lacking(entry)}


def check_kernel(func, args):
    name = func.name().removeprefix("aten::")
    if name in lacking_kernels() or func.overloadpacket.__name__ in LACKING_IN_THE_OLDEST_TORCH:
        raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for the MPS device")
    if func is aten._adaptive_avg_pool2d.default:
        sides = zip(args[0].shape[-2:], args[1], strict=True)
        if any(max(pair) % min(pair) for pair in sides):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")


def check_dtype(tensor):
    """For every result. One that goes to the host counts too, as some versions of torch fill it with zeros."""
    if tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64")
