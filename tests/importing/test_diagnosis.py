"""Each plain cause of low accuracy is named, and the remedy that is named with it mends it."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from muonbench import MuonbenchError, evaluate
from muonbench.formats.manifest import Manifest
from tests.importing.toys import ATTACK, IMPORT, TRAIN, bright_pixel, folders, percent, pixel_model, save
from tests.toys import Wrapped, labelled, linear, seeded

IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
COLOURS = torch.tensor([[0.6, 0.4, 0.3], [0.3, 0.4, 0.6], [0.5, 0.45, 0.3], [0.3, 0.45, 0.5]]).view(4, 3, 1, 1)
INPUTS = {
    "BGR": (lambda x: x.flip(1), []),
    "no normalisation": (lambda x: x, ["--mean", "0.1,0.5,0.7", "--std", 0.25]),
    "0 to 255": (lambda x: 255 * x, []),
    "as for ImageNet": (lambda x: (x - IMAGENET[0]) / IMAGENET[1], []),
    "BGR, and pixels from 0 to 255": (lambda x: 255 * x.flip(1), []),
}
STRIPES = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        changes = x.diff(dim=3).abs().mean((1, 2, 3))
        return super().forward(changes[:, None])
def build():
    return Net(1, 2)
"""


def remedy(text):
    """The flags that a warning advises."""
    return shlex.split(re.search(r"(?:Give|Import the model with) (--.*?)(?: or, .*| to keep .*)?$", text, re.M)[1])


def table(labels):
    """The images of output k get `labels[k]`."""
    folders("img", range(len(labels)))
    rows = (f"img/{output}/{number}.png,{label}\n" for output, label in enumerate(labels) for number in range(4))
    Path("t.csv").write_text("file,truth\n" + "".join(rows))
    return ["--dataset", "t.csv", "--columns", "label=truth"]


def arrays(labels, outputs=None):
    outputs = outputs or range(len(labels))
    x = np.stack([bright_pixel(output, number) for output in outputs for number in range(4)])
    np.savez("a.npz", x=x, y=np.repeat(labels, 4))
    return ["--dataset", "a.npz"]


def named(names):
    return ["--dataset", folders("p", names)]


TEXT_ORDER = sorted(range(12), key=str)
LABELS = {
    "table from 1": (lambda: table(range(1, 12)), "count from 1"),
    "table from 1, with the last class": (lambda: table(range(1, 13)), "count from 1"),
    "arrays from 1": (lambda: arrays(range(1, 13)), "count from 1"),
    "a background class": (lambda: arrays(range(11), range(1, 12)), "background"),
    "folders from 0": (lambda: named(range(12)), "numeric order"),
    "folders from 1": (lambda: named([f"class_{number}" for number in range(1, 13)]), "numeric order"),
    "some folders": (lambda: named([None, 1, None, 3, 4, None, None, 7, None, None, 10]), "numeric order"),
    "sparse numbers": (lambda: named([f"{5 * number} cents" for number in range(12)]), "numeric order"),
    "table for text order": (lambda: table(TEXT_ORDER), "text order"),
    "arrays for text order": (lambda: arrays(TEXT_ORDER), "text order"),
    "any order of names": (lambda: named("qwertyuiopas"), "another order"),
    "any order of numbers": (lambda: arrays([3, 1, 0, 2, 7, 4, 5, 6, 11, 10, 9, 8]), "another order"),
}


@pytest.mark.parametrize("case", LABELS)
def test_import_names_a_fault_of_the_labels_and_its_remedy_mends_it(case, cli):
    write, cause = LABELS[case]
    pixel_model(12)
    words = [*IMPORT, *write(), "--out", "m"]
    is_refused = case in ("table from 1, with the last class", "arrays from 1")
    result = cli(*words, code=2 * is_refused)
    assert cause in result.stderr and (is_refused or percent(result) < 50)
    mended = cli(*words, *remedy(result.stderr))
    assert percent(mended) == 100 and not mended.stderr
    record = json.loads(cli("attack", "m", *ATTACK).stdout)
    assert record["clean_accuracy"] == 1 and not record["flags"]


@pytest.mark.parametrize("case", ["table from 1", "folders from 0", "folders from 1"])
def test_attack_names_it_too(case, cli):
    write, cause = LABELS[case]
    pixel_model(12)
    cli(*IMPORT, "--image-size", 4, "--out", "m")
    words = ["attack", "m", *write(), *ATTACK]
    record = json.loads(cli(*words).stdout)
    assert "labels" in record["flags"] and cause in record["warnings"][-1]
    mended = json.loads(cli(*words, *remedy(record["warnings"][-1])).stdout)
    assert mended["clean_accuracy"] == 1 and not mended["flags"]


@pytest.mark.parametrize("case", ["arrays from 1", "folders from 0", "folders from 1"])
@pytest.mark.parametrize("names", [[], ["--class-names", ",".join("abcdefghijkl")]], ids=["nameless", "named"])
def test_init_keeps_its_head_under_the_right_labels(case, names, cli):
    write, cause = LABELS[case]
    pixel_model(12)
    cli(*IMPORT, "--image-size", 4, *names, "--out", "m")
    words = ["train", "--init", "m", *write(), *TRAIN]
    said = cli(*words, "--out", "first").stderr
    if not names:
        assert cause in said and ("labels" in Manifest.load("first/best/manifest.json").flags) == ("order" in cause)
    advised = remedy(said) if not names else ["--columns", f"first={case[-1]}"]
    assert "Warning" not in cli(*words, *advised, "--out", "second").stderr
    assert json.loads(cli("attack", "second/last", *ATTACK).stdout)["clean_accuracy"] == 1


def test_init_with_names_says_that_folders_count_from_one(cli):
    pixel_model(3)
    cli(*IMPORT, "--image-size", 4, "--class-names", "a,b,c", "--out", "m")
    words = ["train", "--init", "m", *named([1, 2, 3]), *TRAIN]
    assert "new last layer" not in cli(*words, *remedy(cli(*words, "--out", "first").stderr), "--out", "second").stderr


def nearest_colour(before):
    """A model that is right only on `before` of the images, which it returns too."""
    centres = before(COLOURS).flatten(1)
    weights = {"1.weight": centres.repeat_interleave(16, 1) / 8, "1.bias": -centres.square().sum(1)}
    noise = seeded(lambda: 0.005 * torch.randn(32, 3, 4, 4))
    return weights, COLOURS.repeat(8, 1, 1, 1) + noise, torch.arange(32) % 4


@pytest.mark.parametrize("cause", INPUTS)
def test_another_input_is_named_and_not_applied(cause, cli):
    before, flags = INPUTS[cause]
    weights, x, y = nearest_colour(before)
    pixel_model(4)
    torch.save(weights, "w.pt")
    np.savez("a.npz", x=x, y=y)
    words = [*IMPORT, "--dataset", "a.npz", "--out", "m"]
    result = cli(*words, *flags)
    assert percent(result) <= 75 and cause in result.stderr
    record = json.loads(cli("attack", "m", *ATTACK).stdout)
    assert "clean" in record["flags"] and cause in record["warnings"][-1]
    assert cause in cli("train", "--init", "m", *TRAIN, "--out", "run").stderr
    assert percent(cli(*words, *remedy(result.stderr))) == 100


@pytest.mark.parametrize("cause", ["BGR", "0 to 255"])
def test_evaluate_gives_the_code_that_mends_a_module(cause):
    weights, x, y = nearest_colour(INPUTS[cause][0])
    model = linear(4, (3, 4, 4))
    model.load_state_dict(weights)
    warning = evaluate(model, x, y, {"linf": 0.001}, attacks=["pgd:steps=1"]).warnings[-1]
    mended = Wrapped(model, before=eval(f"lambda x: {warning.partition('x = ')[2]}"))
    assert cause in warning and evaluate(mended, x, y, {"linf": 0.001}, attacks=["pgd:steps=1"]).clean_accuracy == 1


def test_evaluate_names_labels_that_count_from_one():
    x, y = labelled(model := linear(), 60)
    assert "Subtract 1" in evaluate(model, x[y < 4], y[y < 4] + 1, {"linf": 0.01}, attacks=["pgd:steps=1"]).warnings[-1]
    with pytest.raises(MuonbenchError, match="count from 1. Subtract 1"):
        evaluate(model, x, y + 1, {"linf": 0.01})


@pytest.mark.parametrize("form", ["files", "arrays"])
def test_another_size_is_named(form, cli):
    """The model tells narrow stripes from broad ones by how much one column differs from the next."""
    y = np.arange(24) % 2
    x = np.stack([np.tile(200 * (np.arange(16) // (2, 8)[label] % 2), (16, 1)) for label in y]).astype(np.uint8)
    Path("net.py").write_text(STRIPES)
    torch.save(
        {"weight": torch.tensor([[1.0], [0.0]]), "bias": torch.tensor([0, 0.2 if form == "files" else 0.012])}, "w.pt"
    )
    np.savez("a.npz", x=x, y=y)
    for number, (pixels, label) in enumerate(zip(x, y, strict=True)):
        save(pixels, f"p/{'ab'[label]}/{number}.png")
    words = [*IMPORT, *(["--dataset", "p", "--image-size", 100] if form == "files" else ["--dataset", "a.npz"])]
    result = cli(*words, "--out", "m")
    assert percent(result) == 50 and "size" in result.stderr
    assert percent(cli(*words, *remedy(result.stderr), "--out", "m")) == 100
    assert json.loads(cli("attack", "m", *ATTACK).stdout)["clean_accuracy"] == 1


@pytest.mark.parametrize("seed", range(8))
def test_a_model_that_is_merely_weak_gets_no_explanation(seed):
    x, y = labelled(model := linear(shape=(3, 4, 4), seed=seed), 80, (3, 4, 4), seed)
    y[: 10 * seed] = seeded(lambda: torch.randint(5, (10 * seed,)), seed)
    assert not any("seem" in each for each in evaluate(model, x, y, {"linf": 0.01}, attacks=["pgd:steps=1"]).warnings)


@pytest.mark.parametrize("stray", ["metl", "Metal copy", "zz_old"])
def test_a_stray_class_is_shown_by_its_name(stray, cli, refused):
    pixel_model(3)
    names = ["glass", "metal", "paper"]
    cli(*IMPORT, "--image-size", 4, "--out", "nameless")
    cli(*IMPORT, "--dataset", folders("p", names, each=8), "--out", "named")
    save(bright_pixel(1), f"p/{stray}/0.png")
    refused(f"oddest first, are '{stray}' (1), ", *IMPORT, "--dataset", "p", "--out", "m")
    for model in ("nameless", "named"):
        refused(f"'{stray}'", "attack", model, "--dataset", "p", *ATTACK)
        trained = cli(
            "train", "--init", model, "--dataset", "p", *TRAIN, "--out", f"{model}-run", code=2 * (stray == "metl")
        )
        assert re.search(f"(Error|Warning): .*{stray}", trained.stderr)


def test_a_stray_among_many_classes_comes_first(refused):
    pixel_model(47)
    for name in [*(f"n{number:04}" for number in range(47)), "misc"]:
        save(bright_pixel(0), f"p/{name}/0.png")
    refused("oddest first, are 'misc' (1), 'n0000' (1)", *IMPORT, "--dataset", "p", "--out", "m")
