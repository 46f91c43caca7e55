"""`muonbench.evaluate`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.attacks.base import Attack
from muonbench.data.images import Split, checked_arrays
from muonbench.data.leaks import check_for_leak
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.subject import Subject
from muonbench.findings import Findings
from muonbench.models.adapter import Model, as_module
from muonbench.models.classifier import Classifier
from muonbench.records import Record, members
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime, first_float
from muonbench.specs.attack import SearchOptions
from muonbench.specs.documents import validate
from muonbench.specs.threat import parse_threats


@dataclass(frozen=True)
class Result:
    record: Record
    adversarial: dict[str, Tensor]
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


def _placed(model: Model, device: torch.device) -> nn.Module:
    """The model on `device`; a copy if the caller's would have to move, or was made in inference mode."""
    module = as_module(model)
    weight = first_float(module)
    if weight is not None and (weight.device != device or weight.is_inference()):
        return copy.deepcopy(module).to(device)
    return module


@torch.inference_mode(False)
def evaluate(
    model: Model,
    x: Any,
    y: Any,
    threats: Mapping[str, Any],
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
) -> Result:
    """Attack `model` on the images `x`, in [0,1], with the labels `y`.

    `threats` maps a norm to a radius or a list of radii. `suite` is `fast` unless it or `attacks` is given. The work
    runs on the model's own device unless `device` says otherwise. `name` and `dataset` label the record.

    `curve` also finds each sample's smallest perturbation. For a defence, `eot` averages the gradients of a randomised
    model over so many passes, `gradients_from` takes them from a differentiable twin, and `reject_class` names the
    output that means "rejected".
    """
    images, chosen = checked_arrays(x, y), parse_threats(threats)
    weight = first_float(model) if isinstance(model, nn.Module) else None
    runtime = Runtime.choose(device or (images.pixels if weight is None else weight).device, precision, compile)
    options = {"suite": suite, "attacks": attacks, "batch_size": batch_size, "seed": seed}
    options |= {"curve": curve, "eot": eot, "reject_class": reject_class}
    data, notices = Split(dataset, images, classes=0), Findings()
    if isinstance(model, Classifier) and model.manifest:
        check_for_leak(model.manifest, data, None, notices)

    def subject(each: Model, name: str | None = None) -> Subject:
        return Subject.identify(_placed(each, runtime.device), images, runtime, None, name)

    evaluation = Evaluation(
        subject(model, name),
        data,
        chosen,
        validate(SearchOptions, options, "evaluate"),
        runtime,
        [subject(surrogate) for surrogate in surrogates],
        keep_points=True,
        twin=None if gradients_from is None else subject(gradients_from),
    )
    with ranks.alone():  # A training script may call this on one rank of its own group.
        record = evaluation.run(notices=notices)
    adversarial = {threat.norm: images.pixels.clone() for threat in record.threats}
    for threat, ids, points in evaluation.counterexamples():
        if threat in record.threats:
            own, points = images.pixels[ids], points.to(images.pixels.device)
            # The attack saw float64 images rounded to float32. Its change, not its point, is what lies in the ball.
            moved = (own + (points.double() - own.float())).clamp(0, 1) if own.dtype == torch.float64 else points
            adversarial[threat.norm][ids] = moved.to(own.dtype)
    return Result(record, adversarial)
