"""Folders of image files, as people have them."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError, Record
from muonbench.data.augment import Augmentation
from muonbench.data.catalog import open_split, usual_class_names
from muonbench.data.folders import ROBUSTBENCH_LIST
from muonbench.formats.manifest import Preprocessing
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
        list(images.stream(torch.arange(len(images))[None], Augmentation(0), torch.device("cpu"), workers))


def test_loader_workers_change_no_batch():
    images = open_split(str(image_folder("pets")), None, "train", SMALL).images
    batches = torch.arange(16).view(4, 4)
    alone, helped = (list(images.stream(batches, Augmentation(3), torch.device("cpu"), workers)) for workers in (0, 2))
    torch.testing.assert_close(alone, helped, atol=0, rtol=0)
    assert not torch.equal(alone[0][0], images.take(batches[0]))


def test_imagenet_labels_keep_their_index_among_the_thousand(shared):
    root = shared / "data" / "imagenet-sample"
    with (root / "labels.csv").open() as file:
        indices = sorted(int(row["class_index"]) for row in csv.DictReader(file))
    for where in (root, root / "val", root.parent):
        assert sorted(open_split("imagenet", where, "test").images.labels.tolist()) == indices


def test_imagenets_classes_have_names_in_words():
    names = usual_class_names("imagenet")
    assert (len(names), names[0], names[276], names[999]) == (1000, "tench", "hyena", "toilet tissue")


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


GREY = np.random.default_rng(0).integers(0, 256, (8, 8), dtype=np.uint8)


def file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


@pytest.mark.parametrize(
    "save",
    [
        lambda: file("d/a/1.pgm").write_bytes(b"P5 8 8 65535\n" + (GREY.astype("u2") * 257).astype(">u2").tobytes()),
        lambda: file("d/a/1.pgm").write_bytes(b"P5 8 8 1020\n" + (GREY.astype("u2") * 4).astype(">u2").tobytes()),
        lambda: Image.fromarray(GREY.astype("u2") * 257).save(file("d/a/1.tif")),
        lambda: Image.fromarray(GREY.astype("f4") / 255).save(file("d/a/1.tif")),
        lambda: Image.fromarray(GREY).save(file("d/a/1.tga")),
        lambda: Image.fromarray(GREY).save(file("d/a/scan 1"), "PNG"),
    ],
)
def test_deep_and_unusual_files_are_read_right(save):
    save()
    torch.testing.assert_close(
        everything(open_split("d", None, "test", SMALL))[0, 0], torch.tensor(GREY) / 255, atol=0.004, rtol=0
    )


@pytest.mark.parametrize("pixels", [GREY.astype("i4") * 257, GREY.astype("f4")])
def test_a_file_without_a_white_level_is_refused_by_name(pixels):
    Image.fromarray(pixels).save(file("d/a/1.tif"))
    with pytest.raises(MuonbenchError, match="1.tif.*which value is white"):
        everything(open_split("d", None, "test", SMALL))


def test_a_tiff_with_a_preview_is_read_and_one_with_more_pages_is_refused():
    page, path = Image.fromarray(GREY), file("d/a/1.tif")
    page.save(path, save_all=True, append_images=[Image.new("L", (2, 2))])
    torch.testing.assert_close(everything(open_split("d", None, "test", SMALL))[0, 0], torch.tensor(GREY) / 255)
    page.save(path, save_all=True, append_images=[page, page])
    with pytest.raises(MuonbenchError, match=r"1.tif.*3 pages"):
        everything(open_split("d", None, "test", SMALL))


def test_links_are_followed_litter_is_passed_over_and_the_rest_is_counted():
    for name in ("d/a/1.png", "store/2.png", "d/@eaDir/3.png", "d/a/@eaDir/1.png/thumb.jpg", "d/loose.png"):
        Image.fromarray(GREY).save(file(name))
    for name in ("d/__pycache__/x.pyc", "d/a/notes.txt", "d/a/4.heic"):
        file(name).write_bytes(b"other")
    Path("d/a/more").symlink_to(Path("store").resolve())
    Path("store/back").symlink_to(Path("d").resolve())
    split = open_split("d", None, "test", SMALL)
    assert split.class_names == ["a"] and sorted(split.images.names) == ["a/1.png", "a/more/2.png"]
    assert ": 3." in split.notes[0]


def test_a_wide_image_of_the_models_size_is_not_cropped():
    Image.fromarray(GREY[:4]).save(file("d/a/1.png"))
    assert torch.equal(
        everything(open_split("d", None, "test", Preprocessing(shape=(1, 4, 8))))[0, 0], torch.tensor(GREY[:4]) / 255
    )


@pytest.mark.parametrize(
    ("names", "folders"),
    [
        (["ant", "bee", "cat", "dog"], [0, 1, 3]),
        ([str(k) for k in range(12)], range(12)),
        ([f"class_{k}" for k in range(12)], range(12)),
    ],
)
def test_labels_in_doubt_bring_a_warning_that_class_names_answers(names, folders, cli):
    for label in folders:
        Image.fromarray((np.arange(64) == label).reshape(8, 8).astype(np.uint8) * 255).save(
            file(f"d/{names[label]}/1.png")
        )
    Path("net.py").write_text(
        f"from torch import nn\nclass build(nn.Module):\n def forward(s, x): return 5 * x.flatten(1)[:, :{len(names)}]"
    )
    Path("names.txt").write_bytes("\r\n".join([*names, ""]).encode("utf-8-sig"))
    words = ["import", "net.py:build", "--trust-code", "--dataset", "d", "--eps", "l2=0.1", "--overwrite", "--out", "m"]
    attack = ["attack", "m", "--trust-code", "--attack", "pgd:steps=1", "--overwrite", "--out", "r.json"]
    assert all("--class-names" in cli(*command).stderr for command in (words, attack))
    for given in (", ".join(names), "names.txt"):
        assert "100.00%" in cli(*words, "--class-names", given).stdout and "Warning" not in cli(*attack).stderr
    data = Record.load("r.json").data
    assert [f"{names[label]}/1.png" for label in data.labels] == data.files


@pytest.mark.parametrize(("limit", "decoded_again"), [(2**30, 0), (10 * 3 * 8 * 8, 6)])
def test_images_are_decoded_once_up_to_a_limit(limit, decoded_again, monkeypatch):
    monkeypatch.setattr("muonbench.data.files.DECODED_BYTES", limit)
    split, opened, open_image = open_split(str(image_folder("data")), None, "test", SMALL), [], Image.open
    expected = torch.stack([split.images.load(index) for index in range(16)])
    assert torch.equal(everything(split), expected)
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or open_image(path))
    assert torch.equal(everything(split), expected) and len(opened) == decoded_again


def tree(*folders):
    for folder in folders:
        Path("d", folder).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(Path("d", folder, "1.png"))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("TrainData/{}", "ValData/{}"),
        ("archive/train2017/{}", "archive/val2017/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_folders_under_other_names_are_no_classes(train, test):
    tree(*(train.format(name) for name in ("ant", "bee", "cat")), *(test.format(name) for name in ("bee", "cat")))
    for part, labels in (("train", [0, 1, 2]), ("test", [1, 2])):
        split = open_split("d", None, part, SMALL)
        assert (split.class_names, sorted(split.images.labels.tolist())) == (["ant", "bee", "cat"], labels)
        assert "Not used" in split.account


def test_a_class_may_be_called_train():
    tree("bus", "test tube", "train")
    assert open_split("d", None, "train", SMALL).class_names == ["bus", "test tube", "train"]


def test_folders_that_can_be_read_in_two_ways_are_refused_with_both_remedies():
    tree("a/cat", "a/dog", "b/cat", "b/dog")
    with pytest.raises(MuonbenchError, match="--columns label=folder.*--dataset d/a"):
        open_split("d", None, "test", SMALL)
    for settled in ({"columns": {"label": "folder"}}, {"class_names": ["b", "a"]}):
        assert len(open_split("d", None, "test", SMALL, **settled).images) == 4


def test_a_path_that_exists_is_never_replaced_by_the_data_dir():
    tree("field/a", "data/a", "data/b", "data/field/c")
    assert open_split("d/field", "d/data", "test", SMALL).class_names == ["a"]
    assert open_split("gone/field", "d/data", "test", SMALL).class_names == ["c"]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photo_is_read_upright(orientation):
    upright = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    (exif := Image.Exif())[274] = orientation
    tree("a")
    upright.transpose(undo).save("d/a/1.png", exif=exif)
    assert np.array_equal((255 * everything(open_split("d", None, "test", SMALL))[0]).round().permute(1, 2, 0), upright)
