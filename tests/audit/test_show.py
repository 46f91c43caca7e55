"""`muonbench show`, and what a failed check says about it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import Record, load_model
from muonbench.formats.masks import members
from tests.toys import image_folder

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
    files = re.findall(r'href="(counterexamples/(\d+)-.*?)">As a PNG file</a>, at 8 bits, it (still|no longer)', page)
    assert sorted(int(sample) for _, sample, _ in files) == members(new.headline["linf"].fooled)
    for file, sample, verdict in files:
        image = torch.tensor(np.array(Image.open(Path("broken", file))))[None, None] / 255
        assert (model(image).argmax() != new.data.labels[int(sample)]) == (verdict == "still")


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
