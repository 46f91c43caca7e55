"""Tensors on disk. Everything that muonbench writes is safetensors; no pickle is ever written."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, brief
from muonbench.store import write_atomic

STATE_VERSION = 1


def raw_bytes(tensor: Tensor) -> memoryview:
    # A tensor of one element counts as contiguous whatever its stride, and `view` then refuses it.
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def module_digest(model: nn.Module) -> str:
    """SHA-256 of a module's parameters and buffers, whatever their device and memory layout."""
    sha = hashlib.sha256()
    for name, tensor in sorted((dict(model.named_parameters()) | dict(model.named_buffers())).items()):
        sha.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha.update(raw_bytes(tensor))
    return sha.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: dict[str, str] | None = None) -> None:
    # Copies, because safetensors takes neither channels-last nor shared storage.
    plain = {k: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, t in tensors.items()}
    write_atomic(path, safetensors.torch.save(plain, header))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        content = path.read_bytes()  # `safe_open` takes only paths that are UTF-8.
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(content).items()}
        return tensors, json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    except FileNotFoundError:
        raise MuonbenchError(f"{path} is missing") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise MuonbenchError(f"{path} is truncated or is not a safetensors file ({brief(error)})") from error


def _checksum(tree: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(tree.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(raw_bytes(tensors[name]), crc)
    return f"{crc:08x}"


def _pack(value: Any, tensors: dict[str, Tensor], path: Path) -> Any:
    # Not a closure: one that calls itself is a cycle, which would keep `tensors` in memory.
    pack = partial(_pack, tensors=tensors, path=path)
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[pack(key), pack(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [pack(item) for item in value]}
    if isinstance(value, list):
        return [pack(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise MuonbenchError(f"cannot store a {type(value).__name__} in {path}: state holds tensors and plain values")


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    unpack = partial(_unpack, tensors=tensors)
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": items}:
            return {unpack(key): unpack(item) for key, item in items}
        case {"tuple": items}:
            return tuple(map(unpack, items))
        case {"dtype": name}:
            return getattr(torch, name)
        case list():
            return list(map(unpack, value))
    return value


def save_state(path: Path, state: Any) -> None:
    """Nested dicts, lists, tuples, scalars and tensors: the tensors in the body, the rest as JSON in the header."""
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_pack(state, tensors, path))
    header = {"format": "muonbench.state", "version": str(STATE_VERSION), "tree": tree}
    save_tensors(path, tensors, header | {"crc32": _checksum(tree, tensors)})


def load_state(path: Path) -> Any:
    tensors, header = load_tensors(path)
    if header.get("format") != "muonbench.state":
        raise MuonbenchError(f"{path} is not a muonbench state file")
    if header.get("version") != str(STATE_VERSION):
        raise MuonbenchError(f"{path} has the newer format version {header.get('version')}: upgrade muonbench")
    if header.get("crc32") != _checksum(header.get("tree", ""), tensors):
        raise MuonbenchError(f"{path} is damaged: its checksum does not match")
    return _unpack(json.loads(header["tree"]), tensors)
