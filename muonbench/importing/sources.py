"""The kinds of source that `muonbench import` takes, each reduced to the same few facts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from muonbench.architectures import zoo
from muonbench.data.class_names import in_output_order
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_json
from muonbench.importing import hugging_face
from muonbench.importing.descriptions import read_description
from muonbench.importing.layouts import weight_tables
from muonbench.importing.libraries import (
    chosen_options,
    library_origin,
    own_pipeline,
    own_preprocessing,
    pretrained,
    published_classes,
    timm_pipeline,
    timm_preprocessing,
)
from muonbench.importing.onnx_source import onnx_source
from muonbench.importing.options import ImportOptions
from muonbench.importing.source import Shape, Source
from muonbench.models.black_box import BlackBox
from muonbench.models.classifier import architecture_options, build_network
from muonbench.models.exported import example_inputs, export_format, load_exported
from muonbench.models.onnx.files import is_onnx
from muonbench.models.user_code import OwnNetwork, own_network, require_trust, run_factory, split_factory
from muonbench.models.weights import Checkpoint, read_checkpoint


def _registered(name: str, options: ImportOptions, dataset: str | None, checkpoint: Checkpoint | None) -> Source:
    family, colon, rest = name.partition(":")
    library = family.lower() if colon else None
    name = family.lower() + colon + rest
    if library == "robustbench":
        return _from_the_zoo(name, options, dataset or "cifar10")
    weight_names = [key for _, table in weight_tables(checkpoint.content) for key in table] if checkpoint else None
    chosen = chosen_options(name, weight_names)
    resolved = architecture_options(name, chosen | options.arch_opt)
    has_published = library in ("timm", "torchvision")
    if not (has_published or checkpoint):
        raise MuonbenchError(f"{name} is an architecture without weights: give --weights FILE")

    def build(classes: int | None, shape: Shape) -> nn.Module:
        if not (classes or library):
            raise MuonbenchError("cannot tell how many classes the model has: give --dataset or --classes")
        return build_network(name, resolved, classes or 1000, shape) if checkpoint else pretrained(name, resolved)

    source = Source(name, build, resolved, library_origin(name), own_preprocessing(name), normalised_like_the_data=True)
    if has_published:
        source.pipeline = own_pipeline(name)
        source.backbone = lambda: pretrained(name, resolved).state_dict()
        source.other_options = f"{library}'s defaults"
    if not checkpoint and published_classes(name) == 1000:
        source.dataset = "imagenet"
    if checkpoint and "transform_input" in chosen and "transform_input" not in options.arch_opt:
        source.findings.warn(
            "preprocessing",
            f"{name} was built with transform_input=true, as it is for torchvision's published weights and those that"
            " were fine-tuned from them. For weights that were trained from scratch, give --arch-opt"
            " transform_input=false.",
        )
    return source


def _from_the_zoo(name: str, options: ImportOptions, dataset: str) -> Source:
    entry = zoo.Entry(name.partition(":")[2], dataset, options.threat)
    resolved = architecture_options(name, {"dataset": dataset, "threat": options.threat} | options.arch_opt)
    return Source(
        name,
        lambda classes, shape: build_network(name, resolved, classes or 1000, shape),
        resolved,
        "RobustBench's entry",
        entry.preprocessing,
        dataset="cifar10",
        entry=entry,
    )


def _is_timm_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and "pretrained_cfg" in read_json(folder / "config.json")


def _timm_folder(folder: Path, options: ImportOptions) -> Source:
    """As `timm.models.save_for_hf` writes one, and as the hub has timm's models."""
    config = read_json(folder / "config.json")
    name = f"timm:{config.get('architecture')}"
    published = config["pretrained_cfg"]
    pooling = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    arguments = {k: v for k, v in config.get("model_args", {}).items() if k not in ("num_classes", "in_chans")}
    resolved = architecture_options(name, pooling | arguments | options.arch_opt)
    names = config.get("label_names") or config.get("labels")
    classes = config.get("num_classes", published.get("num_classes"))
    files = (folder / "model.safetensors", folder / "pytorch_model.bin")
    weights = next((file for file in files if file.is_file()), files[0])
    return Source(
        name,
        lambda count, shape: build_network(name, resolved, classes or count or 1000, shape),
        resolved,
        "its config.json",
        timm_preprocessing(published),
        class_names=in_output_order(names) if names else None,
        classes=classes,
        weights=weights,
        backbone=lambda: read_checkpoint(weights, options.trust_code).content,
        pipeline=timm_pipeline(published),
        other_options="timm's defaults",
    )


def _own_code(file: Path, function: str, options: ImportOptions) -> Source:
    def build(classes: int | None, shape: Shape) -> OwnNetwork:
        offered = {"classes": classes, "shape": list(shape)}
        known = {name: value for name, value in offered.items() if value}
        # A default of the function's own is what its weights were made with, unless the user says otherwise.
        built = run_factory(file, function, options.arch_opt, known, not options.classes, may_be_black_box=True)
        if isinstance(built.network, BlackBox):
            source.clue = (
                f"{function} was taken for a black box of NumPy images. If it builds a network, give its argument with"
                " --arch-opt."
            )
        return built.for_classes(classes)

    source = Source(f"{file.name}:{function}", build)
    return source


def _exported(path: Path, options: ImportOptions) -> Source:
    if options.arch_opt:
        raise MuonbenchError(f"{path} is a finished graph, which has no constructor to take --arch-opt")
    network = load_exported(path)
    source = Source(f"exported:{path.name}", lambda *_: own_network(network, path, "", {}), origin="the exported file")
    sides: Any = next((tuple(each.shape[1:]) for each in example_inputs(network)), ())
    if sides and all(type(side) is int for side in sides):
        source.shape = sides
    source.take_description(read_description(path, source.findings), path)
    return source


def _from_hugging_face(name: str, options: ImportOptions) -> Source:
    published = hugging_face.load_published(name, options.arch_opt, needs_processor=not (options.mean and options.std))
    preprocessing = hugging_face.own_preprocessing(published)
    names = published.class_names
    source = Source(
        f"hf:{Path(name).resolve().name if Path(name).is_dir() else name}",
        lambda *_: published.network,
        {"config": published.config},
        "its configuration and image processor",
        preprocessing,
        dataset="imagenet" if names and len(names) == 1000 and names[0].startswith("tench") else None,
        class_names=names,
        backbone=published.weights,
        missing=published.missing,
        pipeline=published.pixel_values if preprocessing else None,
        other_options="its config.json" + "".join(f", with {key}={value}" for key, value in options.arch_opt.items()),
    )
    if preprocessing is None and not (options.mean and options.std):
        source.findings.warn(
            "preprocessing",
            "The model has no image processor, so its normalisation is unknown. Check the clean accuracy, and set"
            " --mean, --std, --resize and --crop-fraction if it is low.",
        )
    return source


def find_source(name: str, options: ImportOptions, dataset: str | None, checkpoint: Checkpoint | None) -> Source:
    """`checkpoint` is that of --weights."""
    source = _source(name, options, dataset, checkpoint)
    if checkpoint and source.class_names and not source.manifest:
        tensors = (tensor for _, table in weight_tables(checkpoint.content) for tensor in table.values())
        if not any(tensor.ndim >= 2 and len(tensor) == len(source.class_names) for tensor in tensors):
            return replace(source, class_names=None, dataset=None)  # The weights are for other classes.
    return source


def _source(name: str, options: ImportOptions, dataset: str | None, checkpoint: Checkpoint | None) -> Source:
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
    if is_onnx(path):
        return onnx_source(path, options)
    if path.is_file() and export_format(path):
        require_trust(name, options.trust_code)
        return _exported(path, options)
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
    return _registered(name, options, dataset, checkpoint)
