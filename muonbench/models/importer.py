"""`muonbench import`: someone else's model becomes a model folder, and its clean accuracy shows whether it arrived."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from muonbench.data.catalog import DATASETS, PHOTOS, at_hand, conventions, dataset_name, first_samples, open_split
from muonbench.data.files import Files
from muonbench.data.images import Arrays, Split
from muonbench.errors import MuonbenchError
from muonbench.findings import Findings
from muonbench.models import zoo
from muonbench.models.adapter import clean_logits
from muonbench.models.classifier import Classifier, architecture_options, build_network
from muonbench.models.folder import open_model, save_model
from muonbench.models.libraries import own_preprocessing, pretrained
from muonbench.models.user_code import run_factory
from muonbench.models.weights import load_strictly, read_weights
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import default_batch_size
from muonbench.specs.documents import validate
from muonbench.specs.importing import ImportOptions
from muonbench.specs.manifest import Code, Manifest, Preprocessing
from muonbench.specs.threat import format_radius, parse_threats
from muonbench.store import atomic_folder, file_digest

MOST_SAMPLES = 10_000


@dataclass
class Import:
    source: str
    options: ImportOptions
    runtime: Runtime

    def __post_init__(self) -> None:
        self.dataset, self.arch_opt = self.options.dataset, self.options.arch_opt
        file, _, function = self.source.rpartition(":")
        self.code = (Path(file), function) if file.lower().endswith(".py") else None
        if self.source.lower().endswith(".py"):
            raise MuonbenchError(f"name the function that builds the model, as in {self.source}:build")
        if self.code and not self.options.trust_code:
            raise MuonbenchError(f"importing {self.source} runs its Python code. If you trust it, pass --trust-code")
        if self.code and self.arch_opt:
            raise MuonbenchError("--arch-opt is for registered architectures; a function of your own takes no options")
        family, colon, name = self.source.partition(":")
        self.library = family.lower() if colon and not self.code else None
        self.architecture = f"{Path(file).name}:{function}" if self.code else family.lower() + colon + name
        self.published = self.library in ("timm", "torchvision") and not self.options.weights
        usual = "cifar10" if self.library == "robustbench" else "imagenet" if self.published else None
        self.dataset = dataset_name(self.dataset, self.options.data_dir) if self.dataset else usual
        self.entry = zoo.Entry(name, self.dataset or "", self.options.threat) if self.library == "robustbench" else None
        if self.entry:
            self.arch_opt = {"dataset": self.dataset, "threat": self.options.threat} | self.arch_opt
        self.arch_opt = {} if self.code else architecture_options(self.architecture, self.arch_opt)
        if not (self.code or self.entry or self.published or self.options.weights):
            raise MuonbenchError(f"{self.source} is an architecture without weights: give --weights FILE")

    def run(self, out: Path) -> tuple[Manifest, int, list[str]]:
        """The manifest, the number of images that its clean accuracy is from, and any warnings."""
        if out.is_file() or any(out.glob("*")):
            raise MuonbenchError(f"{out} already exists, and a model is never overwritten; use another --out")
        radii = {threat.norm: format_radius(threat.radius) for threat in parse_threats(self.options.eps)}
        preprocessing = self._preprocessing()
        data = self._data(preprocessing)
        network, files = self._network(preprocessing, data)
        model = Classifier(network.float(), preprocessing).eval().to(self.runtime.device)
        grey = torch.full((1, *preprocessing.shape), 0.5, device=self.runtime.device)
        classes = clean_logits(model, grey).shape[1]
        if data and data.classes > classes:
            raise MuonbenchError(f"{self.dataset} has {data.classes} classes, but the model has {classes}")
        findings, accuracy = Findings(), _accuracy(model, data, self.runtime.device) if data else None
        if data and accuracy is not None:
            findings.check_clean_accuracy(accuracy, len(data.images), classes, None)
        hashes = {name: file_digest(path) for name, path in files.items()}
        manifest = Manifest(
            name=out.resolve().name,
            architecture=self.architecture,
            architecture_options=self.arch_opt,
            code=self.code and Code(entry=self.code[0].resolve().name, function=self.code[1], files=hashes),
            classes=classes,
            class_names=data.class_names if data and data.classes == classes else None,
            preprocessing=preprocessing,
            dataset=self.dataset,
            radii=conventions(self.dataset).radii | radii,
            extra_data=self.options.extra_data,
            clean_accuracy=accuracy,
            environment=self.runtime.describe(),
        )
        with atomic_folder(out) as partial:
            save_model(partial, network, manifest, {name: path.read_bytes() for name, path in files.items()})
            self._check_reopens(partial)
        return manifest, len(data.images) if data else 0, findings.warnings

    def _check_reopens(self, folder: Path) -> None:
        try:
            open_model(folder, self.options.trust_code)
        except MuonbenchError as error:
            advice = ". Have the function only build the network, and give its weights with --weights" * bool(self.code)
            raise MuonbenchError(f"the imported model would not open again: {error}{advice}") from error

    def _preprocessing(self) -> Preprocessing:
        """The library's own; else the data set's for a registered architecture, and no normalisation for code."""
        own = self.entry.preprocessing if self.entry else own_preprocessing(self.architecture)
        usual = conventions(self.dataset).preprocessing
        settings = (own or usual).model_dump() if own or usual else {}  # type: ignore[union-attr]
        if self.code:
            settings = {name: value for name, value in settings.items() if name not in ("mean", "std")}
        channels, *size = self._stored_shape(bool(own)) or settings.get("shape", (3, 0, 0))
        settings["shape"] = (
            self.options.channels or channels,
            *([self.options.image_size] * 2 if self.options.image_size else size),
        )
        if not settings["shape"][1]:
            raise MuonbenchError("cannot tell what size of image the model takes: give --dataset or --image-size")
        settings |= {name: value for name, value in (("mean", self.options.mean), ("std", self.options.std)) if value}
        if max(settings.get("mean", [0])) > 1 and max(settings.get("std", [1])) > 1:
            raise MuonbenchError("--mean and --std apply to pixels in [0,1]: divide them by 255")
        return validate(Preprocessing, settings, "preprocessing")

    def _stored_shape(self, resizes: bool) -> tuple[int, ...] | None:
        """The shape that the data has of itself, unless it comes as files and the model `resizes` them."""
        if self.dataset is None or self.dataset == "imagenet":
            return None
        if self.dataset in DATASETS:
            return getattr(conventions(self.dataset).preprocessing, "shape", None)
        images = open_split(self.dataset, self.options.data_dir, "test", PHOTOS).images
        if isinstance(images, Files) and not resizes:
            return (size := images.stored_size()) and (3, *size)
        return images.shape if isinstance(images, Arrays) else None

    def _data(self, preprocessing: Preprocessing) -> Split | None:
        if not (self.dataset and at_hand(self.dataset, self.options.data_dir)):
            return None
        data = open_split(self.dataset, self.options.data_dir, "test", preprocessing)
        if data.images.shape != preprocessing.shape:
            raise MuonbenchError(f"{self.dataset} has images of shape {data.images.shape}, not {preprocessing.shape}")
        return first_samples(data, self.options.samples or min(MOST_SAMPLES, len(data.images)))

    def _network(self, preprocessing: Preprocessing, data: Split | None) -> tuple[nn.Module, dict[str, Path]]:
        """With the user's files that build it."""
        if self.published:
            return pretrained(self.architecture), {}
        path = self.options.weights or (self.entry.fetch(self.options.model_dir) if self.entry else None)
        weights, files = read_weights(path, self.options.trust_code) if path else None, {}
        if self.code:
            network, used = run_factory(*self.code)
            files = {file.relative_to(self.code[0].resolve().parent).as_posix(): file for file in used}
        else:
            classes = self.options.classes or conventions(self.dataset).classes or (data.classes if data else None)
            if not (classes or self.library):
                raise MuonbenchError("cannot tell how many classes the model has: give --dataset or --classes")
            network = build_network(self.architecture, self.arch_opt, classes or 1000, preprocessing.shape)
        if weights is not None:
            load_strictly(network, weights, path, zoo.normalisation_constants(network) if self.entry else ())
        return network, files


def _accuracy(model: nn.Module, data: Split, device: torch.device) -> float:
    right = 0
    for ids in torch.arange(len(data.images)).split(default_batch_size(data.images.shape, device)):
        logits = clean_logits(model, data.images.take(ids).to(device))
        right += int((logits.argmax(1).cpu() == data.images.labels[ids]).sum())
    return right / len(data.images)
