"""`muonbench export`: a model as one file that runs without muonbench, and that carries the model's description."""

import hashlib
import io
import json
import logging
import math
import mmap
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

import muonbench
from muonbench.data.catalog import usual_class_names
from muonbench.data.fingerprints import pack
from muonbench.data.leaks import seen_in_training
from muonbench.errors import MuonbenchError, from_extra, located
from muonbench.formats.export import FORMAT, Description
from muonbench.formats.manifest import Manifest
from muonbench.importing.descriptions import described_beside, side_file
from muonbench.models.exported import has_torchscript
from muonbench.models.folder import open_torch_model
from muonbench.outputs import FileKind, writing
from muonbench.privacy import without_real_folders
from muonbench.runtime.randomness import generator
from muonbench.store import file_digest

_BATCHES = (1, 2, 5)
_TOLERANCE = 1e-3
"""A share of the largest logit."""
_SIGNATURE = f'"format": "{FORMAT}"'
_SHORTEST_PRIVATE_FOLDER = 6
"""A shorter name could stand among the bytes of the weights by chance."""

Runner = Callable[[Tensor], Tensor]
Converter = Callable[[torch.export.ExportedProgram, Tensor, str], tuple[bytes, Runner]]
"""From a program, images and the description, to the file's content and to that content opened again."""


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _program(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    """The model's graph for any batch size, without the stack traces, which name the files of this machine."""
    if has_torchscript(model):
        from torch._export.converter import TS2EPConverter

        model = TS2EPConverter(torch.jit.trace(model, images.clone()), (images.clone(),)).convert().module()
    trace = partial(torch.export.export, model, (images.clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    try:
        program = trace()
    except Exception:  # A forward that calls len(x) keeps a free batch size only when its bytecode is traced.
        program = trace(strict=True)
    for module in program.graph_module.modules():  # Branches, loops and autocast blocks have graphs of their own.
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    return program


def _as_pt2(program: torch.export.ExportedProgram, images: Tensor, description: str) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={FORMAT: description})
    content = file.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


def _clear_annotations(message: Any) -> None:
    """The ONNX exporter notes where each part came from, in every graph, function, node and value."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type and field.message_type.name != "TensorProto":
            for part in [value] if hasattr(value, "ListFields") else value:
                _clear_annotations(part)


def _as_onnx(program: torch.export.ExportedProgram, images: Tensor, description: str) -> tuple[bytes, Runner]:
    runtime = from_extra("onnxruntime", "onnx", "ONNX export needs")
    from_extra("onnxscript", "onnx", "ONNX export needs")
    names: Any = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": ({0: "batch"},)}
    converted: Any = torch.onnx.export(program, (images,), **names)
    proto = converted.model_proto
    _clear_annotations(proto)
    proto.metadata_props.add(key=FORMAT, value=description)
    content = proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


_CONVERTERS: dict[str, Converter] = {".pt2": _as_pt2, ".onnx": _as_onnx}


@torch.no_grad()
def converted(model: nn.Module, manifest: Manifest, suffix: str, description: str = "") -> tuple[bytes, float]:
    """The file's content, once that has given the model's logits at several batch sizes, and the largest difference."""
    images = torch.rand(sum(_BATCHES), *manifest.preprocessing.shape, generator=generator("export"))
    example = images[:3].clone()
    expected = [model.requires_grad_(False)(batch.clone()) for batch in images.split(_BATCHES)]
    try:
        with _quietly():
            content, run = _CONVERTERS[suffix](_program(model, example), example, description)
            found = [run(batch.clone()) for batch in images.split(_BATCHES)]
    except MuonbenchError:
        raise
    except Exception as error:  # Any Python may be in a forward.
        if has_torchscript(model):
            raise MuonbenchError(
                f"{manifest.name} is TorchScript that torch can't convert for export ({located(error)}). Import the"
                " Python model that it was made from, as a FILE.py:FUNCTION"
            ) from error
        raise MuonbenchError(f"{manifest.name} cannot be exported for any batch size: {located(error)}") from error
    same_shape = [each.shape for each in found] == [each.shape for each in expected]
    difference = float((torch.cat(found) - torch.cat(expected)).abs().max()) if same_shape else math.inf
    if not difference <= _TOLERANCE * float(torch.cat(expected).abs().clamp_max(1e4).max()):
        raise MuonbenchError(
            f"the exported file would give other logits than {manifest.name} (by {difference:.3g}), so it was not"
            " written. A model that is randomised, or that computes outside torch, can't be exported"
        )
    return content, difference


def _require_no_private_folder(content: bytes, model_folder: Path) -> None:
    """The exporters' own notes are gone by now, but a graph may also hold any text that the model's code gave it."""
    package = Path(muonbench.__file__).parent
    for folder in (model_folder.resolve(), Path.cwd(), os.path.expanduser("~"), sys.prefix, package):
        name = os.fsencode(os.path.join(folder, ""))
        if len(name) >= _SHORTEST_PRIVATE_FOLDER and name in content:
            raise MuonbenchError(
                f"the exported file would name your folder {folder}, so it was not written. Take that path out of the"
                " model's messages and labels"
            )


def _is_our_export(path: Path) -> bool:
    """It has its description inside, or else its side file has its hash."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_SIGNATURE.encode()) >= 0:
            return True
    beside = described_beside(path)
    return beside is not None and beside.file_sha256 == file_digest(path)


_EXPORT = FileKind("an earlier export", _is_our_export)
_SIDE_FILE = FileKind("the description of an export", _SIGNATURE)


def _describe(manifest: Manifest) -> Description:
    if manifest.training_images is None and (seen := seen_in_training(manifest)):
        manifest = manifest.model_copy(update={"training_images": pack(seen)})
    names = manifest.class_names or usual_class_names(manifest.dataset)
    return Description.of(manifest, names if len(names or ()) == manifest.classes else None, muonbench.__version__)


def _as_text(description: Description, without: str) -> str:
    return without_real_folders(json.dumps(description.model_dump(mode="json", exclude={without}), indent=1) + "\n")


def export(path: Path, out: Path, trust_code: bool = False) -> tuple[Path, float]:
    """Returns the side file, which repeats how to prepare an image, and the largest difference in a logit."""
    suffix = out.suffix.lower()
    if suffix not in _CONVERTERS:
        raise MuonbenchError(f"cannot tell the format from {out.name}: give --out a name that ends in .pt2 or .onnx")
    beside = side_file(out)
    _SIDE_FILE.require_replaceable(beside)
    _EXPORT.require_replaceable(out)
    model, manifest = open_torch_model(path, trust_code, "export")
    description = _describe(manifest)
    content, difference = converted(model, manifest, suffix, _as_text(description, without="file_sha256"))
    _require_no_private_folder(content, path)
    description.file_sha256 = hashlib.sha256(content).hexdigest()
    with writing() as output:
        output.file(beside, _as_text(description, without="manifest"), _SIDE_FILE)
        output.file(out, content, _EXPORT)
    return beside, difference
