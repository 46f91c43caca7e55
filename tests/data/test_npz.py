"""Arrays in an `.npz`."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from muonbench import MuonbenchError
from muonbench.data.catalog import open_split
from muonbench.data.npz import read_npz
from tests.toys import blobs


def test_fashion_mini_is_part_of_the_package():
    train, test = (open_split("fashion-mini", None, split) for split in ("train", "test"))
    assert (len(train.images), len(test.images), test.images.shape, test.classes) == (5000, 1000, (1, 28, 28), 10)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"x": x[:, 0], "y": y},
        lambda x, y: {"X": x.transpose(0, 2, 3, 1), "Y": y[:, None]},
        lambda x, y: {"x": x.astype(np.float32) / 255, "y": y.astype(np.float64)},
    ],
)
def test_an_npz_in_any_usual_layout(form):
    x, y = blobs(6, 0)
    np.savez("plain.npz", x=x, y=y)
    np.savez("my données.npz", **form(x, y))
    assert len({open_split(name, None, "test").images.digest() for name in ("plain.npz", "my données.npz")}) == 1


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": np.zeros((2, 1, 4, 4))}, "needs the arrays x and y"),
        ({"x": np.full((2, 1, 4, 4), 200.0), "y": [0, 1]}, "divide them by 255"),
        ({"x": np.zeros((2, 8, 8, 4), "u1"), "y": [0, 1]}, "alpha channel"),
        ({"x": np.zeros((2, 1, 1, 4100), "u1"), "y": [0, 1]}, "4,096 pixels a side"),
        ({"x": np.zeros((2, 1, 4, 4)), "y": [0, 10**6]}, "1,000,000 classes"),
        ({"x": np.full((2, 1, 4, 4), 60000, "u2"), "y": [0, 1]}, "largest value"),
        ({"x": np.array([None, 1]), "y": [0, 1]}, "not an .npz of numbers"),
        ({"x": np.zeros((2, 1, 4, 4)), "y": ["cat", "dog"]}, "arrays of numbers"),
    ],
)
def test_a_bad_npz_is_refused(arrays, cause):
    np.savez("bad.npz", **arrays)
    with pytest.raises(MuonbenchError, match=cause):
        open_split("bad.npz", None, "test")


def test_an_npz_larger_than_memory_is_refused_from_its_header():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**12, 3, 8, 8)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", b"")
    with pytest.raises(MuonbenchError, match="more than the memory"):
        open_split("huge.npz", None, "test")


@pytest.mark.parametrize("names", ["train_images train_labels val_images val_labels", "Xtrain Ytrain Xtest Ytest"])
def test_arrays_under_other_usual_names(names):
    arrays = [np.zeros((3, 4, 4), np.uint8), np.array([[0], [1], [2]]), np.zeros((1, 4, 4), np.uint8), np.array([[1]])]
    np.savez("d.npz", **dict(zip(names.split(), arrays, strict=True)))
    train, test = (read_npz(Path("d.npz"), split) for split in ("train", "test"))
    assert (len(train.images), len(test.images), test.classes) == (3, 1, 3) and names.split()[0] in test.account
