"""A checkpoint's size, crop, mean, std and class names, under any key, are used or named."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from muonbench import load_model
from muonbench.formats.manifest import Manifest
from tests.importing.toys import IMPORT, folders, pixel_model

MEAN, STD = [0.25, 0.5, 0.75], [0.5, 0.25, 0.125]
ANY_SIZE = """
from torch import nn
def build(activation="relu"):
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
"""


@pytest.fixture
def weights():
    Path("net.py").write_text(ANY_SIZE)
    folders("p", "abc", each=1)
    shapes = {"0.weight": (6, 3, 3, 3), "0.bias": (6,), "3.weight": (3, 6), "3.bias": (3,)}
    return {name: torch.ones(shape) for name, shape in shapes.items()}


@pytest.fixture
def imported(weights, cli):
    def run(entries, *flags):
        torch.save({"model": weights, "epoch": 32} | entries, "w.pt")
        return cli(*IMPORT, "--dataset", "p", *flags, "--out", "m"), Manifest.load("m/manifest.json")

    return run


@pytest.mark.parametrize(
    ("entries", "key", "expected"),
    [
        ({"args": Namespace(input_size=6, batch_size=64)}, "args.input_size", {"shape": (3, 6, 6)}),
        ({"config": {"DATA": {"IMG_SIZE": 9}}}, "config.DATA.IMG_SIZE", {"shape": (3, 9, 9)}),
        ({"cfg": {"INPUT": {"SIZE": (8, 12)}}}, "cfg.INPUT.SIZE", {"shape": (3, 8, 12)}),
        ({"hyper_parameters": {"imageSize": np.int64(7)}}, "imageSize", {"shape": (3, 7, 7)}),
        ({"input_shape": (8, 12, 3)}, "input_shape", {"shape": (3, 8, 12)}),
        ({"args": Namespace(val_crop_size=7, val_resize_size=8)}, "val_resize_size", {"crop_fraction": 0.875}),
        ({"opt": {"img_mean": MEAN, "img_std": STD}}, "opt.img_mean", {"mean": MEAN, "std": STD}),
        ({"mean": torch.tensor(MEAN), "std": torch.tensor(STD)}, "mean and std", {"mean": MEAN, "std": STD}),
        ({"meta": {"img_norm_cfg": {"mean": [127.5] * 3, "std": [63.75] * 3}}}, "img_norm_cfg", {"std": [0.25] * 3}),
        ({"pipeline": [{"type": "Normalize", "mean": 0.5, "std": 0.25}]}, "Normalize.mean", {"mean": [0.5]}),
    ],
)
def test_a_clear_entry_is_used_and_its_key_is_shown(entries, key, expected, imported):
    result, manifest = imported(entries)
    assert manifest.preprocessing.model_dump(include=set(expected)) == expected
    assert any("from the checkpoint's" in line and key in line for line in result.stdout.splitlines())
    assert "not used" not in result.output


@pytest.mark.parametrize(
    "entries",
    [
        {"data": {"idx_to_label": {0: "c", 1: "a", 2: "b"}}},
        {"labels": ["c", "a", "b"]},
        {"meta": {"dataset_meta": {"classes": ("c", "a", "b")}}},
        {"args": Namespace(label2idx={"a": 1, "b": 2, "c": 0})},
    ],
)
def test_class_names_are_found_at_any_depth(entries, imported):
    result, manifest = imported(entries)
    assert manifest.class_names == ["c", "a", "b"] and "Class order: from the checkpoint's" in result.stdout


@pytest.mark.parametrize(
    ("entries", "key", "is_a_doubt"),
    [
        ({"input_size": 6}, "input_size=6", True),
        ({"img_height": 8, "img_width": 12}, "img_width=12", True),
        ({"args": Namespace(image_size=9, crop_size=8)}, "args.image_size=9", True),
        ({"mean": MEAN}, "mean=", True),
        ({"mean": 0.9, "std": 0.01}, "std=0.01", True),
        ({"args": Namespace(imagenet_default_mean_and_std=False)}, "imagenet_default_mean_and_std", True),
        ({"to_rgb": False}, "to_rgb", True),
        ({"config": "img_norm_cfg = dict(mean=[1, 2, 3])"}, "config=", True),
        ({"hyper_parameters": {"activation": "gelu"}}, "activation='gelu' (see --arch-opt)", True),
        ({"class_to_idx": {"a": 0, "b": 2, "c": 5}}, "class_to_idx=", True),
        ({"species": ["c", "a", "b"]}, "species=", True),
        ({"args": Namespace(train_crop_size=176)}, "train_crop_size", False),
        ({"val_acc": {"mean": 0.9, "std": 0.01}}, "val_acc.mean", False),
        ({"d": 224}, "d=224", False),
        ({"stats": (MEAN, STD)}, "stats=", False),
        ({"mu": MEAN, "sigma": STD}, "sigma=", False),
    ],
)
def test_any_other_that_looks_like_a_setting_is_named(entries, key, is_a_doubt, imported):
    result, manifest = imported(entries)
    assert key in (result.stderr if is_a_doubt else result.stdout)
    assert ("preprocessing" in manifest.flags) == is_a_doubt
    assert manifest.preprocessing.mean == [0] and manifest.preprocessing.shape[1] in (4, 8)


def test_the_usual_arguments_of_a_run_are_not_named(imported):
    arguments = {"batch_size": 64, "lr": 0.1, "betas": (0.9, 0.99), "num_classes": 3, "norm": "linf", "mean": None}
    arguments |= {"patch_size": 16, "world_size": 8, "label_smoothing": 0.1, "activation": "relu", "hidden_size": 128}
    result, _ = imported({"args": Namespace(**arguments), "optimizer": {"state": {0: {"mean": torch.ones(3)}}}})
    assert "not used" not in result.output and "Options: activation=relu" in result.stdout


def test_a_flag_counts_before_the_checkpoint(imported):
    result, manifest = imported({"img_size": 9, "mean": MEAN, "std": STD}, "--image-size", 5, "--std", "1/255")
    assert manifest.preprocessing.model_dump(include={"shape", "mean", "std"}) == {
        "shape": (3, 5, 5),
        "mean": MEAN,
        "std": [1 / 255],
    }
    assert "Size: from --image-size" in result.stdout and "not used: img_size=9" in result.stdout


def test_the_header_of_a_safetensors_file_counts(weights, cli):
    save_file(weights, "w.safetensors", {"image_size": "6", "config": f'{{"mean": {MEAN}, "std": {STD}}}'})
    cli(*IMPORT, "--weights", "w.safetensors", "--out", "m")
    preprocessing = Manifest.load("m/manifest.json").preprocessing
    assert (preprocessing.shape, preprocessing.std) == ((3, 6, 6), STD)


def test_a_pickled_transform_counts(imported):
    from torchvision import transforms

    steps = [transforms.Resize(8), transforms.CenterCrop(6), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    preprocessing = imported({"transform": transforms.Compose(steps)})[1].preprocessing
    assert (preprocessing.shape, preprocessing.crop_fraction, preprocessing.mean) == ((3, 6, 6), 0.75, MEAN)


def test_a_normalisation_inside_the_network_is_not_applied_twice(cli):
    state = pixel_model(3) | {"mean": torch.tensor(MEAN), "std": torch.tensor(STD)}
    buffers = "; ".join(f"network.register_buffer('{name}', torch.ones(3))" for name in ("mean", "std"))
    plain = Path("net.py").read_text().replace("def build", "def plain")
    Path("net.py").write_text(f"import torch\n{plain}def build(): network = plain(); {buffers}; return network")
    torch.save({"state_dict": state}, "w.pt")
    assert "not used" not in cli(*IMPORT, "--image-size", 4, "--out", "m").output
    assert Manifest.load("m/manifest.json").preprocessing.mean == [0]


def test_arrays_of_another_size_are_scaled_inside_the_model(weights, cli):
    torch.save({"model": {name: torch.rand_like(each) for name, each in weights.items()}, "img_size": 9}, "w.pt")
    x = torch.rand(3, 3, 4, 4)
    np.savez("a.npz", x=x, y=[0, 1, 2])
    assert "scaled to 9" in cli(*IMPORT, "--dataset", "a.npz", "--out", "m").stdout
    model = load_model("m", trust_code=True)
    assert torch.allclose(model(x), model.network(torch.nn.functional.interpolate(x, 9, mode="bilinear")))


def test_a_refusal_names_the_entries_that_may_be_its_cause(refused):
    torch.save({"model": pixel_model(3), "img_height": 4}, "w.pt")
    refused("img_height=4 (see --image-size)", *IMPORT, "--image-size", 5, "--out", "m")
    torch.save({"model": pixel_model(3), "resolution": 5}, "w.pt")
    refused("were used, as no flag overrides them: resolution=5", *IMPORT, "--out", "m")


def test_entries_of_any_kind_are_passed_over(imported):
    loop = {"id2label": {np.int64(index): name for index, name in enumerate("cab")}}
    loop["parent"] = loop
    odd = [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex64), np.array([b"a"]), None, int, {1, 2}, b"1"]
    entries = {"loop": loop, "size": float("nan"), "mean": {"a": []}} | {f"std_{n}": each for n, each in enumerate(odd)}
    assert imported(entries)[1].class_names == ["c", "a", "b"]


def test_timms_arguments_for_a_grey_network_with_other_pooling(cli, refused):
    import timm

    network = timm.create_model("test_resnet", num_classes=3, in_chans=1, global_pool="max").eval()
    torch.save({"state_dict": network.state_dict(), "args": Namespace(in_chans=1, gp="max", img_size=32)}, "w.pt")
    words = ["import", "timm:test_resnet", "--weights", "w.pt", "--overwrite", "--out", "m"]
    refused("is for 3 channels, but the model takes 1: give --mean and --std", *words)
    words += ["--mean", 0, "--std", 1]
    assert "args.gp='max' (see --arch-opt)" in cli(*words, "--arch-opt", "drop_rate=0.1").stderr
    assert "not used" not in cli(*words, "--arch-opt", "global_pool=max").output
    x = torch.rand(2, 1, 32, 32)
    assert torch.equal(load_model("m")(x), network(x))


@pytest.mark.parametrize(("side", "crop_fraction"), [(4, 1), (8, 0.95)])
def test_files_that_have_the_checkpoints_size_do_not_get_the_librarys_crop(side, crop_fraction, cli):
    import timm

    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    torch.save({"model": state, "args": Namespace(input_size=side)}, "w.pt")
    cli("import", "timm:test_resnet", "--weights", "w.pt", "--dataset", folders("p", "ab", each=1), "--out", "m")
    preprocessing = Manifest.load("m/manifest.json").preprocessing
    assert (preprocessing.shape, preprocessing.crop_fraction) == ((3, side, side), crop_fraction)
