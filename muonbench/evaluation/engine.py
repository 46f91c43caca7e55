"""One evaluation, from a model and images to a record."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from muonbench.arena.probe import probe, probed_images
from muonbench.attacks.apgd import APGD, DLR_CLASSES
from muonbench.attacks.autoattack import AutoAttack
from muonbench.data.catalog import usual_class_names
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError, blaming_user_code, is_library
from muonbench.evaluation.blocks import BlockRunner, TimeLimit
from muonbench.evaluation.options import SearchOptions
from muonbench.evaluation.shards import ShardStore
from muonbench.evaluation.subject import Subject
from muonbench.evaluation.suites import Suite, build_suite
from muonbench.evaluation.surrogates import SurrogateModel
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.findings import Findings
from muonbench.formats import identity
from muonbench.formats.record import MAX_LISTED, MAX_SAMPLES, Cost, DataInfo, Outcomes, Protocol, Record, to_mask
from muonbench.formats.threat import Threat
from muonbench.models.adapter import untouched
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.code_digest import code_digest
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.randomness import forked
from muonbench.threats.norm import get_norm

REVISION = 3
"""Raise it with any change that can alter what an attack finds, so that old shards are not resumed."""


def describe_protocol(
    suite: Suite, options: SearchOptions, threats: Sequence[Threat], surrogates: Sequence[Subject] = ()
) -> Protocol:
    parts = [*(entry.attack for entry in suite.entries), *(get_norm(threat.norm) for threat in threats)]
    plugins = [type(part) for part in parts if not is_library(type(part).__module__)]
    return Protocol(
        suite=suite.name,
        attacks=suite.describe(),
        surrogates=sorted(surrogate.info.weights_sha256 for surrogate in surrogates),
        seed=options.seed,
        revision=REVISION,
        eot=options.eot,
        reject_class=options.reject_class,
        curve=options.curve,
        plugin_code=code_digest(*plugins) if plugins else "",
    )


@dataclass
class Evaluation:
    subject: Subject
    data: Split
    threats: list[Threat]
    options: SearchOptions
    runtime: Runtime
    surrogates: list[Subject] = field(default_factory=list)
    keep_points: bool = False
    twin: Subject | None = None
    """Gives the gradients."""
    time_limit: TimeLimit = field(default_factory=TimeLimit)

    def __post_init__(self) -> None:
        self.suite = build_suite(self.options, bool(self.surrogates))
        if not self.threats:
            raise MuonbenchError("there is no threat to attack under: give at least one norm and radius")
        for threat in self.threats:
            if not get_norm(threat.norm).radius_by_row and self.options.curve:
                raise MuonbenchError(f"a curve needs a norm with `radius_by_row`, which {threat.norm} is not")
            if not self.suite.covers(threat.norm):
                raise MuonbenchError(f"none of the attacks {', '.join(self.suite.describe())} works in {threat.norm}")
        if len(self.data.images) > MAX_SAMPLES:
            raise MuonbenchError(f"a record holds at most {MAX_SAMPLES:,} samples: attack a part of them")
        self.data_sha256 = self.data.images.digest()
        self.protocol = describe_protocol(self.suite, self.options, self.threats, self.surrogates)
        self.protocol.gradients_from = self.twin.info.identity if self.twin else None
        surrogates = [each.key for each in self.surrogates]
        precision = self.runtime.nominal_precision
        self.request = identity.request_key(self.subject.key, self.data_sha256, surrogates, self.protocol, precision)
        self.identity = identity.evaluation_identity(self.request, self.threats)
        self._ledgers: list[ThreatLedger] = []

    @property
    def demands_fp32(self) -> bool:
        return self.runtime.precision == "fp32" and not self.runtime.automatic

    def shard_folder(self, work: Path) -> Path:
        models = [each.info for each in (self.subject, *self.surrogates)]
        key = identity.shard_key(self.request, models, self.protocol, self.demands_fp32)
        return work / (key + "-points" * self.keep_points)

    def run(self, work: Path | None = None, notices: Findings | None = None) -> Record:
        """With a `work` folder, finished blocks are stored in it and those found there are not done again."""
        with self.prepared(work) as (runner, classes, findings):
            findings.adopt(notices or Findings())
            return self._attack(runner, classes, findings)

    @contextmanager
    def prepared(self, work: Path | None = None) -> Iterator[tuple[BlockRunner, int, Findings]]:
        """The probed model, ready to be attacked; its number of classes; and what the probe found."""
        with ExitStack() as stack:
            stack.enter_context(blaming_user_code("the evaluation"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(true_fp32(self.runtime.device))
            stack.enter_context(forked(self.runtime.device, self.options.seed, "evaluation"))
            stack.enter_context(untouched(self.subject.model))
            yield self._prepare(stack, work)

    def _prepare(self, stack: ExitStack, work: Path | None) -> tuple[BlockRunner, int, Findings]:
        images, device = self.data.images, self.runtime.device
        size = self.options.batch_size or default_batch_size(images.shape, device)
        first, options, twin = probed_images(images, device), self.options, None
        if self.twin:
            stack.enter_context(untouched(self.twin.model))
            twin = probe(self.twin.model, first, replace(self.runtime, precision="fp32"), size)
        model, classes, findings = probe(
            self.subject.model, first, self.runtime, size, options.eot, options.reject_class, twin
        )
        if options.reject_class in images.labels.unique().tolist():
            raise MuonbenchError(f"the reject class {options.reject_class} is the label of some of the images")
        if int(images.labels.max()) >= classes:
            raise MuonbenchError(
                f"the label {int(images.labels.max())} is out of range: the model has {classes} classes"
            )
        store = ShardStore(work and self.shard_folder(work))
        runner = BlockRunner(model, images, store, self.options.seed, size, self.keep_points, (), self.time_limit)
        transfers = ShardStore(work and work / "transfer")
        view = [self.data_sha256, images.resizing, self.protocol.plugin_code, REVISION]
        for each in self.surrogates:
            stack.enter_context(untouched(each.model))
            surrogate = SurrogateModel(each.model, [each.info.identity, view], runner, classes, transfers)
            runner.surrogates = [*runner.surrogates, surrogate]
        return runner, classes, findings

    def _attack(self, runner: BlockRunner, classes: int, findings: Findings) -> Record:
        manifest, clean = self.subject.manifest, runner.classify()
        correct = torch.zeros(len(runner.images), dtype=torch.bool)
        for shard in clean:
            correct[shard.ids] = ~shard.ledger.fooled
        expected = manifest.clean_accuracy if manifest else None
        findings.check_clean_accuracy(float(correct.float().mean()), len(correct), classes, expected)
        findings.notes += self.data.notes
        if doubt := self.data.doubt_about_labels(classes - (self.options.reject_class == classes - 1)):
            findings.warn("labels", doubt)
        if (reject := self.options.reject_class) is not None:
            findings.note(f"Class {reject} means rejected: an error on a clean image, and no success for an attack.")
        if classes < DLR_CLASSES and any(isinstance(entry.attack, APGD | AutoAttack) for entry in self.suite.entries):
            findings.note(f"The DLR loss needs {DLR_CLASSES} classes; the targeted margin loss stood in for it.")
        self._ledgers = []
        for threat in self.threats:
            smaller = next((c for c in reversed(self._ledgers) if c.threat.norm == threat.norm), None)
            self._ledgers.append(ThreatLedger(runner, threat, correct, findings, smaller))
            if threat.radius:
                self.suite.run(self._ledgers[-1])
        outcomes = self._outcomes(correct)
        stages = [stage for entry in outcomes for stage in entry.stages]
        parts: list[Any] = [*clean, *stages]
        whole = all(stage.status == "ran" for stage in stages if stage.attack == "autoattack")
        whole &= not (self.protocol.verdict_rule or self.twin)
        return Record(
            **vars(findings),
            identity=self.identity,
            model=self.subject.info,
            data=self._data_info(classes),
            protocol=self.protocol.model_copy(update={"autoattack": "autoattack" in self.protocol.attacks and whole}),
            cost=Cost(**{name: round(sum(getattr(part, name) for part in parts), 3) for name in Cost.model_fields}),
            environment=runner.model.runtime.describe() | {"frozen_copy": runner.model.stand_in is not None},
            correct=to_mask(correct.tolist()),
            outcomes=outcomes,
            training=manifest.training if manifest else None,
        )

    def _data_info(self, classes: int) -> DataInfo:
        data, manifest, listed = self.data, self.subject.manifest, len(self.data.images) <= MAX_LISTED
        names = (manifest and manifest.class_names) or data.class_names or usual_class_names(data.source)
        return DataInfo(
            name=data.name,
            split=data.split,
            sha256=self.data_sha256,
            samples=len(data.images),
            classes=classes,
            source=data.source,
            class_names=names,
            labels=data.images.labels.tolist() if listed else None,
            files=data.images.names if listed else None,
        )

    def _outcomes(self, correct: Tensor) -> list[Outcomes]:
        if not self.options.curve:
            return [ledger.outcomes() for ledger in self._ledgers]
        largest = {ledger.threat.norm: ledger for ledger in self._ledgers}
        for ledger in largest.values():
            ledger.minimise()
        outcomes = []
        for ledger in self._ledgers:
            ledger.take_distances(largest[ledger.threat.norm])
            outcomes.append(ledger.outcomes())
            if ledger in largest.values():
                outcomes[-1].distance = ledger.samples.distance.masked_fill(~correct, 0).tolist()
        return outcomes

    def counterexamples(self, only: Threat | None = None) -> Iterator[tuple[Threat, Tensor, Tensor]]:
        """After `run`: sample ids and images, a block at a time, one for each fooled sample under each threat."""
        for ledger in self._ledgers:
            for ids, points in ledger.counterexamples() if only in (None, ledger.threat) else ():
                yield ledger.threat, ids, points.view(-1, *self.data.images.shape)
