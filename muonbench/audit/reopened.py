"""A record's own model and images, opened again to look at its samples or to attack them once more."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.audit.options import ReopenOptions
from muonbench.checkpoint import load_tensors
from muonbench.errors import MuonbenchError
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.job import Job
from muonbench.evaluation.options import AttackOptions, SearchOptions
from muonbench.evaluation.suites import SUITES
from muonbench.findings import Findings
from muonbench.formats.documents import validate
from muonbench.formats.identity import same_model
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.models.folder import check_model, model_folders
from muonbench.plugins import ATTACKS
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.randomness import forked

_VOTES = 41


class Reopened:
    """Refuses a model or images that are not the record's."""

    def __init__(self, path: Path, record: Record, options: ReopenOptions, runtime: Runtime) -> None:
        self.path, self.record, self.options, self.runtime = path, record, options, runtime
        self.findings = Findings()
        if not (source := options.model or record.model.source) or not Path(source).exists():
            raise MuonbenchError(f"the model of {path} is not {f'at {source}' if source else 'named'}: give --model")
        folders = model_folders(source)
        folder = next((each for each in folders if each.name == record.model.checkpoint), folders[0])
        given = options.model_dump(include={"data_dir", "trust_code"})
        job = Job(
            AttackOptions(dataset=options.dataset or record.data.source, samples=record.samples, **given), runtime
        )
        self.data = job.data(check_model(folder, options.trust_code), self.findings)
        if self.data.images.digest() != record.data.sha256:
            raise MuonbenchError(
                f"the first {record.samples:,} images of {self.data.source}, or their labels, are not those of {path}."
                " Name the record's own with --dataset and --data-dir"
            )
        self.subject = job.subject(folder, self.data)
        self._require_same_model(folder)
        self.twin = job.subject(options.gradients_from, self.data) if options.gradients_from else None

    def _require_same_model(self, folder: Path) -> None:
        ours, theirs, here = self.subject.info, self.record.model, self.runtime.describe()
        moved = any(self.record.environment.get(name) not in (None, here[name]) for name in ("torch", "python"))
        if ours.weights_sha256 != theirs.weights_sha256 or not (same_model(ours, theirs) or moved):
            cause = (
                "its weights differ" if ours.weights_sha256 != theirs.weights_sha256 else "it computes something else"
            )
            raise MuonbenchError(f"{folder} is not the model of {self.path}: {cause}. Name that one with --model")
        if not same_model(ours, theirs):
            self.findings.note(
                "The record is from another torch or Python, so only the weights show that it is this model's."
            )

    def logits(self, images: Tensor) -> Tensor:
        """Of the model as given. For a randomised model, the share of the votes that each class gets."""
        shape, device = self.data.images.shape, self.runtime.device
        model = AttackedModel(
            self.subject.model, shape, self.runtime, self.options.batch_size or default_batch_size(shape, device)
        )
        with forked(device, "reopened"):
            passes = [model.true_logits(images.to(device)) for _ in range(_VOTES if self.record.protocol.eot else 1)]
        votes = (torch.nn.functional.one_hot(each.argmax(1), each.shape[1]) for each in passes)
        return (sum(votes, torch.zeros_like(passes[0])) / _VOTES if len(passes) > 1 else passes[0]).cpu()

    def saved_counterexamples(self) -> Iterator[tuple[Threat, Tensor, Tensor]]:
        """Sample ids and images, a file at a time."""
        name, shape = self.record.counterexamples, self.data.images.shape
        for file in sorted((self.path.parent / Path(name).name).glob("*.safetensors")) if name else ():
            tensors, header = load_tensors(file)
            ids, points = (tensors.get(key, torch.empty(0)) for key in ("ids", "adversarial"))
            fits = ids.dtype == torch.long and ids.ndim == 1 and points.shape == (len(ids), *shape) and len(ids)
            if not (fits and {"norm", "radius"} <= set(header) and 0 <= ids.min() <= ids.max() < self.record.samples):
                raise MuonbenchError(f"{file} does not hold counterexamples of {self.path}")
            yield Threat.parse(header["norm"], header["radius"]), ids, points.float()

    def search_options(self, seed: int, suite: str | None = None) -> SearchOptions:
        """The record's own attacks, unless a `suite` is named. Transfer is left out, as its surrogates are not here."""
        protocol = self.record.protocol
        own = SUITES[protocol.suite].describe() if protocol.suite in SUITES else {}
        attacks = [
            validate(ATTACKS.get(name.split("#")[0].split(":")[0])[0], settings, self.path)  # type: ignore[arg-type]
            for name, settings in protocol.attacks.items()
            if not (suite or name in own or name.startswith("transfer"))
        ]
        given: dict[str, Any] = {"seed": seed, "batch_size": self.options.batch_size, "attacks": attacks}
        given |= {"suite": suite or (protocol.suite if own else None)}
        return validate(SearchOptions, given | protocol.model_dump(include={"eot", "reject_class"}), self.path)

    def attack(
        self, threat: Threat, ids: Tensor, search: SearchOptions, keep_points: bool = False
    ) -> tuple[Record, Evaluation]:
        """Attack just these samples. In the result, they are numbered from 0."""
        data = replace(self.data, images=self.data.images.subset(ids))
        evaluation = Evaluation(self.subject, data, [threat], search, self.runtime, [], keep_points, self.twin)
        with ranks.alone():
            return evaluation.run(), evaluation
