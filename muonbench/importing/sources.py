"""The kinds of source that `muonbench import` takes, each reduced to the same few facts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from muonbench.architectures import zoo
from muonbench.data.class_names import in_output_order
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_json
from muonbench.formats.manifest import Preprocessing
from muonbench.importing import hugging_face
from muonbench.importing.libraries import (
    own_pipeline,
    own_preprocessing,
    pretrained,
    published_classes,
    timm_pipeline,
    timm_preprocessing,
)
from muonbench.importing.options import ImportOptions
from muonbench.importing.pipeline import Pipeline
from muonbench.models.classifier import architecture_options, build_network
from muonbench.models.exported import example_inputs, export_format, load_exported
from muonbench.models.user_code import OwnNetwork, own_network, require_trust, run_factory, split_factory

Shape = tuple[int, int, int]


@dataclass
class Source:
    architecture: str
    build: Callable[[int | None, Shape], nn.Module | OwnNetwork]
    """Takes the number of classes, if that is known, and the shape of an image."""
    options: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    """As its library publishes it."""
    normalised_like_the_data: bool = False
    """Whether it takes the data set's usual mean and std, unless others are given."""
    shape: Shape | None = None
    dataset: str | None = None
    """The one that it is for, unless --dataset names another."""
    class_names: list[str] | None = None
    entry: zoo.Entry | None = None
    warnings: list[str] = field(default_factory=list)
    weights: Path | None = None
    """Its own, unless --weights names others."""
    classes: int | None = None
    pipeline: Pipeline | None = None
    """Its library's own way from an image to the network's input, which ours must match."""


def _registered(name: str, options: ImportOptions, dataset: str | None) -> Source:
    family, colon, rest = name.partition(":")
    library, name = family.lower() if colon else None, family.lower() + colon + rest
    entry = zoo.Entry(rest, dataset or "cifar10", options.threat) if library == "robustbench" else None
    chosen = {"dataset": dataset or "cifar10", "threat": options.threat} if entry else {}
    resolved = architecture_options(name, chosen | options.arch_opt)
    published = library in ("timm", "torchvision") and not options.weights
    if not (entry or published or options.weights):
        raise MuonbenchError(f"{name} is an architecture without weights: give --weights FILE")

    def build(classes: int | None, shape: Shape) -> nn.Module:
        if not (classes or library):
            raise MuonbenchError("cannot tell how many classes the model has: give --dataset or --classes")
        return pretrained(name) if published else build_network(name, resolved, classes or 1000, shape)

    if entry:
        return Source(name, build, resolved, entry.preprocessing, True, dataset="cifar10", entry=entry)
    usual = "imagenet" if published and published_classes(name) == 1000 else None
    return Source(name, build, resolved, own_preprocessing(name), True, dataset=usual, pipeline=own_pipeline(name))


def _is_timm_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and "pretrained_cfg" in read_json(folder / "config.json")


def _timm_folder(folder: Path, options: ImportOptions) -> Source:
    """As `timm.models.save_for_hf` writes one, and as the hub has timm's models."""
    config, files = read_json(folder / "config.json"), (folder / "model.safetensors", folder / "pytorch_model.bin")
    name, own = f"timm:{config.get('architecture')}", config["pretrained_cfg"]
    pooling = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    arguments = {k: v for k, v in config.get("model_args", {}).items() if k not in ("num_classes", "in_chans")}
    resolved = architecture_options(name, pooling | arguments | options.arch_opt)
    names, classes = (
        config.get("label_names") or config.get("labels"),
        config.get("num_classes", own.get("num_classes")),
    )
    return Source(
        name,
        lambda count, shape: build_network(name, resolved, classes or count or 1000, shape),
        resolved,
        timm_preprocessing(own),
        class_names=in_output_order(names) if names else None,
        weights=next((file for file in files if file.is_file()), files[0]),
        classes=classes,
        pipeline=timm_pipeline(own),
    )


def _own_code(file: Path, function: str, options: ImportOptions) -> Source:
    def build(classes: int | None, shape: Shape) -> OwnNetwork:
        offered = {"classes": classes, "shape": list(shape)}
        known = {name: value for name, value in offered.items() if value}
        # A default of the function's own is what its weights were made with, unless the user says otherwise.
        return run_factory(file, function, options.arch_opt, known, keep_defaults=not options.classes)

    return Source(f"{file.name}:{function}", build)


def _exported(path: Path) -> Source:
    network = load_exported(path)
    sides = next((tuple(each.shape[1:]) for each in example_inputs(network)), ())
    shape: Any = sides if sides and all(type(side) is int for side in sides) else None
    return Source(f"exported:{path.name}", lambda *_: own_network(network, path, "", {}), shape=shape)


def _from_hugging_face(name: str, options: ImportOptions) -> Source:
    published = hugging_face.load_published(name, needs_processor=not (options.mean and options.std))
    own, names = hugging_face.own_preprocessing(published), published.class_names
    advice = "Check the clean accuracy, and set --mean, --std, --resize and --crop-fraction if it is low."
    unknown = own is None and not (options.mean and options.std)
    warnings = [f"The model has no image processor, so its normalisation is unknown. {advice}"] if unknown else []
    return Source(
        f"hf:{Path(name).resolve().name if Path(name).is_dir() else name}",
        lambda *_: published.network,
        {"config": published.config},
        own,
        dataset="imagenet" if names and len(names) == 1000 and names[0].startswith("tench") else None,
        class_names=names,
        warnings=warnings,
        pipeline=published.pixel_values if own else None,
    )


def find_source(name: str, options: ImportOptions, dataset: str | None) -> Source:
    path = Path(name)
    if factory := split_factory(name):
        require_trust(name, options.trust_code)
        return _own_code(*factory, options)
    if _is_timm_folder(path):
        return _timm_folder(path, options)
    beside = options.weights.parent if options.weights and _is_timm_folder(options.weights.parent) else None
    if beside and f"timm:{read_json(beside / 'config.json').get('architecture')}" == name.lower().partition(".")[0]:
        return _timm_folder(beside, options)
    if name.lower().startswith("hf:") or (path / "config.json").is_file():
        return _from_hugging_face(name[3:] if name.lower().startswith("hf:") else name, options)
    if path.suffix.lower() == ".onnx":
        raise MuonbenchError(
            f"{name} is an ONNX file, which gives no gradients. Import the PyTorch model that it came from, or convert"
            " it with a tool such as onnx2torch in a FILE.py:FUNCTION"
        )
    if path.is_file() and export_format(path):
        require_trust(name, options.trust_code)
        return _exported(path)
    if (
        path.suffix.lower() in (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl")
        and ":" not in name
    ):
        if not path.is_file():
            raise MuonbenchError(f"there is no file at {name}")
        raise MuonbenchError(
            f"{name} holds weights, but not the network that they belong to. Name that as the source, as in"
            f" `muonbench import FILE.py:FUNCTION --weights {name}`; `muonbench list archs` has the built-in ones"
        )
    return _registered(name, options, dataset)
