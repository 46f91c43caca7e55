"""The proof of a library model's preprocessing: a real photo goes through the library's own steps, and through ours."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from muonbench.errors import MuonbenchError, brief
from muonbench.formats.manifest import Preprocessing

Pipeline = Callable[[Image.Image], Tensor]
"""From an image to the normalised input of a network."""

_PARTS = ((0, 0, 512, 600), (7, 90, 508, 421), (131, 60, 334, 339))
"""Parts of the photo: upright and wide, with even and odd margins."""
_TOLERANCE = 0.7 / 255
"""The mean difference of the pixels. Two libraries' resampling differs by less, and a shift by one pixel by more."""


def _photos(channels: int) -> list[Image.Image]:
    from matplotlib.cbook import get_sample_data

    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:  # type: ignore[arg-type]
        return [photo.crop(part).convert("L" if channels == 1 else "RGB") for part in _PARTS]


def _differing_step(theirs: Tensor, ours: Tensor) -> str | None:
    """Both are pixels in [0,1], if our mean and std are right."""

    def standardised(pixels: Tensor) -> Tensor:
        return (pixels - pixels.mean((1, 2), keepdim=True)) / pixels.std((1, 2), keepdim=True) * ours.std()

    if theirs.shape != ours.shape:
        return f"size, which it gives as {tuple(theirs.shape)} and its configuration as {tuple(ours.shape)}"
    if (theirs - ours).abs().mean() <= _TOLERANCE:
        return None
    for step, pixels in (("scale of the pixel values", theirs), ("channel order, which is BGR", theirs.flip(0))):
        if (standardised(pixels) - standardised(ours)).abs().mean() <= 2 * _TOLERANCE:
            return step
    return "resize, crop or padding"


def require_same_pipeline(pipeline: Pipeline, spec: Preprocessing, name: str) -> None:
    from muonbench.data.files import prepared  # torchvision takes a second to load.

    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (spec.mean, spec.std))
    for photo in _photos(spec.shape[0]):
        try:
            theirs = pipeline(photo).float()
            step = _differing_step(theirs * std + mean if theirs.shape == spec.shape else theirs, prepared(photo, spec))
        except Exception as error:  # A library's processor may raise anything.
            step = f"work, as it fails on a photo ({brief(error)})"
        if step:
            raise MuonbenchError(
                f"the image processor of {name} does more than resize, crop and normalise as muonbench does: the two"
                f" differ in the {step}. Import the network through a FILE.py:FUNCTION that takes that step itself"
            )
