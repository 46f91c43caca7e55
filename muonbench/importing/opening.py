"""`muonbench.load_model` and `muonbench.load_dataset`: what the commands open, as a module and as tensors."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from muonbench.data.catalog import dataset_name, first_samples, open_split
from muonbench.data.for_model import in_models_order, open_for_model
from muonbench.data.images import Images, Split
from muonbench.errors import MuonbenchError, brief, unknown
from muonbench.formats.documents import validate
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.sizes import height_and_width
from muonbench.importing.importer import Import
from muonbench.importing.options import ImportOptions
from muonbench.models.classifier import Classifier
from muonbench.models.folder import is_model_or_run, open_model
from muonbench.runtime.device import Runtime

log = logging.getLogger(__name__)

_SPLITS = ("train", "test")


def load_model(path: str | os.PathLike[str], trust_code: bool = False, **options: Any) -> nn.Module:
    """A model on the CPU and in eval mode, which takes images in [0,1] and returns logits.

    `path` is a model folder, a run (for its best model), or any source that `muonbench import` takes, such as
    `timm:resnet18`. For a source, `options` are those of that command, such as `weights` and `image_size`.
    """
    name = os.fspath(path)
    if is_model_or_run(Path(name)):
        if given := ", ".join(options):
            raise MuonbenchError(f"{name} is a model folder, which has its own settings: leave out {given}")
        return open_model(name, trust_code)[0]
    checked = validate(ImportOptions, options | {"trust_code": trust_code}, "load_model")
    work = Import(name, checked, Runtime.choose("cpu"), measures=False)
    model = work.build(Path(name).name if os.path.isabs(name) else name).model
    for warning in work.findings.warnings:
        log.warning("%s", warning)
    return model


def _for_model(model: nn.Module, dataset: str, split: str, options: ImportOptions) -> Split:
    if not (isinstance(model, Classifier) and model.manifest):
        raise MuonbenchError("only a model from load_model knows its image size and its classes: give image_size")
    if options.image_size:
        raise MuonbenchError("the model has its own image size: give either it or image_size")
    data = open_for_model(model.manifest, dataset, options.data_dir, split, options.columns)
    return in_models_order(data, model.manifest)


def _for_any_model(dataset: str, split: str, options: ImportOptions) -> Split:
    data = open_split(dataset, options.data_dir, split, columns=options.columns)
    if data.account:
        log.info("%s", data.summary())
    images = data.images
    size = height_and_width(options.image_size) if options.image_size else None
    if not images.are_files:
        if size not in (None, images.shape[1:]):
            raise MuonbenchError(f"{dataset} has images of shape {images.shape}, and only image files are resized")
        return data
    if size is None and dataset == "imagenet":
        return data
    size = size or images.stored_size()
    if size is None:
        raise MuonbenchError(f"the files of {dataset} differ in size: give image_size, or the model that they are for")
    return replace(data, images=images.prepared_as(Preprocessing(shape=(3, *size))))


def _pixels(images: Images) -> Tensor:
    try:
        pixels = torch.empty(len(images), *images.shape)
    except RuntimeError as error:
        raise MuonbenchError(f"the images do not fit in memory ({brief(error)}): give samples") from error
    for ids in torch.arange(len(images)).split(256):
        pixels[ids] = images.take(ids)
    return pixels


def load_dataset(
    dataset: str | os.PathLike[str],
    split: Literal["train", "test"] = "test",
    *,
    samples: int | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    model: nn.Module | None = None,
    image_size: int | Sequence[int] | str | None = None,
    columns: Mapping[str, str] | None = None,
) -> tuple[Tensor, Tensor]:
    """The first `samples` images of any --dataset, as float32 (N, C, H, W) in [0,1], and their labels.

    With a `model` from `load_model`, they are just what `muonbench attack` gives it: files get its resize and crop, and
    the labels follow its classes. Without, files are resized and cropped to `image_size`, or else keep their size.
    """
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    given = {"samples": samples, "data_dir": data_dir, "image_size": image_size, "columns": columns or {}}
    options = validate(ImportOptions, given, "load_dataset")
    name = dataset_name(os.fspath(dataset))
    data = _for_any_model(name, split, options) if model is None else _for_model(model, name, split, options)
    images = first_samples(data, options.samples).images
    return _pixels(images), images.labels.clone()
