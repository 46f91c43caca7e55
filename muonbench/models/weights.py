"""Other people's weight files, matched to a network strictly: a key that does not fit is never skipped."""

import argparse
import pickle
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from muonbench.checkpoint import load_tensors
from muonbench.errors import MuonbenchError, brief, some
from muonbench.models.exported import export_format

_WRAPPERS = ("module.", "model.", "_orig_mod.")
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.float64(0).__reduce__()[0]]
_HARMLESS += [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)]
"""What checkpoints often hold beside their weights: the arguments of a run, and NumPy scalars."""


def _unpickle(path: Path, trust_code: bool) -> Any:
    with path.open("rb") as file:
        if file.read(64).lstrip().startswith((b"<", b"\xef\xbb\xbf<", b"version https://git-lfs")):
            raise MuonbenchError(f"{path} is a web page or a Git LFS pointer, not weights: download the file itself")
    if (kind := export_format(path)) and (kind != "TorchScript" or not trust_code):
        raise MuonbenchError(f"{path} is a whole {kind} model: give it as the source, as in `muonbench import {path}`")
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=not trust_code)
    except (ModuleNotFoundError, AttributeError) as error:
        raise MuonbenchError(
            f"{path} needs code that is not here ({brief(error)}). Install it, or save the model's state_dict() alone"
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise MuonbenchError(
                f"{path} is a pickle that runs Python code when opened. If you trust it, pass --trust-code"
            ) from None
        raise MuonbenchError(f"{path} is truncated or is not a PyTorch weights file ({brief(error)})") from error


class Checkpoint(NamedTuple):
    path: Path
    content: Any
    header: dict[str, str]
    """The metadata of a safetensors file."""


def read_checkpoint(path: Path, trust_code: bool = False) -> Checkpoint:
    if not path.is_file():
        raise MuonbenchError(f"there is no weights file at {path}")
    if path.suffix.lower() == ".safetensors":
        return Checkpoint(path, *load_tensors(path))
    return Checkpoint(path, _unpickle(path, trust_code), {})


def bare(name: str) -> str:
    """Without the prefixes that DataParallel, torch.compile and common wrappers add."""
    name = name.replace("._orig_mod.", ".")
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name


def _without_additions(weights: Mapping[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """Pruning splits a weight into its values and a mask, and the profiler thop adds counters. This undoes both."""
    plain = dict(weights)
    for name in weights:
        stem = name.removesuffix("_orig")
        if stem != name and bare(stem) in expected and f"{stem}_mask" in weights:
            plain[stem] = plain.pop(name) * plain.pop(f"{stem}_mask")
        elif name.rpartition(".")[2] in ("total_ops", "total_params") and bare(name) not in expected:
            del plain[name]
    return plain


def fitted(
    network: nn.Module, weights: Mapping[str, Tensor], optional: Iterable[str] = ()
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """`weights` under the network's own names, and by kind the names that do not fit.

    The `optional` keys keep the network's own values where `weights` lacks them.
    """
    expected = network.state_dict(keep_vars=True)
    if set(weights) != set(expected):
        weights = _without_additions(weights, {bare(name) for name in expected})
        by_bare_name = {bare(name): name for name in expected}
        renamed = {by_bare_name.get(bare(name), name): tensor for name, tensor in weights.items()}
        weights = renamed if len(renamed) == len(weights) else weights
    # Files from before PyTorch 0.4.1 lack BatchNorm's step counter, which eval mode never reads.
    counters = (name for name in expected if name.endswith("num_batches_tracked"))
    # safetensors stores a tied weight under only one of its names.
    tied = {id(tensor): weights[name] for name, tensor in expected.items() if name in weights}
    filled = {name: tied[id(tensor)] for name, tensor in expected.items() if id(tensor) in tied}
    weights = {name: expected[name].detach() for name in (*counters, *optional)} | filled | dict(weights)
    faults = {
        "missing keys": [name for name in expected if name not in weights],
        "unexpected keys": [name for name in weights if name not in expected],
        "wrong shapes": [
            f"{name} {tuple(weights[name].shape)} for {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    return weights, {kind: names for kind, names in faults.items() if names}


def _refuse_state_of_a_batch(network: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """If every parameter fits, a buffer that differs only along its first axis was last filled by a batch."""
    if any(name not in weights or weights[name].shape != each.shape for name, each in network.named_parameters()):
        return
    for name, buffer in network.named_buffers():
        stored = weights.get(name, buffer).shape
        if stored != buffer.shape and len(stored) > 1 and (stored[1:] == buffer.shape[1:] or buffer.numel() <= 1):
            raise MuonbenchError(
                f"{source} still holds state from a batch of {stored[0]} images, in the buffer {name}. Register that"
                " with persistent=False and take it out of the file, and reset it at the start of the model's forward()"
            )


def load_strictly(
    network: nn.Module, weights: Mapping[str, Tensor], source: object, optional: Iterable[str] = ()
) -> None:
    weights, faults = fitted(network, weights, optional)
    if faults:
        _refuse_state_of_a_batch(network, weights, source)
        causes = "; ".join(f"{kind}: {some(names)}" for kind, names in faults.items())
        raise MuonbenchError(
            f"{source} does not fit the architecture. {causes}. Check the architecture, its options and its classes"
        )
    network.load_state_dict(weights)
