"""--extra-data."""

import json

import numpy as np
import pytest
import torch

from muonbench.training.batches import epoch_batches
from tests.toys import blobs


def generated(path, save=np.savez, **changes):
    x, y = blobs(100, 5)
    save(path, **{"image": x.transpose(0, 2, 3, 1), "label": y} | changes)
    return {(image.tobytes(), label) for image, label in zip(x, y.tolist(), strict=True)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_batch_has_its_share_and_validation_stays_real(save, plan):
    extra = generated("more.npz", save)
    own = plan(extra_data="more.npz", extra_share=0.75)
    assert own.extra.pixels.dtype == np.uint8 and isinstance(own.extra.pixels, np.memmap) == (save is np.savez)

    def are_extra(x, y):
        pixels = (255 * x).round().byte().numpy()
        return [(image.tobytes(), label) in extra for image, label in zip(pixels, y.tolist(), strict=True)]

    for batch in epoch_batches(own, 0, slice(None), torch.device("cpu"), 0):
        assert (sum(are_extra(*batch)), sum(are_extra(*batch)[:16])) == (24, 12)
    assert not any(are_extra(own.validation.take(torch.arange(32)), own.validation.labels))


def test_the_record_shows_extra_data_and_test_images_among_it(words, cli, refused):
    x, y = blobs(48, 1)
    np.savez("more.npz", image=x, label=y)
    cli(*words, "--extra-data", "more.npz", "--out", "run")
    record = json.loads(cli("attack", "run/last", "--attack", "pgd:steps=1", "--json").stdout)
    assert record["model"]["extra_data"] and "leak" in record["flags"]
    generated("more.npz")
    refused("other --extra-data", *words, "--extra-data", "more.npz", "--out", "run")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"label": np.full(100, 4)}, "has the label 4"),
        ({"label": np.zeros(99)}, "one whole label for each image"),
        ({"image": np.zeros((100, 8, 8, 1))}, "save the pixels as uint8"),
        ({"image": np.zeros((100, 9, 9, 1), np.uint8)}, "images of shape (1, 9, 9)"),
    ],
)
def test_data_that_does_not_fit_is_refused(changes, cause, words, refused):
    generated("more.npz", **changes)
    refused(cause, *words, "--extra-data", "more.npz")
