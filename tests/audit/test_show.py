"""`muonbench show`, and what a failed check says about it."""

import base64
import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import reference_models
from muonbench import Record, load_model
from muonbench.audit.model_page import ModelPage
from muonbench.formats.masks import members
from muonbench.formats.threat import parse_radius
from muonbench.gate.thresholds import Thresholds
from muonbench.threats.norm import get_norm
from tests.toys import ROOT, image_folder

NET = """
import torch
from tests.toys import blobs
def build():
    x, y = blobs(400, 0)
    layer = torch.nn.Linear(64, 4)
    layer.weight.data = torch.stack([torch.tensor(x[y == k].mean(0) / 255 - 0.5).flatten() for k in range(4)]).float()
    layer.bias.data = -0.5 * layer.weight.data.sum(1) + torch.tensor([{tilt}, 0, 0, 0])
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""


@pytest.fixture
def attacked(cli):
    image_folder("d")
    for folder in list(Path("d").glob("*/class-1")):
        folder.rename(f"{folder}<b>")

    def attack(name, tilt, *flags):
        Path("net.py").write_text(NET.format(tilt=tilt))
        cli("import", "net.py:build", "--trust-code", "--dataset", "d", "--channels", "1", "--out", name)
        threat = ["--eps", "linf=0.1", "--attack", "race"]
        cli("attack", name, "--trust-code", *threat, *flags, "--out", f"{name}.json")
        return Record.load(f"{name}.json")

    return attack


@pytest.mark.parametrize("flags", [[], ["--save-adversarial"]])
def test_a_failed_check_leads_to_a_page_with_the_newly_broken_first(flags, attacked, cli):
    old, new = attacked("old", 0.0), attacked("new", 1.0, *flags)
    newly = old.masks["union"] & ~new.masks["union"] | old.correct & ~new.correct
    lost = [new.data.files[sample] for sample in members(newly)]
    text = cli("check", "new.json", "--baseline", "old.json", "--strict", code=1).stdout
    assert lost and all(f"{name} ({name.partition('/')[0]})" in text for name in lost)
    assert "copy new.json over old.json" in text.splitlines()[-1]

    cli(*shlex.split(re.search(r"`muonbench (.*?)`", text)[1]), "--trust-code")
    page, model = Path("broken/index.html").read_text("utf-8"), load_model("new", trust_code=True)
    heads = [head.replace("&lt;b&gt;", "<b>") for head in re.findall(r"<h3>(.*?)</h3>", page)]
    assert [head.partition(":")[0] for head in heads if "newly" in head] == lost and "newly" in heads[0]
    assert "class-1<b>" not in page and not re.search(r'src="(?!data:)', page)
    files = re.findall(r'href="(counterexamples/(\d+)-.*?)">As a PNG file', page)
    assert sorted(int(sample) for _, sample in files) == members(new.headline["linf"].fooled)
    for file, sample in files:
        image, clean = (pixels(each) for each in (Path("broken", file), Path("d/test", new.data.files[int(sample)])))
        assert model(image).argmax() != new.data.labels[int(sample)] and (image - clean).abs().max() <= 0.1
    order = [
        "less robust than its baseline",
        "each threat",
        "By class",
        "commonest mistakes",
        "not tested",
        new.model.weights_sha256,
        "that broke",
    ]
    assert sorted(order, key=page.index) == order and page.count("<table>") == 3


def test_the_verdict_names_its_threats_and_floors_and_only_the_checks_that_ran(attacked):
    record = attacked("m", 0.0)

    def page(**floors):
        return ModelPage(record, None, Thresholds(min=floors), Path("m.json"))

    assert next(page(clean=1).verdict()) == "The model meets its floors under L∞ 0.1."
    answer, missed, met, *_ = page(clean=1, union=100).verdict()
    assert answer == "The model fails the gate under L∞ 0.1."
    assert missed.endswith("under the floor of 100%.") and met.endswith("at least the floor of 1%.")
    assert "jumps in its outputs" in " ".join(page().tested())
    record.checks = []
    assert "misleads" not in " ".join(page().tested()) and "hides its gradients" in " ".join(page().not_tested())


def test_a_narrower_question_shows_in_the_verdict_and_on_the_cards(attacked, cli):
    Image.fromarray(np.tile(np.uint8([255] * 6 + [0] * 2), (8, 1))).save("mask.png")
    record = attacked("m", 1.0, "--mask", "mask.png", "--errors", "*:class-0")
    cli("show", "m.json", "--trust-code", "--out", "page")
    page = Path("page/index.html").read_text("utf-8")
    assert "inside the mask only, the model avoids *→class-0 on" in page and "Changes outside the mask" in page
    assert f"The first {record.data.given} images" in page and "only *→class-0, mask" in page
    picture = re.search(r'alt="The blue part[^"]*" src="data:image/png;base64,(.*?)"', page)[1]
    red, _, blue = np.array(Image.open(io.BytesIO(base64.b64decode(picture)))).transpose(2, 0, 1)
    assert np.array_equal(red == blue, np.array(Image.open("mask.png")) > 0)


def pixels(path):
    return torch.tensor(np.array(Image.open(path)))[None, None] / 255


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_after_a_curve_the_files_lie_in_the_ball_and_fool_the_model(norm, cli):
    folder = ROOT / "checkpoints/reference"
    printed = cli(
        "attack", folder, "--samples", 12, "--norms", norm, "--curve", "--save-adversarial", "--out", "r.json"
    )
    cli("show", "r.json", "--out", "page")
    record, model, (x, y) = Record.load("r.json"), load_model(folder), reference_models.images(str(folder), 12)
    entry, files = record.headline[norm], {int(each.name.split("-")[0]): each for each in Path("page").glob("*/*.png")}
    assert sorted(files) == members(entry.fooled) != [] and printed.stdout.count("% at ") >= 3
    assert entry.threat.radius == parse_radius(model.manifest.radii[norm]) < entry.curve_end.radius
    assert record.median_distance[norm] < entry.curve_end.radius
    for sample, file in files.items():
        size = get_norm(norm).size((pixels(file) - x[sample]).flatten(1))
        assert model(pixels(file)).argmax() != y[sample] and size <= entry.threat.radius + 1e-5
    assert Path("page/index.html").read_text("utf-8").count("An image that falls at") >= 2


def test_a_limit_a_second_run_and_refusals(attacked, cli, refused):
    attacked("m", 1.0)
    words = ["show", "m.json", "--trust-code", "--out"]
    cli(*words, "page")
    assert "shows 1 of" in cli(*words, "page", "--limit", "1").stdout
    assert len(list(Path("page/counterexamples").glob("*.png"))) == 1
    Path("index.html").write_text("mine")
    refused("did not write", *words, ".")
    Path("m").rename("moved")
    refused("give --model", *words, "page")
