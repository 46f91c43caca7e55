"""Data sets as people have them on disk."""

import csv
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError
from muonbench.data.augment import crop_and_flip
from muonbench.data.catalog import open_split
from muonbench.data.cifar import CIFAR10, CIFAR100
from muonbench.data.folders import ROBUSTBENCH_LIST
from muonbench.specs.manifest import Preprocessing
from tests.toys import blobs, image_folder

SMALL = Preprocessing(shape=(3, 8, 8))


def everything(split):
    return split.images.take(torch.arange(len(split.images)))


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
        ({"x": np.array([None, 1]), "y": [0, 1]}, "not an .npz of numbers"),
        ({"x": np.zeros((2, 1, 4, 4)), "y": ["cat", "dog"]}, "arrays of numbers"),
    ],
)
def test_a_bad_npz_is_refused(arrays, cause):
    np.savez("bad.npz", **arrays)
    with pytest.raises(MuonbenchError, match=cause):
        open_split("bad.npz", None, "test")


def test_images_of_every_kind_among_the_litter_of_file_managers():
    folder = Path("mes photos", "Val", "café")
    folder.mkdir(parents=True)
    kinds = {"a.JPEG": "RGB", "b.jpg": "L", "c.jpeg": "CMYK", "d.PNG": "RGBA", "e.png": "P", "f.bmp": "RGB"}
    for name, mode in kinds.items():
        Image.new("RGB", (12, 9), (102, 102, 102)).convert(mode).save(folder / name)
    Image.fromarray(np.full((9, 12), 102 * 257, np.uint16)).save(folder / "g.png")
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "../.DS_Store", "../../Thumbs.db"):
        (folder / name).write_bytes(b"litter")
    for where in ("mes photos", "mes photos/Val"):
        split = open_split(where, None, "test", SMALL)
        assert split.class_names == ["café"]
        torch.testing.assert_close(everything(split), torch.full((7, 3, 8, 8), 0.4), atol=0.01, rtol=0)


def test_a_test_split_that_lacks_a_class_keeps_the_labels_of_the_training_split():
    root = image_folder("pets")
    shutil.rmtree(root / "test" / "class-0")
    for where in (root, root / "test"):
        assert set(open_split(str(where), None, "test", SMALL).images.labels.tolist()) == {1, 2, 3}


def test_the_first_images_of_a_folder_are_not_all_one_class():
    assert len(set(open_split(str(image_folder("pets")), None, "train", SMALL).images.labels[:8].tolist())) > 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(workers):
    path = next(image_folder("pets").glob("train/class-1/*.png"))
    path.write_bytes(path.read_bytes()[:50])
    images = open_split("pets", None, "train", SMALL).images
    with pytest.raises(MuonbenchError, match=f"^cannot read the image .*{path.name}"):
        list(images.stream(torch.arange(len(images))[None], 0, torch.device("cpu"), workers))


def test_loader_workers_change_no_batch():
    images = open_split(str(image_folder("pets")), None, "train", SMALL).images
    batches = torch.arange(16).view(4, 4)
    alone, helped = (list(images.stream(batches, 3, torch.device("cpu"), workers)) for workers in (0, 2))
    torch.testing.assert_close(alone, helped, atol=0, rtol=0)
    assert not torch.equal(alone[0][0], images.take(batches[0]))


def test_imagenet_labels_keep_their_index_among_the_thousand(shared):
    root = shared / "data" / "imagenet-sample"
    with (root / "labels.csv").open() as file:
        indices = sorted(int(row["class_index"]) for row in csv.DictReader(file))
    for where in (root, root / "val", root.parent):
        assert sorted(open_split("imagenet", where, "test").images.labels.tolist()) == indices


def test_imagenet_follows_robustbenchs_list():
    names = ["n15075141/b.JPEG", "n01440764/a.JPEG", "n01440764/c.JPEG"]
    for name in names:
        Path("val", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(Path("val", name))
    Path(ROBUSTBENCH_LIST).write_text("\r\n".join(names[:2]))
    split = open_split("imagenet", ".", "test")
    assert split.images.labels.tolist() == [999, 0] and not split.notes
    Path("val", names[0]).unlink()
    assert "not RobustBench's" in open_split("imagenet", ".", "test").notes[0]


def test_augmentation_is_a_padded_crop_and_a_mirror():
    pixels, dice = torch.rand(50, 3, 8, 6), torch.rand(50, 3)
    for image, (top, left, flip), got in zip(pixels, dice, crop_and_flip(pixels, dice), strict=True):
        crop = torch.nn.functional.pad(image, (4,) * 4)[:, int(9 * top) :, int(9 * left) :][:, :8, :6]
        assert torch.equal(got, crop.flip(2) if flip < 0.5 else crop)
