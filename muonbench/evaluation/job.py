"""`muonbench attack`: model folders in, records out, with locks, default paths and resume."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from muonbench.checkpoint import save_tensors
from muonbench.data.catalog import conventions, dataset_name, first_samples, open_split
from muonbench.data.images import Split
from muonbench.data.leaks import check_for_leak
from muonbench.errors import MuonbenchError
from muonbench.evaluation.blocks import TimeLimit
from muonbench.evaluation.engine import REVISION, Evaluation
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.subject import Subject
from muonbench.evaluation.suites import Suite, build_suite
from muonbench.findings import Findings
from muonbench.formats.identity import evaluation_differences
from muonbench.formats.manifest import MANIFEST, Manifest
from muonbench.formats.record import Record
from muonbench.formats.threat import STANDARD_NORMS, Threat, choose_threats, in_order, parse_norms, parse_threats
from muonbench.models.folder import check_model, model_folders, open_model
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.store import CHECKPOINTS, RESULTS, WORK, atomic_folder, slug, write_atomic

log = logging.getLogger(__name__)

_RECORDED = "recorded"
"""An empty file among shards that have gone into a record."""


def _title(manifest: Manifest) -> str:
    return slug("-".join(filter(None, (manifest.name, manifest.checkpoint))))


def _find_surrogate(own: Manifest, dataset: str) -> Path | None:
    """The first finished, normally trained model of this data set under `checkpoints/`, other than the target."""
    for path in sorted(CHECKPOINTS.glob(f"**/last/{MANIFEST}")):
        try:
            other = Manifest.load(path)
        except MuonbenchError as error:
            log.warning("%s", error)
            continue
        fits = (other.dataset, other.classes, other.preprocessing.shape) == (
            dataset,
            own.classes,
            own.preprocessing.shape,
        )
        normal = other.training and not other.training.norms and other.training.status == "finished"
        if fits and normal and other.name != own.name:
            return path.parent
    return None


def threats_to_attack(options: AttackOptions, suite: Suite, dataset: str, own: Mapping[str, str]) -> list[Threat]:
    """At the radii in `options`, else at the model's `own`, else at the data set's."""
    given, radii = parse_threats(options.eps), conventions(dataset).radii | dict(own)
    if options.norms is not None:
        return choose_threats(parse_norms(options.norms), given, radii)
    known = [norm for norm in radii if suite.covers(norm)]
    return choose_threats(in_order([*known, *(threat.norm for threat in given)]) or STANDARD_NORMS, given, radii)


@dataclass
class Job:
    options: AttackOptions
    runtime: Runtime
    time_limit: TimeLimit = field(default_factory=TimeLimit)

    def run(self, models: Sequence[Path], out: Path | None) -> list[tuple[Path, Record]]:
        """`out` is a folder, or a file's name; several models each add their own name to it."""
        folders = list(dict.fromkeys(folder for model in models for folder in model_folders(model)))
        manifests = [check_model(folder, self.options.trust_code) for folder in folders]
        paths: list[Path | None] = [None] * len(folders)
        if out and out.suffix.lower() == ".json":
            paths = [out.with_stem(f"{out.stem}-{_title(each)}") for each in manifests] if len(folders) > 1 else [out]
            if len(set(paths)) < len(paths):
                raise MuonbenchError("two of the models have one name; give a folder as --out")
        with ranks.joined(self.runtime.device):
            return [self._attack(*each, out or RESULTS) for each in zip(folders, manifests, paths, strict=True)]

    def subject(self, path: Path, data: Split) -> Subject:
        model, manifest = open_model(path, self.options.trust_code)
        subject = Subject.identify(model.to(self.runtime.device), data.images, self.runtime, manifest)
        subject.info.source = path.as_posix()
        return subject

    def _dataset(self, manifest: Manifest) -> str:
        if not (self.options.dataset or manifest.dataset):
            raise MuonbenchError(f"the manifest of {manifest.name} names no data set: give --dataset")
        return dataset_name(self.options.dataset or manifest.dataset or "", self.options.data_dir)

    def data(self, manifest: Manifest, notices: Findings) -> Split:
        dataset = self._dataset(manifest)
        split = open_split(dataset, self.options.data_dir, "test", manifest.preprocessing, manifest.class_names)
        if split.images.shape != manifest.preprocessing.shape:
            raise MuonbenchError(
                f"{manifest.name} takes images of shape {manifest.preprocessing.shape}, but {dataset} has"
                f" {split.images.shape}"
            )
        split = replace(first_samples(split, self.options.samples), source=dataset)
        check_for_leak(manifest, split, self.options.data_dir, notices)
        return split

    def _surrogates(self, manifest: Manifest, notices: Findings) -> list[Path]:
        paths = list(self.options.surrogates)
        if not paths and self.options.suite == "full":
            dataset = self._dataset(manifest)
            if found := _find_surrogate(manifest, dataset):
                log.info("Transferring from %s.", found)
                return [found]
            where = f" --data-dir {self.options.data_dir}" if self.options.data_dir else ""
            notices.warn(
                "no transfer",
                f"Transfer was not run: {CHECKPOINTS}/ has no normally trained {dataset} model. Train one with"
                f" `muonbench train --dataset {dataset}{where} --arch preact-resnet18 --optimizer sgd --norms none`.",
            )
        return paths

    def evaluation(self, folder: Path, manifest: Manifest, notices: Findings) -> Evaluation:
        options = self.options
        surrogates = self._surrogates(manifest, notices)
        suite = build_suite(options, bool(surrogates))
        threats = threats_to_attack(options, suite, self._dataset(manifest), manifest.radii)
        data = self.data(manifest, notices)
        subject, *others = (self.subject(each, data) for each in (folder, *surrogates))
        twin = self.subject(options.gradients_from, data) if options.gradients_from else None
        keep_points = options.save_adversarial
        return Evaluation(subject, data, threats, options, self.runtime, others, keep_points, twin, self.time_limit)

    def _attack(self, folder: Path, manifest: Manifest, path: Path | None, home: Path) -> tuple[Path, Record]:
        evaluation = self.evaluation(folder, manifest, notices := Findings())
        suite, data = evaluation.suite, evaluation.data
        path = path or home / f"{_title(manifest)}-{suite.name}-{evaluation.identity[:8]}.json"
        work = path.parent / WORK
        with (
            ranks.exclusive(work / f"{path.name}.lock", path),
            ranks.exclusive(work / f"{evaluation.request}.lock", folder),
        ):
            if done := ranks.on_first(lambda: self._finished(path, evaluation)):
                log.info("%s is already done.", path)
                if done.protocol.revision < REVISION:
                    log.warning("An older revision of the attacks made it. Pass --overwrite to attack again.")
                return path, done
            ranks.on_first(lambda: self._prepare_shards(evaluation, work))
            log.info("Attacking %s: %s on %d images of %s.", folder, suite.name, len(data.images), data.name)
            record = evaluation.run(work, notices)
            ranks.on_first(lambda: self._save(record, evaluation, path))
            ranks.on_first(lambda: write_atomic(evaluation.shard_folder(work) / _RECORDED, ""))
        return path, record

    def _prepare_shards(self, evaluation: Evaluation, work: Path) -> None:
        """--overwrite attacks afresh. It resumes only its own unfinished work, and only if no plug-in took part."""
        folder = evaluation.shard_folder(work)
        if self.options.overwrite and ((folder / _RECORDED).exists() or evaluation.protocol.plugin_code):
            shutil.rmtree(folder, ignore_errors=True)

    def _finished(self, path: Path, evaluation: Evaluation) -> Record | None:
        if not path.exists() or self.options.overwrite:
            return None
        try:
            record = Record.load(path)
        except MuonbenchError as error:
            raise MuonbenchError(f"{error}. Pass --overwrite to replace it, or use another --out") from None
        if record.complete or record.identity != evaluation.identity:
            causes = evaluation_differences(
                record, evaluation.identity, evaluation.subject.info, evaluation.protocol, evaluation.demands_fp32
            )
            for cause in causes:
                raise MuonbenchError(f"{path} holds the record of {cause}. Pass --overwrite, or use another --out")
        has_points = record.counterexamples and (path.parent / record.counterexamples).is_dir()
        return record if record.complete and (has_points or not self.options.save_adversarial) else None

    def _save(self, record: Record, evaluation: Evaluation, path: Path) -> None:
        if self.options.save_adversarial:
            record.counterexamples = f"{path.stem}.adversarial"
            images = evaluation.data.images
            with atomic_folder(path.parent / record.counterexamples) as folder:
                for number, (threat, ids, points) in enumerate(evaluation.counterexamples()):
                    content = {
                        "ids": ids,
                        "labels": images.labels[ids],
                        "clean": images.take(ids),
                        "adversarial": points,
                    }
                    header = {"norm": threat.norm, "radius": str(threat.radius)}
                    save_tensors(folder / f"{threat.norm}-{number:05d}.safetensors", content, header)
        record.save(path)
