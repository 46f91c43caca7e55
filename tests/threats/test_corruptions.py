"""Corruptions, on small files in the layout of the published ones, and generated."""

import hashlib
import io
import json
import tarfile
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from muonbench import MuonbenchError, Record, evaluate, load_model
from muonbench.architectures.zoo import _robustbench
from muonbench.data import corrupted
from muonbench.data.cifar import CIFAR10
from muonbench.data.images import Arrays
from muonbench.formats.corruptions import ALEXNET_ERRORS, COMMON, SEVERITIES, THREE_D
from muonbench.formats.metrics import Metric
from muonbench.reporting.stats import interval
from tests.data.test_download import server  # noqa: F401
from tests.toys import labelled, linear

NET = """
from torch import nn
def build(classes): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))
"""


def model_for(cli, dataset, classes, *flags):
    """It names the brightest channel."""
    Path("net.py").write_text(NET)
    torch.save({"2.weight": 9 * torch.eye(classes, 3), "2.bias": torch.zeros(classes)}, "w.pt")
    cli(
        "import",
        "net.py:build",
        "--weights",
        "w.pt",
        "--trust-code",
        "--dataset",
        dataset,
        "--data-dir",
        "data",
        *flags,
        "--out",
        "m",
    )
    return ["attack", "m", "--trust-code", "--data-dir", "data", "--out", "r.json"]


def colours(labels, noise, random, side):
    tint = 60 * np.eye(3)[labels] + 100 + random.normal(0, noise, (len(labels), 3))
    return np.broadcast_to(tint.clip(0, 255).astype(np.uint8)[:, None, None], (len(labels), side, side, 3))


@pytest.fixture
def cifar(monkeypatch):
    """Twelve test images, and the accuracy of each corruption and severity on the first nine."""
    random, labels, truth = np.random.default_rng(0), np.arange(12) % 3, {}
    for folder in ("cifar-10-batches-bin", "CIFAR-10-C"):
        Path("data", folder).mkdir(parents=True)
    rows = np.c_[labels, colours(labels, 0, random, 32).transpose(0, 3, 1, 2).reshape(12, -1)]
    rows.astype(np.uint8).tofile("data/cifar-10-batches-bin/test_batch.bin")
    monkeypatch.setitem(CIFAR10.rows, "test", 12)
    np.save("data/CIFAR-10-C/labels.npy", np.tile(labels, 5).astype(np.uint8))
    for name in (*COMMON, "spatter"):
        levels = [colours(labels, 15 * severity, random, 32) for severity in SEVERITIES]
        np.save(f"data/CIFAR-10-C/{name}.npy", np.concatenate(levels))
        truth[name] = [(each[:9, 0, 0].argmax(1) == labels[:9]).mean() for each in levels]
    del truth["spatter"]
    return truth


def test_cifar_10_c_goes_through_every_command(cifar, cli, refused):
    words = [*model_for(cli, "cifar10", 10), "--threat", "corruptions", "--samples", 9]
    assert "Corruptions (CIFAR-10-C)" in cli(*words).stdout
    own, mean = Record.load("r.json"), np.mean(list(cifar.values()))
    assert own.robust_accuracy == {"corruptions": pytest.approx(mean)} and 0.5 < mean < 0.95
    table = json.loads(cli("report", "r.json", "--format", "json").stdout)["tables"][-1]
    assert [row[1:6] for row in table["rows"][:-1]] == [[f"{100 * each:.2f}" for each in row] for row in cifar.values()]
    (entry,) = json.loads(cli("report", "r.json", "--format", "robustbench").stdout).values()
    assert entry["corruptions_acc"] == f"{100 * mean:.2f}" and "corruptions_mce" not in entry
    cli("check", "r.json", "--min", "corruptions=50", "--baseline", "r.json")
    cli("check", "r.json", "--min", "corruptions=95", code=1)
    cli("report", "r.json", "--out", "r.html")
    again = ["r.json", "--trust-code", "--data-dir", "data/cifar-10-batches-bin"]
    cli("verify", *again)
    cli("show", *again, "--out", "page")
    assert "of its 75 versions" in Path("page/index.html").read_text("utf-8")
    own.averages[0].parts["fog/5"] = own.averages[0].parts["snow/5"] = 2**9 - 1
    own.save("forged.json")
    cli("verify", "forged.json", *again[1:], code=1)
    np.save("data/CIFAR-10-C/fog.npy", 255 - np.load("data/CIFAR-10-C/fog.npy"))
    refused("its corrupted images", *words)


def test_corruptions_stay_out_of_the_union(cifar, cli):
    cli(*model_for(cli, "cifar10", 10), "--threat", "corruptions", "--norms", "l2", "--attack", "race")
    accuracy = Record.load("r.json").robust_accuracy
    assert accuracy["union"] == accuracy["l2"] == 1 > accuracy["corruptions"]


@pytest.mark.parametrize(("file", "cause"), [("labels", "not those of the clean"), ("fog", "not five severities")])
def test_files_that_do_not_fit_are_refused(file, cause, cifar, cli, refused):
    path = f"data/CIFAR-10-C/{file}.npy"
    np.save(path, np.sort(np.load(path)) if file == "labels" else np.load(path)[:-1])
    refused(cause, *model_for(cli, "cifar10", 10), "--threat", "corruptions")


def test_the_archive_is_downloaded_when_absent(cifar, cli, server, monkeypatch):  # noqa: F811
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.add("data/CIFAR-10-C", "CIFAR-10-C")
    server.body = packed.getvalue()
    Path("data/CIFAR-10-C").rename("gone")
    url, checksum = f"http://127.0.0.1:{server.server_port}/c.tar", f"md5:{hashlib.md5(server.body).hexdigest()}"
    monkeypatch.setitem(corrupted.ARCHIVES, "cifar10", corrupted.Archive("CIFAR-10-C", url, checksum))
    cli(*model_for(cli, "cifar10", 10), "--threat", "corruptions", "--samples", 9)
    assert Record.load("r.json").score.share == pytest.approx(np.mean(list(cifar.values())))


def test_imagenet_c_and_3dcc(cli, refused):
    random, right = np.random.default_rng(0), {}
    synsets = ["n01440764", "n01443537", "n01484850"]
    folders = {"imagenet/val": 0} | {
        f"{top}/{name}/{level}": 20 * level
        for top, names in (("ImageNet-C", COMMON), ("ImageNet-3DCC", THREE_D))
        for name in names
        for level in SEVERITIES
    }
    for folder, noise in folders.items():
        images = colours(np.arange(3), noise, random, 6)
        right[folder] = (images[:, 0, 0].argmax(1) == np.arange(3)).mean()
        for synset, image in zip(synsets, images, strict=True):
            Path("data", folder, synset).mkdir(parents=True)
            Image.fromarray(image).save(f"data/{folder}/{synset}/a.png")
    words = [*model_for(cli, "imagenet", 1000, "--image-size", 4, "--mean", 0, "--std", 1), "--threat", "corruptions"]
    assert "mCE" in cli(*words, "--threat", "corruptions-3d").stdout
    (entry,) = json.loads(cli("report", "r.json", "--format", "robustbench").stdout).values()
    errors = [1 - np.mean([right[f"ImageNet-C/{name}/{level}"] for level in SEVERITIES]) for name in COMMON]
    assert float(entry["corruptions_mce"]) == pytest.approx(
        100 * np.mean(np.divide(errors, [*ALEXNET_ERRORS.values()])), abs=0.01
    )
    assert float(entry["corruptions_acc_3d"]) == pytest.approx(
        100 * np.mean([v for k, v in right.items() if "3D" in k]), abs=0.01
    )
    Path("data/ImageNet-C/fog/2/n01443537/a.png").unlink()
    refused("fog/2/n01443537/a.png is missing", *words, "--overwrite")


def test_generated_corruptions_are_seeded_and_say_so():
    pytest.importorskip("imagecorruptions")
    model = linear(3, (1, 12, 12))
    x, y = labelled(model, 3, (1, 12, 12))
    images = [corrupted.generated(Arrays(x, y), seed) for seed in (0, 0, 1)]
    for name, part in images[0].items():
        assert torch.equal(part.take(torch.arange(3))[1:], images[1][name].take(torch.tensor([1, 2]))), name
    assert not torch.equal(*(own["impulse_noise/5"].take(torch.arange(3)) for own in images[1:]))
    result = evaluate(model, x, y, {"corruptions": {}})
    assert result.record.score.title == "Corruptions (generated)" and 0 < result.robust_accuracy["corruptions"] < 1
    with pytest.raises(MuonbenchError, match="only for --dataset imagenet"):
        evaluate(model, x, y, {"corruptions-3d": {}})


def test_an_interval_counts_images_and_not_their_copies():
    half = (1 << 50) - 1
    copies, single = (Metric("", "", "average", 100, (half,) * count) for count in (75, 1))
    assert interval(copies) == pytest.approx(interval(single), abs=0.005)


def test_the_score_is_robustbenchs_own_on_the_same_files(cifar, cli):
    if not find_spec("robustbench"):
        pytest.skip("needs the extra zoo")
    load_cifar10c, clean_accuracy = _robustbench("data").load_cifar10c, _robustbench("utils").clean_accuracy

    for path in Path("data/CIFAR-10-C").iterdir():  # Its loader takes 10,000 rows for each severity.
        small = np.load(path)
        whole = np.lib.format.open_memmap(path, "w+", small.dtype, (50_000, *small.shape[1:]))
        whole.reshape(5, 10_000, -1)[:, :12] = small.reshape(5, 12, -1)
        whole.flush()
    cli(*model_for(cli, "cifar10", 10), "--threat", "corruptions", "--samples", 9)
    model, parts = load_model("m", trust_code=True), Record.load("r.json").averages[0].parts
    for name, severity in product(COMMON, SEVERITIES):
        theirs = clean_accuracy(model, *load_cifar10c(9, severity, "data", corruptions=[name]))
        assert parts[f"{name}/{severity}"].bit_count() / 9 == pytest.approx(theirs)
