"""Folders of image files, as people have them."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError
from muonbench.data.catalog import open_split
from muonbench.data.folders import ROBUSTBENCH_LIST
from muonbench.specs.manifest import Preprocessing
from tests.toys import image_folder

SMALL = Preprocessing(shape=(3, 8, 8))


def everything(split):
    return split.images.take(torch.arange(len(split.images)))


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
