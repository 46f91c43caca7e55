"""Augmentation on the device."""

import torch

from muonbench.data.augment import crop_and_flip


def test_augmentation_is_a_padded_crop_and_a_mirror():
    pixels, dice = torch.rand(50, 3, 8, 6), torch.rand(50, 3)
    for image, (top, left, flip), got in zip(pixels, dice, crop_and_flip(pixels, dice), strict=True):
        crop = torch.nn.functional.pad(image, (4,) * 4)[:, int(9 * top) :, int(9 * left) :][:, :8, :6]
        assert torch.equal(got, crop.flip(2) if flip < 0.5 else crop)
