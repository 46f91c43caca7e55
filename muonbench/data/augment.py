"""Augmentation of small images, on the device that holds them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = 4


class Augmentation(NamedTuple):
    seed: int
    padding: int = PADDING
    flip: bool = True
    least_area: float = 0.08
    """The least share of an image file that a crop keeps."""


def crop_and_flip(pixels: Tensor, dice: Tensor, padding: int = PADDING, flip: bool = True) -> Tensor:
    """A crop from the zero-padded image and a mirror half the time. `dice` is three uniform numbers an image."""
    count, channels, height, width = pixels.shape
    padded = F.pad(pixels, (padding,) * 4)
    top, left = (dice[:, :2] * (2 * padding + 1)).long().T
    rows = top[:, None] + torch.arange(height, device=pixels.device)
    columns = left[:, None] + torch.arange(width, device=pixels.device)
    columns = torch.where(dice[:, 2:] < 0.5, columns.flip(1), columns) if flip else columns
    index = (rows[:, :, None] * padded.shape[3] + columns[:, None, :]).view(count, 1, -1)
    return padded.flatten(2).gather(2, index.expand(-1, channels, -1)).view(pixels.shape)
