"""A record's own model and images, opened again to look at its samples or to attack them once more."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.attacks.base import Attack
from muonbench.audit.options import ReopenOptions
from muonbench.checkpoint import load_tensors
from muonbench.data.catalog import relocated
from muonbench.errors import MuonbenchError
from muonbench.evaluation.black_box_evaluation import CHECKS
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.request import Request
from muonbench.formats.counterexamples import saved_folder
from muonbench.formats.documents import validate
from muonbench.formats.identity import same_behaviour
from muonbench.formats.masks import to_mask
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.models.folder import model_folders
from muonbench.models.user_code import split_factory
from muonbench.plugins import ATTACKS
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.randomness import forked

_VOTES = 41


def _sizes(threats: Iterable[Threat]) -> dict[str, Any]:
    return {threat.name: threat.radius if threat.is_ball else threat.options for threat in threats}


class Reopened:
    """Refuses a model or images that are not the record's."""

    def __init__(self, path: Path, record: Record, options: ReopenOptions, runtime: Runtime) -> None:
        self.path = path
        self.record = record
        self.options = options
        self.runtime = runtime
        source = options.model or record.model.source
        if not (source and (Path(source).exists() or split_factory(str(source)))):
            raise MuonbenchError(f"the model of {path} is not {f'at {source}' if source else 'named'}: give --model")
        folders = model_folders(source)
        folder = next((each for each in folders if each.name == record.model.checkpoint), folders[0])
        request = self.request(
            self._given() | {"suite": "fast", "threats": _sizes(record.threats), "mask": self._mask()}
        )
        self.evaluation = request.of_folder(folder)
        """An evaluation under the record's largest threats, which has not been run."""
        self.data = self.evaluation.data
        self.subject = self.evaluation.subject
        self.twin = self.evaluation.twin
        self.eot = record.protocol.eot
        self._require_same(folder)

    def _given(self) -> dict[str, Any]:
        given = self.options.model_dump(include={"data_dir", "trust_code", "batch_size", "gradients_from"})
        source = self.record.data.source
        images: dict[str, Any] = {
            "dataset": self.options.dataset or (source and relocated(source, self.options.data_dir)),
            "samples": self.record.data.given,
            "columns": self.options.columns or self.record.data.columns,
        }
        protocol = self.record.protocol
        return given | images | protocol.model_dump(include={"eot", "queries"}) | asdict(protocol.criterion)

    def _mask(self) -> Path | None:
        stored = self.record.protocol.mask
        if stored is None and self.options.mask:
            raise MuonbenchError(f"{self.path} was made without a mask: leave out --mask")
        source = self.options.mask or (stored and stored.source)
        if stored and not (source and Path(source).exists()):
            raise MuonbenchError(f"the mask of {self.path} is not {f'at {source}' if source else 'named'}: give --mask")
        return Path(source) if source else None

    def request(self, options: dict[str, Any]) -> Request:
        return Request(validate(AttackOptions, options, self.path), self.runtime)

    def _require_same(self, folder: Path) -> None:
        ours = self.subject.info
        theirs = self.record.model
        if self.evaluation.images_key.sha256 != self.record.data.sha256:
            raise MuonbenchError(
                f"the first {self.record.data.given:,} images of {self.data.source}, or their labels, are not those of"
                f" {self.path}. Name the record's own with --dataset and --data-dir"
            )
        if self.record.data.left_out_images != to_mask((~self.evaluation.question.is_kept).tolist()):
            raise MuonbenchError(f"{self.path} leaves out other images than its list of errors does")
        stored_mask = self.record.protocol.mask
        if self.data.masks and stored_mask and self.data.masks.sha256 != stored_mask.sha256:
            raise MuonbenchError(f"{self.data.masks.source} is not the mask of {self.path}. Name that one with --mask")
        if ours.weights_sha256 != theirs.weights_sha256:
            cause = "its weights differ"
        elif theirs.behaviour and ours.behaviour and not same_behaviour(ours.behaviour, theirs.behaviour):
            cause = "it computes something else"
        elif self.record.data.input_size not in (None, self.data.images.shape):
            cause = "it takes images of another size"
        else:
            return
        raise MuonbenchError(f"{folder} is not the model of {self.path}: {cause}. Name that one with --model")

    def logits(self, images: Tensor) -> Tensor:
        """The logits of the model as given. For a randomised model, the share of the votes that each class gets."""
        shape = self.data.images.shape
        device = self.runtime.device
        model = AttackedModel(
            self.subject.model, shape, self.runtime, self.options.batch_size or default_batch_size(shape, device)
        )
        with forked(device, "reopened"):
            passes = [model.true_logits(images.to(device)) for _ in range(_VOTES if self.eot else 1)]
        votes = (torch.nn.functional.one_hot(each.argmax(1), each.shape[1]) for each in passes)
        return (sum(votes, torch.zeros_like(passes[0])) / _VOTES if len(passes) > 1 else passes[0]).cpu()

    def saved_counterexamples(self) -> Iterator[tuple[Threat, Tensor, Tensor]]:
        """Sample ids and images, a file at a time."""
        folder = saved_folder(self.path, self.record)
        shape = self.data.images.shape
        for file in sorted(folder.glob("*.safetensors")) if folder else ():
            tensors, header = load_tensors(file)
            ids, points = (tensors.get(key, torch.empty(0)) for key in ("ids", "adversarial"))
            fits = ids.dtype == torch.long and ids.ndim == 1 and points.shape == (len(ids), *shape) and len(ids)
            try:
                if not (fits and 0 <= ids.min() <= ids.max() < self.record.samples):
                    raise ValueError
                threat = Threat.from_header(header)
            except (KeyError, ValueError):
                raise MuonbenchError(f"{file} does not hold counterexamples of {self.path}") from None
            yield threat, ids, points.float()

    def recorded_attacks(self, threat: Threat) -> dict[str, Attack]:
        """The record's attacks that ran under `threat`. Transfer is left out, as its surrogates are not here."""
        ran = {stage.attack for entry in self.record.outcomes if entry.norm == threat.name for stage in entry.stages}
        return {
            name: validate(ATTACKS.get(name.split("#")[0].split(":")[0])[0], settings, self.path)  # type: ignore[arg-type]
            for name, settings in self.record.protocol.attacks.items()
            if name in ran and not name.startswith("transfer")
        }

    def whole_search(self, threat: Threat, suite: str | None) -> dict[str, Any]:
        """The options of `attack` for this suite alone or, without one, for `fast` and the record's own attacks."""
        if suite:
            return {"suite": suite}
        return {"suite": "fast", "attacks": list(self.recorded_attacks(threat).values())}

    def _as_before(self, threat: Threat, queries: int, images: int) -> dict[str, Any]:
        """A black box gets the record's own attacks again, with the part of its `queries` that one threat had."""
        is_fast = self.record.protocol.suite == "fast"
        attacks = [] if is_fast else [each for each in self.recorded_attacks(threat).values() if each.black_box]
        share = queries // len(self.record.outcomes) + math.ceil(max(CHECKS.values()) / images)
        return {"suite": None if attacks else "fast", "attacks": attacks, "queries": min(share, 10**6)}

    def attack(self, threat: Threat, ids: Tensor, **search: Any) -> tuple[Record, Evaluation]:
        """Attack just these samples, with these options of `attack`. In the result, they are numbered from 0."""
        if queries := self.record.protocol.queries:
            search |= self._as_before(threat, queries, len(ids))
        request = self.request(self._given() | {"threats": _sizes([threat]), "eot": self.eot} | search)
        data = self.data.subset(ids)
        evaluation = request.of_model(self.subject.model, data, twin=self.twin.model if self.twin else None)
        with ranks.alone():
            return evaluation.run(), evaluation

    def attack_to_the_end(self, threat: Threat, ids: Tensor, **search: Any) -> Record:
        """Like `attack`, but refuses a result in which an attack crashed."""
        again, _ = self.attack(threat, ids, **search)
        if not again.complete:
            raise MuonbenchError(f"an attack could not finish, so nothing was verified: {' '.join(again.warnings)}")
        return again
