"""`muonbench.evaluate`."""

import copy
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from muonbench.attacks.base import Attack
from muonbench.data.images import Arrays, Split, checked_arrays
from muonbench.data.leaks import check_for_leak
from muonbench.data.loaders import read_loader
from muonbench.errors import MuonbenchError, brief
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.options import SearchOptions
from muonbench.evaluation.subject import Subject
from muonbench.findings import Findings
from muonbench.formats.documents import validate
from muonbench.formats.record import Record, members
from muonbench.formats.threat import parse_threats
from muonbench.importing.importer import open_source
from muonbench.models.adapter import Model, as_module
from muonbench.models.classifier import Classifier
from muonbench.models.exported import with_graphs_on
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime, first_float


@dataclass(frozen=True)
class Result:
    record: Record
    adversarial: Mapping[str, Tensor]
    """By norm, shaped like x: the counterexample where one was found, else the input."""

    @property
    def clean_accuracy(self) -> float:
        return self.record.clean_accuracy

    @property
    def robust_accuracy(self) -> dict[str, float]:
        return self.record.robust_accuracy

    @property
    def robust(self) -> dict[str, Tensor]:
        """By norm, and under `union`: one bool a sample."""
        everyone = torch.arange(self.record.samples)
        masks = {name: mask for name, mask in self.record.masks.items() if name != "clean"}
        return {name: torch.isin(everyone, torch.tensor(members(mask))) for name, mask in masks.items()}

    @property
    def distance(self) -> dict[str, Tensor]:
        """With `curve`, by norm: each sample's smallest verified perturbation.

        It is 0 for a misclassified sample, and ∞ where none was found within the radius.
        """
        return {norm: torch.tensor(distances) for norm, distances in self.record.distance.items()}

    @property
    def warnings(self) -> list[str]:
        return self.record.warnings

    def save(self, path: str | Path) -> None:
        self.record.save(path)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in ("clean_accuracy", "robust_accuracy", "warnings"))
        return f"Result({shown})"


class _Adversarial(Mapping[str, Tensor]):
    """Builds a norm's images from the shards, which lie in `scratch` if there is one."""

    def __init__(self, evaluation: Evaluation, scratch: object) -> None:
        self._evaluation, self._scratch = evaluation, scratch
        self._threats = {threat.norm: threat for threat in evaluation.threats}

    def __iter__(self) -> Iterator[str]:
        return iter(self._threats)

    def __len__(self) -> int:
        return len(self._threats)

    def __getitem__(self, norm: str) -> Tensor:
        images = self._evaluation.data.images
        pixels = images.pixels.clone() if isinstance(images, Arrays) else images.take(torch.arange(len(images)))
        for _, ids, points in self._evaluation.counterexamples(self._threats[norm]):
            own, points = pixels[ids], points.to(pixels.device)
            # The attack saw float64 images rounded to float32. Its change, not its point, is what lies in the ball.
            moved = (own + (points.double() - own.float())).clamp(0, 1) if own.dtype == torch.float64 else points
            pixels[ids] = moved.to(own.dtype)
        return pixels


def _placed(model: Model, device: torch.device) -> nn.Module:
    """The model on `device`; a copy if the caller's would have to move, or was made in inference mode."""
    module = as_module(model)
    weight = first_float(module)
    in_inference_mode = weight is not None and not nn.parameter.is_lazy(weight) and weight.is_inference()
    # A frozen module shows no weights, and so no device.
    elsewhere = (
        isinstance(module, torch.jit.ScriptModule | fx.GraphModule) if weight is None else weight.device != device
    )
    if in_inference_mode or elsewhere:
        try:
            return with_graphs_on(copy.deepcopy(module).to(device), device)
        except Exception as error:  # Any object may be among a module's attributes.
            advice = f"Build it outside inference mode, and move it to {device} yourself"
            raise MuonbenchError(f"the model cannot be copied ({brief(error)}). {advice}") from error
    return module


@torch.inference_mode(False)
def evaluate(
    model: Model | str | os.PathLike[str],
    x: Any,
    y: Any = None,
    threats: Mapping[str, Any] | None = None,
    suite: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    *,
    attacks: Sequence[str | Attack] = (),
    surrogates: Sequence[Model] = (),
    name: str | None = None,
    dataset: str = "data",
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool = False,
    curve: bool = False,
    eot: int | None = None,
    gradients_from: Model | None = None,
    reject_class: int | None = None,
    trust_code: bool = False,
) -> Result:
    """Attack `model` on the images `x`, in [0,1], with the labels `y`; or on a DataLoader or Dataset `x`.

    `model` is a module, a function, a model folder, or a source that `muonbench import` takes, such as `hf:NAME`.

    `threats` maps a norm to a radius or a list of radii. `suite` is `fast` unless it or `attacks` is given. The work
    runs on the model's own device unless `device` says otherwise. `name` and `dataset` label the record.

    `curve` also finds each sample's smallest perturbation. For a defence, `eot` averages the gradients of a randomised
    model over so many passes, `gradients_from` takes them from a differentiable twin, and `reject_class` names the
    output that means "rejected".
    """
    if threats is None and isinstance(y, Mapping):
        y, threats = None, y
    options = {"suite": suite, "attacks": attacks, "batch_size": batch_size, "seed": seed}
    options |= {"curve": curve, "eot": eot, "reject_class": reject_class}
    search, chosen = validate(SearchOptions, options, "evaluate"), parse_threats(threats or {})
    if y is None and hasattr(x, "ndim"):
        raise MuonbenchError("give the labels y, or a DataLoader or a Dataset in place of x")
    data = read_loader(x, dataset, seed) if y is None else Split(dataset, checked_arrays(x, y), classes=0)
    images, notices = data.images, Findings()
    if isinstance(model, str | os.PathLike):
        model = open_source(os.fspath(model), images.shape, trust_code, notices)
        name = name or (model.manifest.name if model.manifest else None)
    weight = first_float(model) if isinstance(model, nn.Module) else None
    home = weight if weight is not None else images.pixels if isinstance(images, Arrays) else images.labels
    runtime = Runtime.choose(device or home.device, precision, compile)
    if isinstance(model, Classifier) and model.manifest:
        check_for_leak(model.manifest, data, None, notices)

    def subject(each: Model, name: str | None = None) -> Subject:
        return Subject.identify(_placed(each, runtime.device), images, runtime, None, name)

    attacked, twin = subject(model, name), None if gradients_from is None else subject(gradients_from)
    evaluation = Evaluation(attacked, data, chosen, search, runtime, [*map(subject, surrogates)], True, twin)
    # The counterexamples of streamed images stay on disk too, until they are asked for.
    scratch = None if isinstance(images, Arrays) else tempfile.TemporaryDirectory(prefix="muonbench-")
    with ranks.alone():  # A training script may call this on one rank of its own group.
        record = evaluation.run(Path(scratch.name) if scratch else None, notices)
    adversarial = _Adversarial(evaluation, scratch)
    return Result(record, adversarial if scratch else dict(adversarial))
