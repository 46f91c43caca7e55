"""`muonbench import`: someone else's model becomes a model folder, and its clean accuracy shows whether it arrived."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from muonbench.checkpoint import module_digest
from muonbench.data.catalog import (
    DATASETS,
    PHOTOS,
    at_hand,
    conventions,
    dataset_name,
    first_samples,
    open_split,
    relocated,
    usual_class_names,
)
from muonbench.data.images import Split
from muonbench.data.label_checks import require_fitting_labels
from muonbench.errors import MuonbenchError, some
from muonbench.findings import Findings
from muonbench.formats.documents import validate
from muonbench.formats.manifest import MANIFEST, Citation, Manifest, Preprocessing
from muonbench.formats.threat import format_radius, parse_threats
from muonbench.importing.diagnosis import diagnose
from muonbench.importing.entries import entries_of
from muonbench.importing.layouts import WeightShapes
from muonbench.importing.loading import Loading
from muonbench.importing.options import ImportOptions
from muonbench.importing.pipeline import require_same_pipeline
from muonbench.importing.preparation import DataShape, Preparation
from muonbench.importing.source import Source
from muonbench.importing.sources import find_source
from muonbench.importing.stored_settings import StoredSettings, Unused
from muonbench.models.adapter import clean_logits
from muonbench.models.classifier import Classifier
from muonbench.models.folder import is_model_or_run, open_model, save_model
from muonbench.models.onnx.files import is_onnx
from muonbench.models.user_code import OwnNetwork
from muonbench.models.weights import Checkpoint, read_checkpoint
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size

MOST_SAMPLES = 10_000
_OF_THE_WEIGHTS = ("training", "checkpoint", "citation", "clean_accuracy")
"""What an export says of its model, and no longer holds once --weights gives it others."""


class Imported(NamedTuple):
    model: Classifier
    manifest: Manifest
    files: dict[str, bytes]
    """For the folder `code/`."""
    samples: int
    """The number of images that the clean accuracy is from. It is 0 if that was not measured."""


@dataclass
class Import:
    name: str
    """The name of the source, as the user typed it."""
    options: ImportOptions
    runtime: Runtime
    measures: bool = True
    """If False, the data says only what size the model takes, as for a model that will be trained on other classes."""
    classifies: bool = True
    """If False, the data is matched to the model and not classified, as for a model that is about to be attacked."""
    trains: bool = False
    """If True, the model is about to be trained, so it may be a bare backbone."""
    labels: int | None = None
    """The number of classes in data that the caller holds. Only a black box is told it."""
    findings: Findings = field(default_factory=Findings)
    """About the model. They go into its manifest."""
    about_data: Findings = field(default_factory=Findings)
    """`attack` looks for these again, in whatever data it is given."""
    account: str = ""
    """An account of the data that was read."""
    origins: dict[str, str] = field(default_factory=dict)
    """By the title of each setting, where it came from."""

    def run(self, out: Path) -> Imported:
        self._require_free(out)
        imported = self.build(out.resolve().name)
        save_model(out, imported.model, imported.manifest, imported.files, self._require_free)
        return imported

    def _require_free(self, out: Path) -> None:
        """--overwrite replaces only what an earlier import wrote."""
        if not (out.is_file() or any(out.glob("*"))):
            return
        if not self.options.overwrite:
            raise MuonbenchError(
                f"{out} exists, and a model is never overwritten unasked: pass --overwrite, or use another --out"
            )
        if not ((out / MANIFEST).is_file() and Manifest.load(out / MANIFEST).is_imported):
            raise MuonbenchError(f"{out} is not an imported model, so --overwrite leaves it alone: use another --out")

    def build(self, name: str) -> Imported:
        declared = self._declared()
        self._open_source()
        try:
            model, built, new_head, data = self._assemble()
        except MuonbenchError as error:
            clues = self._clues()
            if not clues:
                raise
            raise MuonbenchError(" ".join([f"{str(error).rstrip('.')}.", *clues])) from error
        self._name_unused_entries(built, model.classes)
        facts = self._known(declared) | {
            "name": name,
            "architecture": self.source.architecture,
            "architecture_options": self.source.options,
            "code": built.code,
            "classes": model.classes,
            "single_output": model.convention.single_output is not None,
            "class_names": self.class_names,
            "new_head": new_head,
            "preprocessing": model.preprocessing,
            "unstated_pixels": self.source.unstated_pixels,
            "environment": self.runtime.describe(),
        }
        model.manifest = Manifest(**facts | vars(self.findings))
        samples = self._measure(model, model.manifest, data) if data and self.classifies else 0
        return Imported(model, model.manifest, built.files, samples)

    def _clues(self) -> list[str]:
        """What may be the cause of a refusal, such as entries of the checkpoint that were used or were not."""
        unused = [each for each in self.stored.unused(self.source.options) if each.flag]
        clues = [_not_used(unused)] if unused else []
        if used := [str(entry) for entry in self.stored.entries if entry.key in self.stored.used]:
            clues.append(f"These entries of the checkpoint were used, as no flag overrides them: {some(used)}.")
        return [*clues, *filter(None, [self.source.clue])]

    def _declared(self) -> dict[str, Any]:
        """What the flags say about the model. It is checked before any long work."""
        options = self.options
        declared: dict[str, Any] = {
            "radii": {threat.norm: format_radius(threat.radius) for threat in parse_threats(options.eps)}
        }
        if cited := options.model_dump(include=set(Citation.model_fields), exclude_defaults=True):
            declared["citation"] = validate(Citation, cited, "options")
        if options.extra_data:
            declared["extra_data"] = True
        return declared

    def _open_source(self) -> None:
        options = self.options
        given = dataset_name(options.dataset) if options.dataset else None
        checkpoint = read_checkpoint(options.weights, options.trust_code) if options.weights else None
        self.source: Source = find_source(self.name, options, given, checkpoint)
        source = self.source
        if source.missing and not (checkpoint or self.trains):
            raise MuonbenchError(
                f"{self.name} is not a trained classifier: it lacks {source.missing[0]}. Fine-tune it with"
                " `muonbench train --init`, or give the weights of its head with --weights"
            )
        self.findings.adopt(source.findings)
        if source.pipeline and source.preprocessing:
            require_same_pipeline(source.pipeline, source.preprocessing, source.architecture)
        if checkpoint is None and (path := source.entry.fetch(options.model_dir) if source.entry else source.weights):
            checkpoint = read_checkpoint(path, options.trust_code)
        if options.weights_key and checkpoint is None:
            raise MuonbenchError("--weights-key picks among the weights of a checkpoint: give --weights FILE")
        self.checkpoint: Checkpoint | None = checkpoint
        # RobustBench's models are built with all their settings, whatever their checkpoints say.
        has_settings = checkpoint is not None and source.entry is None
        parts = (checkpoint.content, checkpoint.header) if checkpoint and has_settings else ()
        entries = [entry for part in parts for entry in entries_of(part)]
        self.stored = StoredSettings(entries, WeightShapes.of(checkpoint.content if checkpoint else None))
        self.dataset = given or (source.dataset and relocated(source.dataset, options.data_dir))
        same_data = source.manifest and Path(str(self.dataset)).name == Path(str(source.dataset)).name
        self.columns = options.columns or (source.manifest.columns if source.manifest and same_data else {})
        self.class_names = self._given_class_names()

    def _given_class_names(self) -> list[str] | None:
        if self.options.class_names:
            self.origins["Class order"] = "from --class-names"
            return self.options.class_names
        if stored := self.stored.class_names():
            self.origins["Class order"] = f"from the checkpoint's {stored[1]}"
            return stored[0]
        if self.source.class_names:
            self.origins["Class order"] = f"from {self.source.origin}"
            return self.source.class_names
        self.origins["Class order"] = "not known, so labels will be taken as the numbers of the outputs (--class-names)"
        return None

    def _assemble(self) -> tuple[Classifier, OwnNetwork, bool, Split | None]:
        """The model; what it was built from; whether its head was replaced; and the data to measure it on."""
        preparation = self._prepare()
        data = self._data(preparation.of_the_images) if self.measures else None
        shape = preparation.of_the_images.network_shape
        loading = Loading(self.source, self.options, self.findings, self._expected_classes(data), shape)
        built = loading.network_with(self.checkpoint).for_classes(self.labels, are_all=False)
        self.stored.leave_out_weights(built.network.state_dict())
        preparation.take_stored_normalisation()
        self.origins = preparation.origins_by_title() | self.origins | {"Options": self.source.describe_options(built)}
        preprocessing = preparation.preprocessing
        model = Classifier(built.network.float(), preprocessing).to(self.runtime.device)
        clean_logits(model, torch.full((1, *preprocessing.shape), 0.5, device=self.runtime.device))
        if self.class_names and len(self.class_names) != model.classes:
            raise MuonbenchError(
                f"there are {len(self.class_names)} class names {self.origins['Class order']} for the model's"
                f" {model.classes} classes: name each one with --class-names"
            )
        if data:
            require_fitting_labels(data, model.classes)
        return model, built, loading.new_head, data

    def _prepare(self) -> Preparation:
        data = None if self.source.shape else self._data_shape()
        preparation = Preparation(self.options, self.stored)
        preparation.take_usual(self.source, self.dataset, data)
        preparation.take_size(data)
        if "size" not in preparation.values:
            advice = (
                "the files differ in size, so give --image-size" if self.dataset else "give --dataset or --image-size"
            )
            raise MuonbenchError(f"cannot tell what size of image the model takes: {advice}")
        preparation.take_crop()
        preparation.take_normalisation_flags()
        return preparation

    def _expected_classes(self, data: Split | None) -> int | None:
        """The number that the network is built for. Its weights may still show another."""
        if known := self.options.classes or len(self.class_names or ()) or self.source.classes:
            return known
        if self.measures:
            return conventions(self.dataset).classes or (data.classes if data else None)
        outputs = self.stored.weights.outputs
        return max(2, outputs[-1]) if outputs else None

    def _data_shape(self) -> DataShape | None:
        """The shape that the data has of itself, if all its images have one."""
        if self.dataset is None or self.dataset == "imagenet":
            return None
        if usual := conventions(self.dataset).preprocessing:
            return DataShape(usual.shape, is_fixed=True)
        names = self.class_names if self.measures else None
        images = open_split(self.dataset, self.options.data_dir, "test", PHOTOS, names, self.columns).images
        if not images.are_files:
            return DataShape(images.shape, is_fixed=True)
        size = images.stored_size()
        return DataShape((3, *size), is_fixed=False) if size else None

    def _data(self, preprocessing: Preprocessing) -> Split | None:
        if not (self.dataset and at_hand(self.dataset, self.options.data_dir)):
            return None
        data = open_split(self.dataset, self.options.data_dir, "test", preprocessing, self.class_names, self.columns)
        if not self.class_names and (ordered := data.in_order_of(usual_class_names(self.source.dataset))):
            data = ordered
        self.account = data.summary() if data.account else ""
        if data.images.shape != preprocessing.shape:
            raise MuonbenchError(
                f"{self.dataset} has images of shape {data.images.shape}, not {preprocessing.shape}. Only image files"
                " are resized; --network-size scales other images inside the model"
            )
        self.about_data.notes += data.notes
        return data

    def _name_unused_entries(self, built: OwnNetwork, classes: int) -> None:
        """An entry is a doubt if it clearly is a setting, and no flag has settled that."""
        options = self.options
        settled = {
            "--mean and --std": options.mean or options.std,
            "--bgr": options.bgr is not None,
            "--image-size": options.image_size or options.network_size,
            "--resize and --crop-fraction": options.resize or options.crop_fraction,
            "--class-names": options.class_names,
            "--image-size, --mean and --std": options.image_size or options.mean or options.std,
        }
        unused = self.stored.unused(self.source.options | dict(built.options) | options.arch_opt, classes)
        unsettled = (each for each in unused if each.flag and not settled.get(each.flag))
        if doubts := [each for each in unsettled if each.entry.option not in options.arch_opt]:
            self.findings.warn("preprocessing", _not_used(doubts))
        if others := [str(each.entry) for each in unused if each not in doubts]:
            self.findings.note(f"These entries of the checkpoint were not used: {', '.join(others)}.")

    def _known(self, declared: dict[str, Any]) -> dict[str, Any]:
        """The fields of the manifest that say where the model is from. An export brings those of its model."""
        known: dict[str, Any] = {}
        if exported := self.source.manifest:
            known = dict(exported) | {"exported_from": exported.weights_sha256}
            if self.options.weights:
                known |= dict.fromkeys(_OF_THE_WEIGHTS)
        if self.measures or not self.source.dataset:
            known |= {"dataset": self.dataset, "columns": self.columns}
        else:
            known["dataset"] = self.source.dataset
        radii = conventions(self.dataset).radii | known.get("radii", {}) | declared["radii"]
        return known | declared | {"radii": radii}

    def _measure(self, model: Classifier, manifest: Manifest, data: Split) -> int:
        """Adds the clean accuracy to `manifest`, and the data's class names. Returns the number of images."""
        data = first_samples(data, self.options.samples or min(MOST_SAMPLES, len(data.images)))
        images = data.images
        device = self.runtime.device
        correct: list[bool] = []
        for ids in torch.arange(len(images)).split(default_batch_size(model.preprocessing.network_shape, device)):
            correct += (clean_logits(model, images.take(ids).to(device)).argmax(1).cpu() == images.labels[ids]).tolist()
        manifest.clean_accuracy = sum(correct) / len(images)
        self.about_data.check_clean_accuracy(correct, images.labels.tolist(), model.classes, None)
        self.about_data.adopt(diagnose(model, data, model.classes, device, manifest.clean_accuracy))
        if not self.class_names:
            self.origins["Class order"] = _origin_of_labels(data)
            # Names in doubt are not stored, so that `attack` warns of them again.
            if data.classes == model.classes and "labels" not in self.about_data.flags:
                manifest.class_names = data.class_names
        return len(images)


def _not_used(unused: list[Unused]) -> str:
    entries = ", ".join(f"{each.entry} (see {each.flag})" for each in unused)
    return f"The checkpoint has entries that look like settings of the model, and were not used: {entries}."


def _origin_of_labels(data: Split) -> str:
    if data.sorted_classes:
        return "from the data's class names, sorted as text (--class-names)"
    return f"from what is usual for {data.name}" if data.source in DATASETS else "from the data's labels"


def open_shipped(path: Path, options: ImportOptions) -> tuple[Classifier, Manifest]:
    """An ONNX file or a FILE.py:FUNCTION, as `import` would make it of these options, without writing anything."""
    name = path.stem if is_onnx(path) else path.name
    model, manifest, *_ = Import(str(path), options, Runtime.choose("cpu"), classifies=False).build(name)
    model.folder = path
    model.loaded_sha256 = module_digest(model)
    return model, manifest


def open_source(name: str, shape: tuple[int, int, int], trust_code: bool, labels: int | None = None) -> Classifier:
    """The model folder or the source `name`, for images of this shape, without writing anything.

    `labels` is the number of classes in the data, which a black box that gives only labels needs to be told.
    """
    if is_model_or_run(Path(name)):
        return open_model(name, trust_code)[0]
    options = ImportOptions(image_size=list(shape[1:]), channels=shape[0], trust_code=trust_code)
    work = Import(name, options, Runtime.choose("cpu"), measures=False, labels=labels)
    return work.build(Path(name).name if os.path.isabs(name) else name).model
