"""The twin of a model that is an ONNX file, proved against that file."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, brief
from muonbench.models.classifier import Classifier
from muonbench.models.onnx.files import onnx_library
from muonbench.models.onnx.network import OnnxNetwork, OnnxTwin
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import generator

_TOLERANCE = 1e-3
"""A share of the largest output of an image."""
_LEAST_CORRELATION = 0.6
"""Between the outputs of a file that rounds and those of its twin, which does not. Even so loose a twin guides an
attack better than the file's noisy scores do."""
_NOISE = 0.03
_LEAST_PROBABILITY = 0.03
"""Rounding hides the logit behind a smaller one."""
_UNSEEN_ERROR = 0.25
"""Stands in for the error of a margin if no image that was tried has two likely classes."""


class NoTwin(MuonbenchError):
    """The graph could not be converted, or what was made of it computes something else."""


class ProvedTwin(NamedTuple):
    model: Classifier
    error: float
    """The usual difference between its margins and the file's. It is 0 unless the file rounds."""
    correlation: float
    """The correlation of its outputs with the file's."""


def onnx_network(model: nn.Module) -> OnnxNetwork | None:
    network = model.network if isinstance(model, Classifier) else None
    return network if isinstance(network, OnnxNetwork) else None


def _trial_images(images: Tensor) -> Tensor:
    """The images, noisy ones as an attack would make, and blends, which lie near the boundaries between classes."""
    noise = (torch.rand(images.shape, generator=generator("twin")).to(images) - 0.5).sign()
    blends = [images.lerp(images.roll(shift, 0), 0.47) for shift in (1, 2)]
    return torch.cat([images, (images + _NOISE * noise).clamp(0, 1), *blends])


def _on_the_scale_of(expected: Tensor, found: Tensor) -> Tensor:
    """An output of integers stands for real numbers by a scale and a shift, which a straight line recovers."""
    if not torch.equal(found, found.round()):
        return found
    centred = found - found.mean()
    return expected.mean() + centred * (expected.std() / centred.std().clamp_min(1e-30))


def _margin_error(logits: Tensor, found: Tensor, activation: str | None) -> float:
    """The root mean square of the difference in the lead of the top class over the next."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
        found = torch.cat([1 - found if activation else torch.zeros_like(found), found], 1)
        activation = activation and "Softmax"
    top = logits.topk(2).indices
    found = found.gather(1, top)
    visible = torch.ones_like(top[:, 0], dtype=torch.bool)
    if activation:
        visible = (found.minimum(1 - found) > _LEAST_PROBABILITY).all(1)
        found = found.log() if activation == "Softmax" else found.logit()
    errors = (found - logits.gather(1, top)).diff()[visible]
    return float(errors.square().mean().sqrt()) if len(errors) >= 4 else _UNSEEN_ERROR


def _error_and_correlation(twin: OnnxTwin, inputs: Tensor, found: Tensor) -> tuple[float, float]:
    """`found` are the file's outputs for these `inputs`, which go to the twin in batches of two sizes."""
    logits = torch.cat([twin(part) for part in (inputs[:1], inputs[1:])])
    if logits.shape != found.shape:
        raise NoTwin("the converted graph gives outputs of another shape than the file")
    expected = {"Softmax": logits.softmax(1), "Sigmoid": logits.sigmoid(), None: logits}[twin.activation]
    if not twin.rounds:
        sizes = found.abs().clamp_max(1e4).amax(1, keepdim=True)
        if not (((expected - found).abs() <= _TOLERANCE * (sizes + sizes.mean())) | (expected == found)).all():
            raise NoTwin(f"the converted graph differs from the file by {float((expected - found).abs().max()):.3g}")
        return 0.0, 1.0
    found = _on_the_scale_of(expected, found)
    ours, theirs = ((each - each.mean(0)).flatten() for each in (expected, found))
    correlation = float(torch.cosine_similarity(ours, theirs, 0))
    if not correlation >= _LEAST_CORRELATION:
        raise NoTwin(f"without its rounding, the graph's correlation with the file is {correlation:.2f}")
    return max(_margin_error(logits, found, twin.activation), 1e-6), correlation


@torch.no_grad()
def proved_twin(model: Classifier, network: OnnxNetwork, images: Tensor) -> ProvedTwin:
    """A copy of `model` with gradients, that gives the answers of its `network` around these images. Or `NoTwin`."""
    onnx_library("onnx2pytorch")  # Its absence is no fault of the graph.
    inputs = model.normalize(_trial_images(images))
    found = network(inputs)
    cause: Exception | None = None
    for any_batch in (True, False) if network.ports.batch else (True,):
        try:
            twin = network.twin(any_batch).to(images.device)
            with true_fp32(images.device):
                error, correlation = _error_and_correlation(twin, inputs, found)
            return ProvedTwin(Classifier(twin, model.preprocessing), error, correlation)
        except Exception as failure:  # The converter may raise anything on an operation that it lacks.
            if is_out_of_memory(failure):
                raise
            cause = failure
    raise cause if isinstance(cause, NoTwin) else NoTwin(brief(cause))  # type: ignore[arg-type]
