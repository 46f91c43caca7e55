"""An ONNX file as a module, and the differentiable twins that can be made of it."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, brief
from muonbench.formats.documents import validate
from muonbench.models.adapter import Adapter, Convention
from muonbench.models.onnx.files import OnnxFile, onnx_library, read_onnx
from muonbench.models.onnx.folding import fold
from muonbench.models.onnx.ports import OnnxOptions, Ports, read_ports

_FATAL_ONLY = 4
"""onnxruntime's level of logging. It raises every error too."""


class _Session:
    """onnxruntime on one file. It changes no more, so the copies of a model share it."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        runtime = onnx_library("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        # Waiting threads would take the cores from torch, which runs the twin in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.runtime = runtime.InferenceSession(file.model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime has its own kinds.
            raise MuonbenchError(
                f"{file.path} is damaged, or needs more than this onnxruntime has ({brief(error)})"
            ) from error

    def __deepcopy__(self, memo: Any) -> "_Session":
        return self


class _Graph(nn.Module):
    def __init__(self, session: _Session, ports: Ports) -> None:
        super().__init__()
        self.session = session
        self.ports = ports

    def forward(self, images: Tensor) -> Tensor:
        ports = self.ports
        values = ports.arranged(images.detach().cpu()).numpy()
        if ports.takes_integers:
            values = values.round().clip(np.iinfo(ports.dtype).min, np.iinfo(ports.dtype).max)
        (scores,) = self.session.runtime.run([ports.output], {ports.input: np.ascontiguousarray(values, ports.dtype)})
        return _with_batch(torch.tensor(scores, dtype=torch.float32, device=images.device), images)


def _with_batch(scores: Tensor, images: Tensor) -> Tensor:
    """A graph for one image may drop the axis of the batch."""
    return scores[None] if scores.ndim <= 1 and len(images) == 1 else scores


def _in_batches_of(size: int | None) -> Convention:
    return Convention(least_batch=size or 1, largest_batch=size)


class _Converted(nn.Module):
    def __init__(self, model: Any, ports: Ports) -> None:
        super().__init__()
        self.ports = ports
        with warnings.catch_warnings(action="ignore"):
            self.graph = onnx_library("onnx2pytorch").ConvertModel(model, experimental=True)

    def forward(self, images: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # Of how the converter indexes.
            return _with_batch(self.graph(self.ports.arranged(images)), images)


class OnnxTwin(Adapter):
    """Takes what its file takes. Its outputs are those of the file before a last softmax or sigmoid."""

    def __init__(self, model: Any, ports: Ports, any_batch: bool) -> None:
        folded = fold(model, ports, any_batch)
        super().__init__(_Converted(folded.model, ports), _in_batches_of(None if any_batch else ports.batch))
        self.activation = folded.activation
        self.rounds = folded.rounds
        self.eval().requires_grad_(False)


class OnnxNetwork(Adapter):
    """Takes a batch of any size, with its channels first. Its answers are onnxruntime's, and have no gradients."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        file = read_onnx(path)
        session = _Session(file)
        ports = read_ports(file, validate(OnnxOptions, options, f"the options of {path}"))
        # Such a node takes its range from the whole batch, so that an image's answer would depend on the others.
        is_dynamic = any(node.op_type.startswith("DynamicQuantize") for node in file.model.graph.node)
        super().__init__(_Graph(session, ports), _in_batches_of(ports.batch or (1 if is_dynamic else None)))
        self._session = session
        self.ports = ports
        sha = hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in file.contents.values()))
        # The hash of a model is that of its tensors, for which this one stands.
        self.register_buffer("sha256", torch.tensor(list(sha.digest()), dtype=torch.uint8), persistent=False)

    @property
    def file(self) -> OnnxFile:
        return self._session.file

    def twin(self, any_batch: bool) -> OnnxTwin:
        """It is not proved yet, and converting may raise anything."""
        return OnnxTwin(self.file.model, self.ports, any_batch)
