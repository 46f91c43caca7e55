"""The inputs that a model may have been trained on instead of those that it gets, each with the way to give it them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from muonbench.data.catalog import DATASETS, PHOTOS, conventions
from muonbench.data.images import Images, Split
from muonbench.formats.manifest import Manifest, Preprocessing
from muonbench.formats.sizes import format_size

_CIFAR = DATASETS["cifar10"].preprocessing or PHOTOS
_NORMALISATIONS = {
    "pixels in [0,1], with no normalisation": ([0.0], [1.0]),
    "pixels from 0 to 255": ([0.0], [1 / 255]),
    "pixels normalised as for ImageNet": (PHOTOS.mean, PHOTOS.std),
    "pixels normalised to [-1,1]": ([0.5], [0.5]),
    "pixels normalised as for CIFAR-10": (_CIFAR.mean, _CIFAR.std),
    "pixels normalised as for MNIST": ([0.1307], [0.3081]),
    "pixels from 0 to 255, less Caffe's mean": ([0.4076, 0.458, 0.485], [1 / 255]),
}
_SIDES_OF_FILES = (224, 32, 64, 128, 256, 299)
_SIDES_OF_NETWORKS = (224, 32, 64)
_LARGEST_SIDE = 512


class OtherInput(NamedTuple):
    description: str
    preprocessing: Preprocessing
    remedy: str


def _changes_of_pixels(present: Preprocessing, dataset: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    channels = present.shape[0]
    usual = conventions(dataset).preprocessing
    of_the_data = {f"pixels normalised as is usual for {dataset}": (usual.mean, usual.std)} if usual else {}
    others = {description: pair for description, pair in _NORMALISATIONS.items() if pair not in of_the_data.values()}
    normalisations = {
        description: {"mean": mean, "std": std}
        for description, (mean, std) in (of_the_data | others).items()
        if len(mean) in (1, channels) and (mean, std) != (present.mean, present.std)
    }
    order = f"its channels as {'RGB' if present.bgr else 'BGR'}"
    if channels == 3:
        yield order, {"bgr": not present.bgr}
    yield from normalisations.items()
    if channels == 3:
        for description, change in normalisations.items():
            yield f"{order}, and {description}", change | {"bgr": not present.bgr}


def _changes_of_size(present: Preprocessing, images: Images) -> Iterator[tuple[str, dict[str, Any]]]:
    """Image files can be read at another size. Other images can only be scaled inside the model."""
    channels, height, width = present.shape
    if not images.are_files:
        for side in _SIDES_OF_NETWORKS:
            if side > max(height, width) and (side, side) != present.network_size:
                yield f"images of size {side}", {"network_size": (side, side)}
        return
    stored = images.stored_size()
    if stored and max(stored) <= _LARGEST_SIDE and (stored, 1) != ((height, width), present.crop_fraction):
        whole = {"shape": (channels, *stored), "crop_fraction": 1.0}
        yield f"whole images at their own size of {format_size(stored)}", whole
    yield "whole images, squashed to its size and not cropped", {"resize": "squash", "crop_fraction": 1.0}
    for side in _SIDES_OF_FILES:
        if (side, side) != (height, width):
            yield f"images of size {side}", {"shape": (channels, side, side)}


def _numbers(values: list[float]) -> str:
    return ",".join("1/255" if value == 1 / 255 else f"{value:g}" for value in values)


def _as_flags(change: dict[str, Any]) -> str:
    flags = []
    for name, value in change.items():
        if name == "bgr":
            flags.append("--bgr" if value else "--no-bgr")
        elif name == "shape":
            flags.append(f"--image-size {format_size(value[1:])}")
        elif name == "network_size":
            flags.append(f"--network-size {format_size(value)}")
        else:
            flags.append(f"--{name.replace('_', '-')} {_numbers(value) if isinstance(value, list) else value}")
    return " ".join(flags)


def _as_code(change: dict[str, Any]) -> str:
    code = "x.flip(1)" if change.get("bgr") else "x"
    if "network_size" in change:
        code = f"torch.nn.functional.interpolate({code}, {change['network_size']}, mode='bilinear')"
    if "mean" in change:
        mean, std = (f"x.new_tensor([{_numbers(change[name])}]).view(-1, 1, 1)" for name in ("mean", "std"))
        code = f"({code} - {mean}) / {std}"
    return code


def _remedy(change: dict[str, Any], manifest: Manifest | None) -> str:
    if manifest is None:
        return f"Begin the model's forward with x = {_as_code(change)}"
    if manifest.is_imported:
        return f"Import the model with {_as_flags(change)}"
    return f"Export the model as a .pt2, and import that with {_as_flags(change)}"


def _described(
    changes: list[tuple[str, dict[str, Any]]], present: Preprocessing, manifest: Manifest | None
) -> Iterator[OtherInput]:
    for description, change in changes:
        yield OtherInput(description, present.model_copy(update=change), _remedy(change, manifest))


def other_inputs(present: Preprocessing, data: Split, manifest: Manifest | None) -> Iterator[OtherInput]:
    """The plainest changes come first. `manifest` is None for a caller's own module or function."""
    of_pixels = list(_changes_of_pixels(present, data.source))
    of_size = list(_changes_of_size(present, data.images))
    changes = of_size + of_pixels if data.images.are_files else of_pixels + of_size
    if manifest and manifest.training:  # Its size and normalisation are known, but not the channels of its data.
        changes = [(description, change) for description, change in changes if set(change) == {"bgr"}]
    return _described(changes, present, manifest)


def other_normalisations(present: Preprocessing, data: Split, manifest: Manifest | None) -> Iterator[OtherInput]:
    """Those of the other inputs that have another mean and std."""
    changes = [
        (description, change) for description, change in _changes_of_pixels(present, data.source) if "mean" in change
    ]
    return _described(changes, present, manifest)
