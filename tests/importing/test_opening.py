"""`load_model` and `load_dataset`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError, Record, evaluate, load_dataset, load_model
from tests.toys import blobs, image_folder, linear

NET = "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(16, 4))"


@pytest.fixture
def source():
    Path("net.py").write_text(NET)
    torch.save(linear(4).state_dict(), "weights.pt")
    return {"weights": "weights.pt", "image_size": 4, "channels": 1, "trust_code": True}


def test_a_source_opens_with_the_options_of_import_and_nothing_is_written(source):
    before = set(Path().iterdir())
    model = load_model("net.py:build", mean=0.5, std=0.25, **source)
    x = torch.rand(3, 1, 4, 4)
    assert torch.allclose(model(x), linear(4)((x - 0.5) / 0.25), atol=1e-5) and not model.training
    assert {path for path in Path().iterdir() if path.name != "__pycache__"} == before
    with pytest.raises(MuonbenchError, match="trust"):
        load_model("net.py:build", weights="weights.pt", image_size=4)


def test_with_a_model_the_tensors_are_what_attack_gives_it(source, cli):
    image_folder("photos")
    names = [f"class-{number}" for number in (2, 0, 3, 1)]
    flags = ["--weights", "weights.pt", "--image-size", 4, "--channels", 1, "--class-names", ",".join(names)]
    cli("import", "net.py:build", *flags, "--trust-code", "--out", "m")
    words = ["--dataset", "photos", "--samples", 9, "--eps", "linf=0.1", "--attack", "pgd:steps=1", "--trust-code"]
    cli("attack", "m", *words, "--out", "r.json")
    model = load_model("m", trust_code=True)
    x, y = load_dataset("photos", samples=9, model=model)
    record = Record.load("r.json")
    assert [names[label] for label in y] == [file.partition("/")[0] for file in record.data.files]
    assert evaluate(model, x, y, {"linf": 0.1}, attacks=["pgd:steps=1"]).record.correct == record.correct
    with pytest.raises(MuonbenchError, match="leave out weights"):
        load_model("m", **source)


def test_arrays_and_files_give_their_own_pixels(toy_data):
    pixels, labels = blobs(288, 0)
    x, y = load_dataset(toy_data, "train", samples=5)
    assert torch.equal(x, torch.tensor(pixels[:5]) / 255) and y.tolist() == labels[:5].tolist()
    x, _ = load_dataset(image_folder("photos"))
    assert sorted(np.round(255 * x[:, 0].numpy()).sum((1, 2))) == sorted(blobs(16, 1)[0].sum((1, 2, 3)))
    assert load_dataset("Fashion_Mini", samples=2)[0].shape == (2, 1, 28, 28)


def test_files_of_several_sizes_need_one():
    image_folder("photos")
    Image.new("RGB", (20, 10)).save("photos/test/class-0/wide.png")
    with pytest.raises(MuonbenchError, match="give image_size"):
        load_dataset("photos")
    assert load_dataset("photos", image_size=(6, 4))[0].shape == (17, 3, 6, 4)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("split", {"split": "val"}),
        ("samples", {"samples": 0}),
        ("only image files are resized", {"image_size": 32}),
        ("from load_model", {"model": linear()}),
    ],
)
def test_refusals(cause, options):
    with pytest.raises(MuonbenchError, match=cause):
        load_dataset("fashion-mini", **options)
