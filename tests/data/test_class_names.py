"""Labels are matched by name, wherever a model meets data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from muonbench import MuonbenchError, Record, evaluate, load_model
from muonbench.data.catalog import open_split, usual_class_names
from muonbench.data.class_names import read_class_names

NAMES = ["good", "scratch", "dent"]
TRAIN = [
    "--optimizer",
    "sgd",
    "--lr",
    1e-4,
    "--norms",
    "none",
    "--epochs",
    1,
    "--workers",
    0,
    "--no-augment",
    "--trust-code",
]


@pytest.mark.parametrize(
    "text",
    [
        "good\r\nscratch\r\n\r\ndent",
        "good, scratch, dent",
        "0 good\n1 scratch\n2 dent\n",
        "2. scratch\n1. good\n3. dent",
        "0,good\n1,scratch\n2,dent",
        '["good", "scratch", "dent"]',
        '{"dent": 2, "good": 0, "scratch": 1}',
        '{"dent": "2", "good": 0.0, "scratch": 1}',
        '{"id2label": {"1": "scratch", "0": "good", "2": "dent"}, "size": null}',
        '{"0": ["n1", "good"], "1": ["n2", "scratch"], "2": ["n3", "dent"]}',
        "{0: 'good',\n 1: 'scratch',\n 2: 'dent'}",
    ],
)
def test_each_form_of_a_file_of_names(text):
    Path("names").write_bytes(text.encode("utf-8-sig"))
    assert read_class_names(Path("names")) == NAMES


def test_names_that_start_with_numbers_stay_and_a_gap_is_refused():
    Path("names").write_text("1 euro\n2 euro")
    assert read_class_names(Path("names")) == ["1 euro", "2 euro"]
    Path("names").write_text('{"a": 0, "b": 2}')
    with pytest.raises(MuonbenchError, match="numbered 0, 1, 2"):
        read_class_names(Path("names"))


@pytest.mark.parametrize(("text", "cause"), [("\n", "is empty"), ('// 2024\n["a", "b"]', "'// 2024' above")])
def test_a_file_without_names_or_with_a_comment_is_refused(text, cause):
    Path("names.json").write_text(text)
    with pytest.raises(MuonbenchError, match=cause):
        read_class_names(Path("names.json"))


def photos(folder, names):
    """Class k has the bright pixel k."""
    for label, name in enumerate(names):
        Path(folder, name).mkdir(parents=True)
        for number in range(8):
            pixels = np.full(16, number + len(folder), np.uint8)
            pixels[label] = 250
            Image.fromarray(pixels.reshape(4, 4)).save(f"{folder}/{name}/{number}.png")


@pytest.fixture
def model(cli):
    """Its names come from its checkpoint."""
    Path("net.py").write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))")
    weights = {"1.weight": 10 * torch.eye(3, 48), "1.bias": torch.zeros(3)}
    torch.save({"model": weights, "class_to_idx": {name: label for label, name in enumerate(NAMES)}}, "w.pt")
    photos("p", NAMES)
    said = cli("import", "net.py:build", "--weights", "w.pt", "--trust-code", "--dataset", "p", "--out", "m").stdout
    assert "(good, scratch, dent)" in said and "100.00%" in said
    return "m"


def test_a_loader_in_another_order(model):
    folder = ImageFolder("p", ToTensor())
    for data in (folder, DataLoader(Subset(folder, range(4, 20)), 5, shuffle=True)):
        result = evaluate(model, data, threats={"l2": 0.1}, attacks=["race"], trust_code=True)
        assert result.clean_accuracy == 1 and result.record.data.class_names == NAMES
    Path("p/dent").rename("p/bump")
    with pytest.raises(MuonbenchError, match="'bump' is not among"):
        evaluate(model, ImageFolder("p", ToTensor()), threats={"l2": 0.1}, trust_code=True)


def test_fine_tuning_and_extra_data_keep_the_models_order(model, cli):
    photos("fresh", [name.upper() for name in NAMES])
    photos("more", NAMES)
    cli("train", "--init", model, "--dataset", "fresh", "--extra-data", "more", *TRAIN, "--out", "run")
    cli("attack", "run", "--dataset", "p", "--eps", "l2=0.1", "--attack", "race", "--trust-code", "--out", "r.json")
    assert Record.load("r.json").clean_accuracy == 1 and load_model("run", True).manifest.class_names == NAMES


@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", "c"], ["a", "b", "c", "good"]])
def test_other_classes_get_a_new_last_layer(names, model, cli):
    photos("other", names)
    assert "new last layer" in cli("train", "--init", model, "--dataset", "other", *TRAIN, "--out", "run").stderr
    tuned = load_model("run", True)
    assert tuned.classes == len(names) and tuned.manifest.class_names == names and tuned.network[1].weight.max() < 1
    assert "new last layer" not in cli("train", "--init", "run", *TRAIN, "--out", "again").stderr


def test_a_built_in_data_set_takes_the_order_of_the_models_names():
    names, plain = usual_class_names("fashion-mini"), open_split("fashion-mini", None, "test").images.labels
    assert torch.equal(open_split("fashion-mini", None, "test", None, names[::-1]).images.labels, 9 - plain)
    assert torch.equal(open_split("fashion-mini", None, "test", None, ["top", *names[1:]]).images.labels, plain)
    with pytest.raises(MuonbenchError, match="another order"):
        open_split("fashion-mini", None, "test", None, [*names[1:], "top"])
