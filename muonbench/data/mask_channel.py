"""For training: images with their masks as one more channel, so that a random crop or flip moves both alike."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from muonbench.data.augment import Augmentation
from muonbench.data.files import Files
from muonbench.data.images import Arrays, Images
from muonbench.data.masks import Masks


class _MaskedFiles(Files):
    def __init__(self, files: Files, masks: Masks) -> None:
        super().__init__(files.paths, files.names, files.labels, files.preprocessing)
        self.masks = masks

    def _mask(self, index: int, augment: Augmentation | None) -> Tensor:
        """A mask of the model's input size belongs to that frame, and not to the file, so it stays where it is."""
        if augment is None or not self.masks.follows_files[int(self.masks.places[index])]:
            return self.masks.take(torch.tensor([index]))[0]
        region = self.masks.regions.read(int(self.masks.places[index]))
        return self.random_view(Image.fromarray(region.astype(np.float32)), index, augment, "box") > 0

    def load(self, index: int, augment: Augmentation | None = None) -> Tensor:
        return torch.cat([super().load(index, augment), self._mask(index, augment).float()])


def with_mask_channel(images: Images, masks: Masks) -> Images:
    """Only `stream` is meant to be called on the result."""
    if isinstance(images, Files):
        return _MaskedFiles(images, masks)
    assert isinstance(images, Arrays)
    channel = masks.take(torch.arange(len(images))).to(images.pixels)
    return Arrays(torch.cat([images.pixels, channel], 1), images.labels)
