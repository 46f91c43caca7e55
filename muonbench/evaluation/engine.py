"""One evaluation, from a model and images to a record. Other kinds of access to the model are subclasses."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.fast_path import compile_if_it_repays
from muonbench.arena.folds import check_for_folds
from muonbench.arena.hidden_targets import CHECKED, check_for_hidden_targets
from muonbench.arena.interior import find_interior
from muonbench.arena.jumps import check_for_jumps
from muonbench.arena.ledger import Ledger
from muonbench.arena.operations import scripts_unoptimised
from muonbench.arena.probe import Probed, probe, probed_images
from muonbench.attacks.apgd import APGD, DLR_CLASSES
from muonbench.attacks.autoattack import AutoAttack
from muonbench.attacks.gradient_free import search_without_gradients
from muonbench.data.label_checks import require_fitting_labels
from muonbench.errors import blaming_user_code
from muonbench.evaluation.blocks import BlockRunner, TimeLimit
from muonbench.evaluation.certification import Certification
from muonbench.evaluation.meter import expected_passes
from muonbench.evaluation.narrowing import Narrowed
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.second_opinion import Budget, SecondOpinion, has_sign
from muonbench.evaluation.shards import Shard, ShardStore
from muonbench.evaluation.suites import SUITES, Suite
from muonbench.evaluation.surrogates import SurrogateModel
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.findings import Findings
from muonbench.formats import identity
from muonbench.formats.criterion import EVERY_MISTAKE
from muonbench.formats.masks import to_mask
from muonbench.formats.outcomes import Average, Outcomes
from muonbench.formats.record import MAX_LISTED, Cost, DataInfo, Protocol, Record
from muonbench.formats.threat import Threat
from muonbench.importing.diagnosis import diagnose
from muonbench.models.fingerprint import Subject
from muonbench.models.modes import untouched
from muonbench.runtime import ranks
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.progress_bar import progress_bar
from muonbench.runtime.randomness import forked
from muonbench.store import digest
from muonbench.threats.lookup import threat_model
from muonbench.threats.masked import require_maskable

REVISION = 9
"""Raise it with any change that can alter what an attack finds, so that old shards are not resumed."""


def _hold(stack: ExitStack, model: nn.Module) -> None:
    """Until the stack closes, the model is as the attacks need it."""
    stack.enter_context(untouched(model))
    stack.enter_context(scripts_unoptimised(model))


@dataclass
class Evaluation:
    """A `Request` builds it."""

    subject: Subject
    question: Narrowed
    threats: list[Threat]
    suite: Suite
    protocol: Protocol
    options: AttackOptions
    runtime: Runtime
    surrogates: list[Subject]
    twin: Subject | None
    """Gives the gradients."""
    notices: Findings
    time_limit: TimeLimit

    def __post_init__(self) -> None:
        self.data = self.question.data
        images = self.question.given.images
        models = {threat: threat_model(threat) for threat in self.threats}
        with blaming_user_code("the threat"):
            for threat, model in models.items():
                model.check(images.shape)
                if self.data.masks:
                    require_maskable(threat, self.data.images, self.data.masks)
            self.versions = {
                threat: model.versions(self.question.given, self.options.data_dir)
                for threat, model in models.items()
                if not model.worst_case
            }
        self._version_hashes = {
            threat: digest({name: part.digest() for name, part in own.parts.items()})
            for threat, own in self.versions.items()
        }
        size = images.shape if images.preprocessing else None
        self.images_key = identity.ImagesKey(images.digest(), size, tuple(self._version_hashes.values()))
        self.settings = identity.evaluation_settings(self.images_key, self.threats, self.protocol)
        self.identity = digest([self.subject.info.identity, self.settings])
        self.versions = {threat: self.question.of_the_kept(each) for threat, each in self.versions.items()}
        self._ledgers: list[ThreatLedger] = []
        self._checks: list[str] = []

    @property
    def demands_fp32(self) -> bool:
        return self.runtime.precision == "fp32" and not self.runtime.automatic

    @property
    def searches_the_model_itself(self) -> bool:
        return self.twin is None

    def shard_folder(self, work: Path) -> Path:
        """Shards are shared only when nothing that could change a verdict differs. Each shard adds its own threat."""
        how = [self.settings | {"threats": None}, REVISION, self.demands_fp32, self.options.save_adversarial]
        return work / digest([self.subject.info.identity, how])[:20]

    def run(self, work: Path | None = None) -> Record:
        """With a `work` folder, finished blocks are stored in it and those found there are not done again."""
        with self.prepared(work) as (runner, classes, findings), progress_bar(runner.meter):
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
            _hold(stack, self.subject.model)
            yield self._prepare(stack, work)

    def _probe_twin(self, stack: ExitStack, images: Tensor, batch_size: int) -> Probed | None:
        if self.twin is None:
            return None
        _hold(stack, self.twin.model)
        return probe(self.twin.model, images, replace(self.runtime, precision="fp32"), batch_size)

    def _probe(self, stack: ExitStack, images: Tensor, batch_size: int) -> Probed:
        twin = self._probe_twin(stack, images, batch_size)
        criterion = self.protocol.criterion
        return probe(self.subject.model, images, self.runtime, batch_size, self.options.eot, criterion, twin)

    def _runner(self, model: AttackedModel, store: ShardStore, block: int) -> BlockRunner:
        options = self.options
        runner = BlockRunner(model, self.data.images, store, options.seed, block, options.save_adversarial)
        return replace(runner, time_limit=self.time_limit, masks=self.data.masks)

    def _prepare(self, stack: ExitStack, work: Path | None) -> tuple[BlockRunner, int, Findings]:
        images = self.data.images
        criterion = self.protocol.criterion
        size = self.options.batch_size or default_batch_size(images.shape, self.runtime.device)
        first = probed_images(self.question.given.images, self.runtime.device)
        model, classes, findings = self._probe(stack, first, size)
        criterion.require_labels(self.question.given.images.labels.unique().tolist())
        require_fitting_labels(self.question.given, classes)
        runner = self._runner(model, ShardStore(work and self.shard_folder(work)), size)
        self._examine(runner, first.flatten(1), classes, findings)
        transfers = ShardStore(work and work / "transfer")
        view = [self.images_key.sha256, repr(images.preprocessing), self.protocol.plugin_code, REVISION]
        view += [self.settings["mask"], repr(self.protocol.criterion)]
        for each in self.surrogates:
            _hold(stack, each.model)
            surrogate = SurrogateModel(each.model, [each.info.identity, view], runner, classes, transfers)
            runner.surrogates = [*runner.surrogates, surrogate]
        findings.adopt(self.notices)
        return runner, classes, findings

    def _examine(self, runner: BlockRunner, x: Tensor, classes: int, findings: Findings) -> None:
        """Look for what can hide from the gradients of the probed model: jumps, folds and its interior."""
        model = runner.model
        self._checks = ["gradients"]
        budget = Budget.of(model.shape, model.eot)
        if "randomised" not in findings.flags:
            check_for_jumps(model, x, budget.jump_segments, findings)
            self._checks.append("jumps")
        if not (has_sign(findings) or model.eot or "randomised" in findings.flags):
            check_for_folds(model, x, budget.fold_segments, findings)
            self._checks.append("folds")
        if self.protocol.errors and model.usable_gradients:
            images, labels = runner.load(torch.arange(min(CHECKED, len(runner.images))))
            check_for_hidden_targets(model, images.flatten(1), labels, findings)
        runner.interior = model.with_enough_memory(lambda: find_interior(model, x, classes))

    def classify(self, runner: BlockRunner, classes: int, findings: Findings) -> tuple[Tensor, list[Shard]]:
        """The clean pass, and what it says about the model and its labels."""
        given = self.question.given
        manifest = self.subject.manifest
        harmless, shards = runner.classify()
        correct = harmless
        if self.protocol.errors:  # A model that is loaded wrongly may well avoid the few mistakes that count.
            correct, more = replace(runner, images=given.images).classify("given", EVERY_MISTAKE)
            shards += more
        expected = manifest.clean_accuracy if manifest else None
        findings.check_clean_accuracy(correct.tolist(), given.images.labels.tolist(), classes, expected)
        findings.adopt(Findings(notes=given.notes))
        accuracy = fmean(correct.tolist())
        labelled = self.protocol.criterion.labelled_classes(classes)
        findings.adopt(self._diagnose(labelled, accuracy))
        findings.adopt(Findings(notes=[*self.question.notes(accuracy), *self.protocol.criterion.notes()]))
        return harmless, shards

    def _diagnose(self, classes: int, accuracy: float) -> Findings:
        return diagnose(self.subject.model, self.question.given, classes, self.runtime.device, accuracy)

    def average(self, runner: BlockRunner, threat: Threat) -> tuple[Average, list[Shard]]:
        (source, parts), masks, shards = self.versions[threat], {}, []
        for name, images in parts.items():
            correct, own = replace(runner, images=images).classify(f"{threat.name} {name}")
            masks[name] = to_mask(correct.tolist())
            shards += [replace(shard, ledger=Ledger.blank(0)) for shard in own]  # Only their cost is needed.
        sha = self._version_hashes[threat]
        runner.meter.next_part()
        return Average(name=threat.name, options=threat.options, source=source, sha256=sha, parts=masks), shards

    def _attack(self, runner: BlockRunner, classes: int, findings: Findings) -> Record:
        manifest, (correct, clean) = self.subject.manifest, self.classify(runner, classes, findings)
        if classes < DLR_CLASSES and any(isinstance(entry.attack, APGD | AutoAttack) for entry in self.suite.entries):
            findings.note(f"The DLR loss needs {DLR_CLASSES} classes; the targeted margin loss stood in for it.")
        outcomes = self._outcomes(runner, correct, findings)
        averaged = [self.average(runner, threat) for threat in self.versions]
        if self.protocol.certifiers:
            certification = self.certification(runner, findings)
            certification.add_to(outcomes, correct)
            clean += certification.shards
        stages = [stage for entry in outcomes for stage in entry.stages]
        parts: list[Any] = [*clean, *stages, *(shard for _, shards in averaged for shard in shards)]
        whole = all(stage.status == "ran" for stage in stages if stage.attack == "autoattack")
        whole &= self.protocol.suits_autoattack and self.searches_the_model_itself
        whole &= any(threat.is_ball for threat in self.threats)
        return Record(
            **vars(findings),
            checks=self._checks,
            identity=self.identity,
            model=self.subject.info,
            data=self._data_info(classes),
            protocol=self.protocol.model_copy(update={"autoattack": "autoattack" in self.protocol.attacks and whole}),
            cost=Cost(**{name: round(sum(getattr(part, name) for part in parts), 3) for name in Cost.model_fields}),
            environment=runner.model.runtime.describe()
            | {"frozen_copy": runner.model.stand_in is not None, "date": date.today().isoformat()},
            correct=to_mask(correct.tolist()),
            outcomes=outcomes,
            averages=[average for average, _ in averaged],
            training=manifest.training if manifest else None,
        )

    def _data_info(self, classes: int) -> DataInfo:
        data = self.data
        listed = len(data.images) <= MAX_LISTED
        return DataInfo(
            name=data.name,
            split=data.split,
            sha256=self.images_key.sha256,
            input_size=self.images_key.input_size,
            samples=len(data.images),
            classes=classes,
            source=data.source,
            columns=data.columns,
            class_names=self.question.class_names,
            left_out_images=to_mask((~self.question.is_kept).tolist()),
            labels=data.images.labels.tolist() if listed else None,
            files=data.images.names if listed else None,
        )

    def certification(self, runner: BlockRunner, findings: Findings) -> Certification:
        behaviour = self.subject.info.behaviour
        return Certification(runner, bool(self.options.eot or (behaviour and behaviour.spread)), findings)

    def _set_meter(
        self, runner: BlockRunner, correct: Tensor, ledgers: list[ThreatLedger], curves: list[ThreatLedger]
    ) -> None:
        """A part for each search in the order of `_outcomes`, for each average, and for the certificates."""

        def search(ledger: ThreatLedger, added: bool) -> int:
            attacks = self.suite.attacks_under(ledger.threat, added)
            has_curve = added and ledger in curves
            return int(correct.sum()) * expected_passes(attacks, ledger.threat, has_curve)[0]

        parts = [search(ledger, added=False) for ledger in ledgers]
        parts += [Budget.of(runner.model.shape, runner.model.eot).passes]
        parts += [search(ledger, added=True) for ledger in ledgers]
        parts += [len(correct) * len(versions.parts) for versions in self.versions.values()]
        parts += [100 * len(correct)] if self.protocol.certifiers else []
        model = runner.model
        runner.meter.expect(parts, lambda: ranks.count() * (model.forwards + model.backwards) // (model.eot or 1))

    def _open_ledgers(
        self, runner: BlockRunner, correct: Tensor, findings: Findings
    ) -> tuple[dict[Threat, ThreatLedger], dict[Threat, ThreatLedger]]:
        """A ledger for each worst-case threat; and, by a norm's largest radius, the ledger that its curve is in."""
        ledgers = {}
        largest: dict[str, ThreatLedger] = {}
        for threat in self.threats:
            if threat not in self.versions:
                ledger = ThreatLedger(runner, threat, correct, findings, smaller=largest.get(threat.norm))
                ledgers[threat] = largest[threat.norm] = ledger
        curves = {}
        for norm, ledger in largest.items():
            if self.options.curve and ledger.threat.is_ball:
                end = Threat.parse(norm, self.protocol.curve_radii.get(norm, ledger.threat.radius))
                goes_further = end != ledger.threat
                curves[ledger.threat] = ThreatLedger(runner, end, correct, findings, ledger) if goes_further else ledger
        return ledgers, curves

    def _search(self, ledger: ThreatLedger, added: bool) -> None:
        ledger.inherit()
        if not ledger.is_empty:
            self.suite.run(ledger, added)
        if added and not ledger.is_empty:
            search_without_gradients(ledger)  # For those on which only an added attack found no gradient.

    def _take_second_opinion(self, runner: BlockRunner, ledgers: Sequence[ThreatLedger], findings: Findings) -> None:
        opinion = SecondOpinion(runner, ledgers, findings, is_named_suite=self.suite.name in SUITES)
        opinion.run()
        self._checks += opinion.checks

    def _outcomes(self, runner: BlockRunner, correct: Tensor, findings: Findings) -> list[Outcomes]:
        """The added attacks come last of all, so that the rest finds just what it finds without them."""
        ledgers, curves = self._open_ledgers(runner, correct, findings)
        self._ledgers = list(ledgers.values())
        searched = list(dict.fromkeys([*self._ledgers, *curves.values()]))
        self._set_meter(runner, correct, searched, list(curves.values()))
        first = probed_images(self.data.images, self.runtime.device)
        compile_if_it_repays(runner.model, first, sum(runner.meter.parts) / ranks.count(), findings)
        for ledger in searched:
            self._search(ledger, added=False)
            runner.meter.next_part()
        self._take_second_opinion(runner, searched, findings)
        runner.meter.next_part()
        for curve in curves.values():
            curve.minimise()
        for ledger in searched:
            self._search(ledger, added=True)
            if ledger in curves.values():
                ledger.minimise()
            runner.meter.next_part()
        by_norm = {threat.norm: curve for threat, curve in curves.items()}
        return [ledger.outcomes(by_norm.get(threat.norm), threat in curves) for threat, ledger in ledgers.items()]

    def counterexamples(self, only: Threat | None = None) -> Iterator[tuple[Threat, Tensor, Tensor]]:
        """After `run`: sample ids and images, a block at a time, one for each fooled sample under each threat."""
        for ledger in self._ledgers:
            for ids, points in ledger.counterexamples() if only in (None, ledger.threat) else ():
                yield ledger.threat, ids, points.view(-1, *self.data.images.shape)
