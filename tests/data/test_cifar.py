"""CIFAR, in both of its releases."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from muonbench import MuonbenchError
from muonbench.data.catalog import open_split
from muonbench.data.cifar import CIFAR10, CIFAR100


def test_cifar10_from_its_folder_or_its_parent(shared):
    parent, own = (open_split("cifar10", shared / "data" / tail, "test") for tail in ("", "cifar-10-batches-bin"))
    assert torch.equal(parent.images.pixels, own.images.pixels)
    assert own.images.labels[:8].tolist() == [3, 8, 8, 0, 6, 6, 1, 6]
    assert own.images.labels.bincount().tolist() == [1000] * 10


@pytest.mark.parametrize("cifar", [CIFAR10, CIFAR100], ids=["cifar10", "cifar100"])
def test_torchvisions_folder_reads_as_the_binary_release_does(cifar):
    cifar, rng = replace(cifar, rows={"test": 5}), np.random.default_rng(0)
    pixels, labels = rng.integers(256, size=(5, 3072), dtype=np.uint8), rng.integers(cifar.classes, size=5)
    name, coarse = Path(cifar.binary_files["test"][0]), np.zeros((5, cifar.label_bytes - 1))
    binary, python = Path("a", cifar.binary_folder, name), Path("b", cifar.python_folder, name.stem)
    for path in (binary, python):
        path.parent.mkdir(parents=True)
    np.c_[coarse, labels, pixels].astype(np.uint8).tofile(binary)
    python.write_bytes(pickle.dumps({b"data": pixels, cifar.label_key.encode(): labels.tolist()}, 2))
    for folder in ("a", "b", binary.parent, python.parent):
        images = cifar.read(Path(folder), "test").images
        assert images.labels.tolist() == labels.tolist() and np.array_equal(images.pixels.flatten(1), pixels)
    for path in (binary, python):
        path.write_bytes(path.read_bytes()[:4000])
        with pytest.raises(MuonbenchError, match=f"{path.name} is truncated"):
            cifar.read(path.parent, "test")


def test_a_cifar_pickle_cannot_run_code():
    class Touches:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    Path("test_batch").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(MuonbenchError, match="asks for the code"):
        open_split("cifar10", ".", "test")
    assert not Path("ran").exists()
