"""`muonbench import`: someone else's model becomes a model folder, and its clean accuracy shows whether it arrived."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from muonbench.architectures import zoo
from muonbench.data.catalog import (
    DATASETS,
    PHOTOS,
    at_hand,
    conventions,
    dataset_name,
    first_samples,
    open_split,
    usual_class_names,
)
from muonbench.data.images import Arrays, Split
from muonbench.errors import MuonbenchError, some
from muonbench.findings import Findings
from muonbench.formats.documents import validate
from muonbench.formats.manifest import CODE, MANIFEST, MAX_SIDE, WEIGHTS, Citation, Manifest, Preprocessing
from muonbench.formats.sizes import height_and_width
from muonbench.formats.threat import format_radius, parse_threats
from muonbench.importing.layouts import (
    load_from_checkpoint,
    stored_class_names,
    stored_classes,
    stored_normalisation,
    stored_preprocessing,
)
from muonbench.importing.options import ImportOptions
from muonbench.importing.pipeline import require_same_pipeline
from muonbench.importing.sources import find_source
from muonbench.models.adapter import clean_logits, materialise
from muonbench.models.classifier import Classifier
from muonbench.models.folder import is_model_or_run, open_model, save_model, storable_weights
from muonbench.models.user_code import OwnNetwork
from muonbench.models.weights import read_checkpoint
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.randomness import all_forked

MOST_SAMPLES = 10_000


class Imported(NamedTuple):
    model: Classifier
    manifest: Manifest
    files: dict[str, bytes]
    """For the folder `code/`."""
    samples: int
    """The number of images that the clean accuracy is from."""


@dataclass
class Import:
    name: str
    """Of the source, as the user typed it."""
    options: ImportOptions
    runtime: Runtime
    findings: Findings = field(default_factory=Findings)
    """About the model. They go into its manifest."""
    about_data: Findings = field(default_factory=Findings)
    """`attack` looks for these again, in whatever data it is given."""
    for_training: bool = False
    """The model is to be fine-tuned, perhaps on other classes, so the data says only what size it takes."""
    account: str = ""
    """Of the data that was read."""

    def run(self, out: Path) -> Imported:
        self._check_free(out)
        imported = self.build(out.resolve().name)
        self._check_free(out)  # Another import may have finished first.
        save_model(out, imported.model, imported.manifest, imported.files, replace=self.options.overwrite)
        return imported

    def _check_free(self, out: Path) -> None:
        """--overwrite replaces only what an earlier import wrote."""
        names = {path.name for path in out.glob("*")}
        if not (names or out.is_file()):
            return
        if not self.options.overwrite:
            raise MuonbenchError(
                f"{out} exists, and a model is never overwritten unasked: pass --overwrite, or use another --out"
            )
        if MANIFEST not in names or names - {MANIFEST, WEIGHTS, CODE} or Manifest.load(out / MANIFEST).training:
            raise MuonbenchError(
                f"{out} is not just an imported model, so --overwrite leaves it alone: use another --out"
            )

    def build(self, name: str) -> Imported:
        options = self.options
        radii = {threat.norm: format_radius(threat.radius) for threat in parse_threats(options.eps)}
        cited = options.model_dump(include=set(Citation.model_fields), exclude_defaults=True)
        citation = validate(Citation, cited, "options") if cited else None
        given = dataset_name(options.dataset) if options.dataset else None
        self.source = source = find_source(self.name, options, given)
        self.dataset = given or source.dataset
        for warning in source.warnings:
            self.findings.warn("preprocessing", warning)
        if source.pipeline and source.preprocessing:
            require_same_pipeline(source.pipeline, source.preprocessing, source.architecture)
        path = options.weights or source.weights or (source.entry.fetch(options.model_dir) if source.entry else None)
        if options.weights_key and not path:
            raise MuonbenchError("--weights-key picks among the weights of a checkpoint: give --weights FILE")
        content = read_checkpoint(path, options.trust_code) if path else None
        self.names = names = options.class_names or source.class_names or stored_class_names(content)
        if stored := stored_preprocessing(content):
            self.findings.note(f"The checkpoint has its own {', '.join(stored)}, which count unless flags are given.")
        preprocessing = self._preprocessing(stored)
        data = None if self.for_training else self._data(preprocessing)
        known = options.classes or (names and len(names)) or source.classes
        known = known or (stored_classes(content) if self.for_training else conventions(self.dataset).classes)
        build = partial(source.build, known or (data and data.classes) or None, preprocessing.shape)
        network, code, files = self._built(build, preprocessing.shape, "load")
        if path:
            preprocessing = self._preprocessing(stored | self._load_weights(network, content, path))
        elif code and code.function:
            self._doubt_own_weights(network, self._built(build, preprocessing.shape, "again").network)
        model = Classifier(network.float(), preprocessing).to(self.runtime.device)
        clean_logits(model, torch.full((1, *preprocessing.shape), 0.5, device=self.runtime.device))
        model.manifest = Manifest(
            name=name,
            architecture=source.architecture,
            architecture_options=source.options,
            code=code,
            classes=model.classes,
            class_names=self._class_names(names, data, model.classes),
            preprocessing=preprocessing,
            dataset=source.dataset or self.dataset if self.for_training else self.dataset,
            columns=options.columns,
            radii=conventions(self.dataset).radii | radii,
            extra_data=options.extra_data,
            citation=citation,
            clean_accuracy=self._accuracy(model, data) if data else None,
            environment=self.runtime.describe(),
            **vars(self.findings),
        )
        return Imported(model, model.manifest, files, len(data.images) if data else 0)

    def _built(self, build: Callable[[], nn.Module | OwnNetwork], shape: tuple[int, int, int], seed: str) -> OwnNetwork:
        with all_forked(torch.device("cpu"), seed):
            built = build()
            own = built if isinstance(built, OwnNetwork) else OwnNetwork(built, None, {})
            materialise(own.network, shape)
        storable_weights(own.network)
        return own

    def _doubt_own_weights(self, network: nn.Module, again: nn.Module) -> None:
        """`again` was built under another seed, so weights in which the two differ are random."""
        theirs = again.state_dict()
        if random := [name for name, tensor in network.state_dict().items() if not torch.equal(tensor, theirs[name])]:
            self.findings.warn(
                "untrained",
                f"The model was imported without --weights, and its function leaves {some(random)} random. Import it"
                " again with --weights.",
            )
        else:
            self.findings.note("The model was imported without --weights, so it has those that its function gives it.")

    def _preprocessing(self, stored: dict[str, Any]) -> Preprocessing:
        """The user's flags, over what the checkpoint has `stored`, over the library's, over the data set's."""
        options, own = self.options, self.source.preprocessing
        usual = own or conventions(self.dataset).preprocessing
        settings = usual.model_dump() if usual else {}
        if not (own or self.source.normalised_like_the_data):
            settings = {name: value for name, value in settings.items() if name not in ("mean", "std")}
        channels, *size = self.source.shape or self._stored_shape(bool(own)) or settings.get("shape", (3, 0, 0))
        size = list(height_and_width(options.image_size)) if options.image_size else stored.get("size", size)
        if not size[0]:
            advice = (
                "the files differ in size, so give --image-size" if self.dataset else "give --dataset or --image-size"
            )
            raise MuonbenchError(f"cannot tell what size of image the model takes: {advice}")
        flags = options.model_dump(include={"mean", "std", "resize", "crop_fraction", "interpolation"})
        if isinstance(options.resize, int):
            if options.crop_fraction or options.resize < 1:
                raise MuonbenchError("give --resize a side of at least 1 pixel, or give --crop-fraction, but not both")
            flags |= {"resize": "shorter-side", "crop_fraction": min(size) / options.resize}
        settings |= stored | {name: value for name, value in flags.items() if value}
        if max(options.mean, default=0) > 1 and max(options.std, default=1) > 1:
            raise MuonbenchError("--mean and --std apply to pixels in [0,1]: divide them by 255")
        if (options.resize or options.crop_fraction) and min(size) / settings.get("crop_fraction", 1) > MAX_SIDE + 0.5:
            raise MuonbenchError(f"images would be resized past the limit of {MAX_SIDE:,} pixels a side")
        return validate(Preprocessing, settings | {"shape": (options.channels or channels, *size)}, "preprocessing")

    def _stored_shape(self, resizes: bool) -> tuple[int, ...] | None:
        """The shape that the data has of itself, unless it comes as files and the model `resizes` them."""
        if self.dataset is None or self.dataset == "imagenet":
            return None
        if self.dataset in DATASETS:
            return getattr(conventions(self.dataset).preprocessing, "shape", None)
        names = None if self.for_training else self.names
        images: Any = open_split(
            self.dataset, self.options.data_dir, "test", PHOTOS, names, self.options.columns
        ).images
        if isinstance(images, Arrays):
            return images.shape
        return None if resizes else (size := images.stored_size()) and (3, *size)

    def _data(self, preprocessing: Preprocessing) -> Split | None:
        if not (self.dataset and at_hand(self.dataset, self.options.data_dir)):
            return None
        data = open_split(self.dataset, self.options.data_dir, "test", preprocessing, self.names, self.options.columns)
        if not self.names and (ordered := data.in_order_of(usual_class_names(self.source.dataset))):
            data = ordered
        self.account = data.summary() if data.account else ""
        if data.images.shape != preprocessing.shape:
            raise MuonbenchError(
                f"{self.dataset} has images of shape {data.images.shape}, not {preprocessing.shape}. Only image files"
                " are resized"
            )
        self.about_data.notes += data.notes
        return first_samples(data, self.options.samples or min(MOST_SAMPLES, len(data.images)))

    def _load_weights(self, network: nn.Module, content: Any, path: Path) -> dict[str, Any]:
        """Returns the normalisation that the checkpoint holds among its tensors, if any."""
        entry, key = self.source.entry, self.options.weights_key
        if entry:
            key = key or (entry.weights_key if isinstance(content, dict) and entry.weights_key in content else None)
            optional, convert = zoo.normalisation_constants(network), partial(entry.convert, network)
            load_from_checkpoint(network, content, path, self.findings, key, optional, convert)
            return {}
        if stored := stored_normalisation(load_from_checkpoint(network, content, path, self.findings, key)):
            self.findings.note(f"{path} has its own mean and std, which count unless --mean and --std are given.")
        return stored

    def _class_names(self, names: list[str] | None, data: Split | None, classes: int) -> list[str] | None:
        """Names in doubt are not stored, so that `attack` warns of them again."""
        if names and len(names) != classes:
            raise MuonbenchError(
                f"there are {len(names)} --class-names for the model's {classes} classes: name each one"
            )
        if data and data.classes > classes:
            raise MuonbenchError(
                f"{self.dataset} has {data.classes} classes, but the model has {classes}. Labels must count from 0"
            )
        if data and (doubt := data.doubt_about_labels(classes)):
            self.about_data.warn("labels", doubt)
            return None
        return names or (data.class_names if data and data.classes == classes else None)

    def _accuracy(self, model: Classifier, data: Split) -> float:
        correct: list[bool] = []
        images, device = data.images, self.runtime.device
        for ids in torch.arange(len(images)).split(default_batch_size(images.shape, device)):
            correct += (clean_logits(model, images.take(ids).to(device)).argmax(1).cpu() == images.labels[ids]).tolist()
        self.about_data.check_clean_accuracy(correct, images.labels.tolist(), model.classes, None)
        return sum(correct) / len(images)


def open_source(name: str, shape: tuple[int, int, int], trust_code: bool) -> Classifier:
    """The model folder or the source `name`, for images of this shape, without writing anything."""
    if is_model_or_run(Path(name)):
        return open_model(name, trust_code)[0]
    options = ImportOptions(image_size=list(shape[1:]), channels=shape[0], samples=1, trust_code=trust_code)
    return Import(name, options, Runtime.choose("cpu")).build(Path(name).name if os.path.isabs(name) else name).model
