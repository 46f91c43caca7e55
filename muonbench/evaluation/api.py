"""`muonbench.evaluate`."""

import tempfile
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn

from muonbench.attacks.base import Attack
from muonbench.data.images import Arrays, Split, checked_arrays
from muonbench.data.loaders import read_loader
from muonbench.errors import MuonbenchError
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.job import prepare_shards
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.request import Request, Source
from muonbench.evaluation.result import Counterexamples, Result
from muonbench.formats.documents import validate
from muonbench.formats.record import Record
from muonbench.formats.threat import parse_threats
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime, first_float


def _resumed(evaluation: Evaluation, work: Path) -> Record:
    shards = evaluation.shard_folder(work)
    with ranks.exclusive(work / f"{shards.name}.lock", work):
        prepare_shards(evaluation, shards)
        return evaluation.run(work)


@torch.inference_mode(False)
def evaluate(
    model: Source,
    x: Any,
    y: Any = None,
    threats: Mapping[str, Any] | None = None,
    suite: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    *,
    attacks: Sequence[str | Attack] = (),
    surrogates: Sequence[Source] = (),
    name: str | None = None,
    dataset: str = "data",
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool = False,
    curve: bool = False,
    certify: bool = False,
    eot: int | None = None,
    gradients_from: Source | None = None,
    reject_class: int | None = None,
    mask: Any = None,
    errors: str | Sequence[str | tuple[int | str, int | str]] | None = None,
    queries: int | None = None,
    work: str | Path | None = None,
    trust_code: bool = False,
) -> Result:
    """Attack `model` on the images `x`, in [0,1], with the labels `y`; or on a DataLoader or Dataset `x`.

    `model` is a module, a function, a model folder, or a source that `muonbench import` takes, such as `hf:NAME` or an
    ONNX file. It may be a `BlackBox`, which gets at most so many `queries` for each image. With a folder as `work`,
    finished blocks of images are kept there, and the same call goes on from them after a failure or a kill.

    `threats` maps a norm to a radius or a list of radii, and another threat to its size or to a dict of its options.
    `suite` is `fast` unless it or `attacks` is given. The work
    runs on the model's own device unless `device` says otherwise. `name` and `dataset` label the record.

    `curve` also finds each sample's smallest perturbation, and `certify` proves images robust. For a defence, `eot`
    averages the gradients of a randomised model over so many passes, `gradients_from` takes them from a differentiable
    twin, and `reject_class` names the output that means "rejected".

    `mask` is True where a pixel may change, as (height, width) or (samples, height, width). `errors` lists the pairs of
    a true and a predicted class that count, with "*" for any; images of a class that no pair starts from are left out.
    """
    if isinstance(y, Mapping):
        raise MuonbenchError("y holds the labels. Beside a DataLoader, give the threats as threats={...}")
    if not threats:
        raise MuonbenchError("there is no threat to attack under: give at least one norm and radius")
    given: dict[str, Any] = {"suite": suite, "attacks": attacks, "batch_size": batch_size, "seed": seed, "curve": curve}
    given |= {"certify": certify, "reject_class": reject_class, "trust_code": trust_code, "save_adversarial": True}
    given |= {"eot": eot, "queries": queries, "mask": mask, "errors": errors}
    if not isinstance(threats, Mapping):  # The command line's form, or `Threat`s.
        threats = {
            name: [each.radius for each in own] for name, own in groupby(parse_threats(threats), lambda t: t.name)
        }
    options = validate(AttackOptions, given | {"threats": threats}, "evaluate")
    if y is None and hasattr(x, "ndim"):
        raise MuonbenchError("give the labels y, or a DataLoader or a Dataset in place of x")
    data = read_loader(x, dataset, seed) if y is None else Split(dataset, checked_arrays(x, y), classes=0)
    images, weight = data.images, first_float(model) if isinstance(model, nn.Module) else None
    home = weight if weight is not None else images.pixels if isinstance(images, Arrays) else images.labels
    request = Request(options, Runtime.choose(device or home.device, precision, compile))
    evaluation = request.of_model(model, data, surrogates, gradients_from, name)
    # The counterexamples of streamed images stay on disk too, until they are asked for.
    scratch = None if work or isinstance(images, Arrays) else tempfile.TemporaryDirectory(prefix="muonbench-")
    with ranks.alone():  # A training script may call this on one rank of its own group.
        record = _resumed(evaluation, Path(work)) if work else evaluation.run(Path(scratch.name) if scratch else None)
    return Result(record, Counterexamples.of(evaluation, scratch))
