"""Other people's weight files, matched to a network strictly: a key that does not fit is never skipped."""

import argparse
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.checkpoint import load_tensors
from muonbench.errors import MuonbenchError, brief

_WRAPPERS = ("module.", "model.", "_orig_mod.")
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "weights")


def _unpickle(path: Path, trust_code: bool) -> Any:
    with path.open("rb") as file:
        if file.read(64).lstrip().startswith((b"<", b"\xef\xbb\xbf<", b"version https://git-lfs")):
            raise MuonbenchError(f"{path} is a web page or a Git LFS pointer, not weights: download the file itself")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trust_code)
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise MuonbenchError(
                f"{path} is a pickle that runs Python code when opened. If you trust it, pass --trust-code"
            ) from None
        raise MuonbenchError(f"{path} is truncated or is not a PyTorch weights file ({brief(error)})") from error


def read_weights(path: Path, trust_code: bool = False) -> dict[str, Tensor]:
    if not path.is_file():
        raise MuonbenchError(f"there is no weights file at {path}")
    content = load_tensors(path)[0] if path.suffix.lower() == ".safetensors" else _unpickle(path, trust_code)
    while True:
        if isinstance(content, nn.Module):
            content = content.state_dict()
        if not isinstance(content, Mapping):
            raise MuonbenchError(f"{path} holds a {type(content).__name__}, not named weights")
        if content and all(isinstance(value, Tensor) for value in content.values()):
            return dict(content)
        inner = next((key for key in _CONTAINERS if isinstance(content.get(key), Mapping | nn.Module)), None)
        if inner is None:
            raise MuonbenchError(f"cannot tell which entry of {path} holds the weights: {_some(list(content))}")
        content = content[inner]


def _some(names: list[Any]) -> str:
    return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _bare(name: str) -> str:
    name = name.replace("._orig_mod.", ".")
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name


def load_strictly(
    network: nn.Module, weights: Mapping[str, Tensor], source: object, optional: Iterable[str] = ()
) -> None:
    """The `optional` keys keep the network's own values where `weights` lacks them."""
    expected = network.state_dict()
    if set(weights) != set(expected):
        own = {_bare(name): name for name in expected}
        renamed = {own.get(_bare(name), name): tensor for name, tensor in weights.items()}
        weights = renamed if len(renamed) == len(weights) else weights
    # Files from before PyTorch 0.4.1 lack BatchNorm's step counter, which eval mode never reads.
    counters = (name for name in expected if name.endswith("num_batches_tracked"))
    weights = {name: expected[name] for name in (*counters, *optional)} | dict(weights)
    faults = {
        "missing keys": [name for name in expected if name not in weights],
        "unexpected keys": [name for name in weights if name not in expected],
        "wrong shapes": [
            f"{name} {tuple(weights[name].shape)} for {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    if any(faults.values()):
        causes = "; ".join(f"{kind}: {_some(names)}" for kind, names in faults.items() if names)
        raise MuonbenchError(f"{source} does not fit the architecture. {causes}")
    network.load_state_dict(weights)
