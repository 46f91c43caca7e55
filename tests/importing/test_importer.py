"""`muonbench import`, and opening the model folders that it makes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError, load_model
from muonbench.data.catalog import open_split
from muonbench.formats.manifest import Manifest
from tests.toys import ROOT, contents, image_folder, weights

CODE = """
from torch import nn
from layers import head

def build():
    return nn.Sequential(nn.Flatten(), head())
"""


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: {"state_dict": w, "epoch": 3}], ids=["bare", "state_dict"])
def test_weights_as_people_save_them(prefix, wrap, toy, toy_run, cli):
    torch.save(wrap({prefix + name: tensor for name, tensor in toy[0].items()}), "w.pt")
    result = cli(*toy[1])
    assert weights("m") == weights(toy_run.best) and "of 48)" in result.stdout and not result.stderr
    assert not load_model("m").training


def test_weights_saved_on_cuda(toy, toy_run, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(toy[0], "w.pt")
    assert b"cuda:0" in Path("w.pt").read_bytes()
    cli(*toy[1])
    assert weights("m") == weights(toy_run.best)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda w: torch.save({k: v for k, v in w.items() if k != "0.weight"}, "w.pt"), "missing keys: 0.weight"),
        (lambda w: torch.save(w | {"extra": torch.ones(1)}, "w.pt"), "unexpected keys: extra"),
        (lambda w: torch.save(w | {"0.weight": torch.ones(1)}, "w.pt"), "wrong shapes"),
        (lambda w: torch.save({k: v / 0 for k, v in w.items()}, "w.pt"), "NaN"),
        (lambda w: os.truncate("w.pt", 900), "truncated"),
        (lambda w: Path("w.pt").write_text("<!DOCTYPE html><title>Quota exceeded</title>"), "web page"),
        (lambda w: Path("w.pt").unlink(), "no weights file"),
    ],
)
def test_bad_weights_are_refused(spoil, cause, toy, refused):
    torch.save(toy[0], "w.pt")
    spoil(toy[0])
    refused(cause, *toy[1])
    assert not Path("m").exists()


def test_only_an_imported_model_is_overwritten_and_only_when_asked(toy, toy_run, cli, refused):
    torch.save(toy[0], "w.pt")
    cli(*toy[1])
    refused("never overwritten", *toy[1])
    before = contents("m")
    refused("no weights file", *toy[1], "--overwrite", "--weights", "gone.pt")
    assert contents("m") == before
    cli(*("0.3" if word == "0.25" else word for word in toy[1]), "--overwrite")
    assert Manifest.load("m/manifest.json").preprocessing.std == [0.3]
    shutil.copytree(toy_run.best, "trained")
    Path("mine").mkdir()
    for folder in ("m", "mine"):
        Path(folder, "notes.txt").write_text("mine")
    for out in ("mine", "trained"):
        refused("leaves it alone", *toy[1], "--overwrite", "--out", out)
    cli(*toy[1], "--overwrite")
    assert Path("m/notes.txt").read_text() == "mine"


def test_a_pickle_that_needs_code_runs_only_when_trusted(toy, cli, refused):
    class Marks:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": toy[0], "hook": Marks()}, "w.pt")
    refused("--trust-code", *toy[1])
    assert not Path("ran").exists()
    cli(*toy[1], "--trust-code")
    assert Path("ran").exists()


def test_a_users_code_runs_only_when_trusted_and_travels_with_the_model(toy_data, cli, refused):
    Path("src").mkdir()
    Path("src/net.py").write_text(CODE + "open('ran', 'w').close()")
    Path("src/layers.py").write_text("from torch import nn\nhead = lambda: nn.Linear(64, 4)")
    words = ["import", "src/net.py:build", "--dataset", toy_data, "--out", "m"]
    refused("--trust-code", *words)
    assert not Path("ran").exists()
    cli(*words, "--trust-code")
    shutil.rmtree("src")
    Path("ran").unlink()
    for command in ("attack", "inspect"):
        refused("--trust-code", command, "m")
    assert not Path("ran").exists()
    assert load_model("m", trust_code=True)(torch.rand(2, 1, 8, 8)).shape == (2, 4)
    Path("m/code/layers.py").write_text("raise SystemExit")
    with pytest.raises(MuonbenchError, match="layers.py is damaged or was replaced"):
        load_model("m", trust_code=True)


def test_the_wrong_normalisation_brings_a_warning(toy, toy_run, cli):
    torch.save(toy[0], "w.pt")
    assert "normalisation" in cli(*toy[1][:-6], "--mean", "-40", "--std", "0.25", "--out", "m").stderr
    shutil.copytree(toy_run.best, "edited")
    manifest = Manifest.load("edited/manifest.json")
    manifest.preprocessing.mean = [-40]
    manifest.save("edited/manifest.json")
    warning = json.loads(cli("attack", "edited", "--norms", "linf", "--json").stdout)["warnings"][0]
    assert all(words in warning for words in ("far below the manifest's", "normalisation", "label order"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "newer format version"),
        ({"weights_sha256": "0" * 64}, "hash is not the one"),
        ({"architecture": "wrn-10-1"}, "unknown option"),
        ({"architecture": "timm:hf-hub:a/b"}, "unknown architecture"),
        ({"preprocessing": {"shape": [1, 10**6, 10**6]}}, "4096"),
        ({"code": {"entry": "../x.py", "function": "f", "files": {"../x.py": ""}}}, "leaves the model's folder"),
        ({"code": {"entry": "/x.py", "function": "f", "files": {"/x.py": ""}}}, "leaves the model's folder"),
    ],
)
def test_a_bad_manifest_is_refused(change, cause, toy_run, refused):
    path = shutil.copytree(toy_run.best, Path("m")) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    refused(cause, "attack", "m", "--trust-code")


def test_a_model_for_an_image_folder(toy, cli):
    torch.save(toy[0], "w.pt")
    flags = ["--arch-opt", "width=8", "--mean", "0.5", "--std", "0.25", "--channels", "1", "--eps", "linf=0.08"]
    cli("import", "small-cnn", "--weights", "w.pt", "--dataset", image_folder("my pets"), *flags, "--out", "m")
    record = json.loads(cli("attack", "m", "--json").stdout)
    assert record["samples"] == 16 and record["clean_accuracy"] > 0.7 and not record["warnings"]


@pytest.mark.parametrize(("name", "accuracy"), [("cifar10_resnet2b", "69.25"), ("cifar10_resnet4b", "77.20")])
def test_the_published_clean_accuracy_to_the_digit(name, accuracy, shared, cli):
    source = f"{ROOT / 'benchmarks' / 'reference_models.py'}:{name}"
    given = ["--weights", shared / "models" / f"{name}.safetensors", "--trust-code", "--out", "m"]
    data = ["--dataset", "cifar10", "--data-dir", shared / "data"]
    scaling = ["--mean", "0.4914", "0.4822", "0.4465", "--std", "0.2471,0.2435,0.2616"]
    assert f"Clean accuracy: {accuracy}%" in cli("import", source, *given, *data, *scaling).stdout


@pytest.mark.parametrize(
    ("source", "cause"), [("model.onnx", "no file"), ("w.pt", "--weights w.pt"), ("gone.pt2", "no file")]
)
def test_a_source_that_is_no_network_says_what_to_do(source, cause, toy, refused):
    torch.save(toy[0], "w.pt")
    refused(cause, "import", source, "--out", "m")


def test_resize_crop_and_interpolation_are_torchvisions(cli, refused):
    from torchvision import transforms

    Path("photos/a").mkdir(parents=True)
    for number, size in enumerate([(70, 45), (33, 60)]):
        Image.effect_noise(size, 60).convert("RGB").save(f"photos/a/{number}.png")
    Path("net.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))"
    )
    words = ["import", "net.py:build", "--trust-code", "--dataset", "photos", "--overwrite", "--out", "m"]
    refused("differ in size, so give --image-size", *words)
    bicubic = transforms.InterpolationMode.BICUBIC
    cases = {
        "--image-size 21 --resize 29 --interpolation bicubic": [
            transforms.Resize(29, bicubic),
            transforms.CenterCrop(21),
        ],
        "--image-size 24x48 --resize squash": [transforms.Resize((24, 48))],
        "--image-size 20X30 --resize none": [transforms.CenterCrop((20, 30))],
    }
    for flags, steps in cases.items():
        cli(*words, *flags.split())
        images = open_split("photos", None, "test", Manifest.load("m/manifest.json").preprocessing).images
        theirs = transforms.Compose([*steps, transforms.ToTensor()])
        assert torch.equal(images.take(torch.arange(2)), torch.stack([theirs(Image.open(p)) for p in images.paths]))
