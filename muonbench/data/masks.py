"""The pixels of each image that an adversary may change, at the size at which the model takes the image."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from muonbench.data.images import Images
from muonbench.errors import MuonbenchError
from muonbench.formats.regions import Regions, joint_digest, region_digest


@dataclass(frozen=True)
class Masks:
    packed: np.ndarray
    """A row of bits for each mask."""
    places: Tensor
    """The row of each sample."""
    size: tuple[int, int]
    sha256: str
    """The hash of the masks as they were given, so that models with different preprocessing stay comparable."""
    regions: Regions
    follows_files: list[bool]
    """For each mask, whether it has the size of its images as they are stored, and is cut as they are."""

    @property
    def source(self) -> Path | None:
        return self.regions.place

    def take(self, ids: Tensor) -> Tensor:
        """(batch, 1, height, width): True where a pixel may change."""
        bits = np.unpackbits(self.packed[self.places[ids].numpy()], axis=1, count=self.size[0] * self.size[1])
        return torch.from_numpy(bits).bool().view(-1, 1, *self.size)

    def subset(self, ids: Tensor) -> "Masks":
        return replace(self, places=self.places[ids])

    @property
    def distinct(self) -> Tensor:
        """The ids of samples that have all the masks between them."""
        return torch.arange(1 if len(self.packed) == 1 else len(self.places))

    @property
    def share(self) -> float:
        """The share of an image's pixels that may change, on average."""
        counts = sum(int(self.take(ids).sum()) for ids in self.distinct.split(256))
        return counts / (len(self.distinct) * self.size[0] * self.size[1])


def _cut_like_a_file(region: np.ndarray, images: Images) -> np.ndarray:
    """A pixel may change if any of the stored pixels that it covers may."""
    from muonbench.data.files import prepared  # torchvision takes a second to load.

    assert images.preprocessing
    by_area = images.preprocessing.model_copy(update={"interpolation": "box"})
    return prepared(Image.fromarray(region.astype(np.float32)), by_area)[0].numpy() > 0


def _at_input_size(region: np.ndarray, images: Images, samples: range, name: str) -> tuple[np.ndarray, bool]:
    """`region` is the mask of these `samples`. It has the size of their files, or else of the model's input.

    With the result comes whether it is the former.
    """
    size = images.shape[1:]
    misfit = next((sample for sample in samples if images.size_of(sample) != region.shape), None)
    if misfit is None:
        return (_cut_like_a_file(region, images) if images.are_files else region), True
    if region.shape == size:
        return region, False
    image = images.names[misfit] if images.names else "each image"
    stored = images.size_of(misfit)
    either = f", or the {size[0]}×{size[1]} that the model takes" if stored != size else ""
    raise MuonbenchError(
        f"{name} is {region.shape[0]}×{region.shape[1]}, but {image} is {stored[0]}×{stored[1]}: give a mask of that"
        f" size{either}"
    )


def fitted_masks(regions: Regions, images: Images) -> Masks:
    """Refuses a mask that does not fit its image, or leaves nothing of it to change."""
    is_shared = len(regions) == 1
    rows = []
    digests = []
    follows_files = []
    for index, source in enumerate(regions.sources):
        whose = "" if is_shared else f" of sample {index}"
        name = f"the mask {source}" if isinstance(source, Path) else f"the mask{whose}"
        region = regions.read(index)
        samples = range(len(images)) if is_shared else range(index, index + 1)
        fitted, follows_file = _at_input_size(region, images, samples, name)
        if not fitted.any():
            cause = "lies outside the crop that the model sees" if region.any() else "is empty"
            raise MuonbenchError(
                f"{name} {cause}, so no attack could change anything. White, or True, marks the pixels that may change"
            )
        rows.append(np.packbits(fitted))
        digests.append(region_digest(region))
        follows_files.append(follows_file)
    places = torch.zeros(len(images), dtype=torch.long) if is_shared else torch.arange(len(images))
    return Masks(np.stack(rows), places, images.shape[1:], joint_digest(digests), regions, follows_files)


def without_mask_channel(batch: Tensor, channels: int) -> tuple[Tensor, Tensor | None]:
    """The images, and their mask in the same shape if the batch has it as one more channel."""
    if batch.shape[1] == channels:
        return batch, None
    images = batch[:, :channels].contiguous()
    return images, (batch[:, channels:] > 0).expand_as(images).contiguous()
