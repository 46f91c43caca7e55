"""What `import` and `train --init` say about a model that they have imported."""

from collections.abc import Mapping
from pathlib import Path

from muonbench.errors import some
from muonbench.formats.manifest import Manifest, Preprocessing
from muonbench.formats.sizes import format_size


def _steps(preprocessing: Preprocessing) -> str:
    if preprocessing.resize == "none":
        text = "Image files get their centre cropped."
    else:
        sides = "both sides" if preprocessing.resize == "squash" else "their shorter side"
        size = (
            format_size(preprocessing.resize_to) if preprocessing.resize == "squash" else min(preprocessing.resize_to)
        )
        text = f"Image files get {sides} resized to {size} ({preprocessing.interpolation}), and their centre cropped."
    if preprocessing.bgr:
        text += " The network gets the channels as BGR."
    if preprocessing.network_size:
        text += f" Inside the model, images are scaled to {format_size(preprocessing.network_size)}."
    return text


def summary(folder: Path, manifest: Manifest, origins: Mapping[str, str]) -> list[str]:
    """The lines that give each setting, and say where it came from."""
    preprocessing = manifest.preprocessing
    names = f" ({some(manifest.class_names)})" if manifest.class_names else ""
    mean, std = ([float(f"{value:.6g}") for value in values] for values in (preprocessing.mean, preprocessing.std))
    return [
        f"{folder}: {manifest.classes} classes{names}, images of shape {preprocessing.shape}, mean {mean}, std {std}",
        _steps(preprocessing),
        *(f"  {title}: {origin}" for title, origin in origins.items()),
    ]
