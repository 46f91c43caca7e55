"""`train --mask`: the attack keeps to the mask, wherever augmentation has moved it."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError
from muonbench.data.augment import Augmentation
from muonbench.data.files import Files
from muonbench.data.images import Arrays
from muonbench.data.mask_channel import with_mask_channel
from muonbench.data.masks import fitted_masks, without_mask_channel
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.regions import Regions
from muonbench.training.batch_adversary import BatchAdversary


def picture(name, rows, size=8):
    region = np.zeros((size, size), bool)
    region[rows, : size // 2] = True
    Image.fromarray(region).save(name)
    return region


@pytest.mark.parametrize("kind", ["arrays", "files"])
def test_a_random_crop_and_flip_move_the_mask_with_its_image(kind, tmp_path):
    """The image is its own mask."""
    path = tmp_path / "mask.png"
    region = picture(path, slice(8, 20), size=32)
    labels = torch.zeros(8, dtype=torch.long)
    images = Arrays(255 * torch.from_numpy(region).byte().expand(8, 1, -1, -1), labels)
    if kind == "files":
        images = Files([path] * 8, ["mask.png"] * 8, labels, Preprocessing(shape=(1, 16, 16)))
    masked = with_mask_channel(images, fitted_masks(Regions([path]), images))
    ((batch, _),) = masked.stream(torch.arange(8)[None], Augmentation(0), torch.device("cpu"), 0)
    ((plain, _),) = images.stream(torch.arange(8)[None], Augmentation(0), torch.device("cpu"), 0)
    pixels, masks = without_mask_channel(batch, 1)
    assert torch.equal(pixels, plain) and len(masks.unique(dim=0)) > 4
    assert masks[pixels > 0.6].all() and not masks[pixels == 0].any()


@pytest.mark.parametrize("adversary", ["apgd", "single-step"])
def test_training_changes_no_pixel_outside_the_mask(adversary, train, monkeypatch):
    region = torch.from_numpy(picture("mask.png", slice(2, 5)))
    changes = []

    def watched(self, images, *rest, attack=BatchAdversary.__call__):
        points = attack(self, images, *rest)
        changes.append((points != images).any(1).any(0))
        return points

    monkeypatch.setattr(BatchAdversary, "__call__", watched)
    train("run", mask="mask.png", augment=False, adversary=adversary, epochs=1, accumulate=2)
    assert torch.equal(torch.stack(changes[-16:]).any(0), region)  # Those before the steps are the self-check's.


def test_validation_keeps_to_the_mask_and_another_mask_is_another_run(train):
    picture("mask.png", slice(0, 1))
    options = {"norms": "linf", "eps": {"linf": 0.3}, "radius_warmup": 1}
    run = train("run", mask="mask.png", **options)
    row = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])
    assert row["val_linf"] > row["val_clean"] / 2  # Over the whole image, this radius leaves nothing.
    picture("mask.png", slice(0, 2))
    with pytest.raises(MuonbenchError, match="another --mask"):
        train("run", mask="mask.png", **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"norms": "none"}, "at least one norm"), ({"select": "certified"}, "takes no mask"), ({}, "there is no mask")],
)
def test_a_mask_that_training_cannot_use_is_refused(options, cause, train):
    with pytest.raises(MuonbenchError, match=cause):
        train("run", mask="mask.png", **options)
