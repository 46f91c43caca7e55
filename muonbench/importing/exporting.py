"""`muonbench export`: a model as one file that runs without muonbench."""

import hashlib
import io
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import muonbench
from muonbench.data.catalog import usual_class_names
from muonbench.errors import MuonbenchError, from_extra, located
from muonbench.formats.manifest import Manifest
from muonbench.models.folder import open_model
from muonbench.runtime.randomness import generator
from muonbench.store import file_digest, require_replaceable, write_atomic

_FORMAT = "muonbench.export"
_BATCHES = (1, 2, 5)
_TOLERANCE = 1e-3
"""Of the largest logit."""

Runner = Callable[[Tensor], Tensor]


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _program(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    export = partial(torch.export.export, model, (images[:3].clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    try:
        return export()
    except Exception:  # A forward that calls len(x) keeps a free batch size only when its bytecode is traced.
        return export(strict=True)


def _as_pt2(model: nn.Module, images: Tensor) -> tuple[bytes, Runner]:
    program = _program(model, images)
    for node in program.graph.nodes:  # These name the files of this machine.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(model: nn.Module, images: Tensor) -> tuple[bytes, Runner]:
    runtime, _ = (from_extra(name, "onnx", "ONNX export needs") for name in ("onnxruntime", "onnxscript"))
    names: Any = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": ({0: "batch"},)}
    written: Any = torch.onnx.export(_program(model, images), (images[:3],), **names)
    proto = written.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]
    content = proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


_WRITERS = {".pt2": _as_pt2, ".onnx": _as_onnx}


def _description(manifest: Manifest, content: bytes) -> dict[str, Any]:
    spec = manifest.preprocessing
    return {
        "format": _FORMAT,
        "muonbench": muonbench.__version__,
        "model": manifest.name,
        "weights_sha256": manifest.weights_sha256,
        "file_sha256": hashlib.sha256(content).hexdigest(),
        "input": "float32 (batch, channels, height, width) in [0,1]. The normalisation is inside the model.",
        "output": "logits (batch, classes)",
        **spec.model_dump(mode="json", exclude={"mean", "std"}),
        "resize_to": [int(side / spec.crop_fraction + 1e-6) for side in spec.shape[1:]],
        "classes": manifest.classes,
        "class_names": manifest.class_names or usual_class_names(manifest.dataset),
    }


def _require_free(out: Path, beside: Path) -> None:
    """Only a file that an earlier export describes is replaced."""
    require_replaceable(beside, f'"format": "{_FORMAT}"', "the description of an export")
    if out.exists() and not (out.is_file() and beside.is_file() and file_digest(out) in beside.read_text("utf-8")):
        raise MuonbenchError(
            f"{out} exists and is not an earlier export, so it is kept. Delete it, or use another --out"
        )


@torch.no_grad()
def export(path: Path, out: Path, trust_code: bool = False) -> tuple[Path, float]:
    """Nothing is written unless the file, once reopened, gives the model's logits at several batch sizes.

    Returns the description that is written beside it, and the largest difference in a logit.
    """
    if (write := _WRITERS.get(out.suffix.lower())) is None:
        raise MuonbenchError(f"cannot tell the format from {out.name}: give --out a name that ends in .pt2 or .onnx")
    _require_free(out, beside := out.with_name(f"{out.name}.json"))
    model, manifest = open_model(path, trust_code)
    images = torch.rand(sum(_BATCHES), *manifest.preprocessing.shape, generator=generator("export"))
    expected = [model.requires_grad_(False)(batch.clone()) for batch in images.split(_BATCHES)]
    try:
        with _quietly():
            content, run = write(model, images)
            found = [run(batch.clone()) for batch in images.split(_BATCHES)]
    except MuonbenchError:
        raise
    except Exception as error:  # Any Python may be in a forward.
        raise MuonbenchError(f"{manifest.name} cannot be exported for any batch size: {located(error)}") from error
    same_shape = [each.shape for each in found] == [each.shape for each in expected]
    difference = float((torch.cat(found) - torch.cat(expected)).abs().max()) if same_shape else math.inf
    if not difference <= _TOLERANCE * float(torch.cat(expected).abs().clamp_max(1e4).max()):
        raise MuonbenchError(
            f"the exported file would give other logits than {manifest.name} (by {difference:.3g}), so it was not"
            " written. A model that is randomised, or that computes outside torch, can't be exported"
        )
    write_atomic(out, content)
    write_atomic(beside, json.dumps(_description(manifest, content), indent=1) + "\n")
    return beside, difference
