"""Every command, and everything in the registries, runs on the accelerator. A new entry is enrolled by its name."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from muonbench import Adversary, MuonbenchError, Record, evaluate
from muonbench.cli import main
from muonbench.plugins import ADVERSARIES, ATTACKS, NORMS, OBJECTIVES, OPTIMIZERS, THREATS
from tests.toys import RADII, TINY_FLAGS, exactly_robust, image_folder, labelled, linear

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("brief")]

SIZES = RADII | {"l0": {"pixels": 1}, "patch": {"side": 1}, "spatial": {"degrees": 3, "pixels": 0, "angles": 3}}
NEED_FILES_OR_LARGE_IMAGES = {"corruptions", "corruptions-3d"}
ONE_STEP = {"epochs": 1, "train_samples": 8, "batch_size": 8, "attack_steps": 1, "val_samples": 2, "val_steps": 1}
ONE_STEP_FLAGS = [word for name, value in ONE_STEP.items() for word in (f"--{name.replace('_', '-')}", value)]
STUDY = """
[grid]
optimizer = ["sgd"]
[[attack]]
samples = 2
attacks = ["pgd:steps=1"]
checkpoints = ["best"]
"""


def plain_names(registry):
    return [name for name in registry.names() if name == name.lower()]


def test_every_command(cli, device, toy_data, monkeypatch):
    seen = set()

    def run(command, *words):
        seen.add(command)
        takes_a_device = any(option.name == "device" for option in main.get_command(None, command).params)
        return cli(command, *words, *(["--device", device] if takes_a_device else []))

    tiny = [*TINY_FLAGS, *ONE_STEP_FLAGS, "--no-compile"]
    run("train", *tiny, "--dataset", image_folder("photos"), "--image-size", 8, "--workers", 0, "--dry-run")
    run("train", *tiny, "--dataset", "photos", "--image-size", 8, "--workers", 0, "--out", "run")
    assert json.loads(run("inspect", "run/best", "--samples", 2, "--json").stdout)

    Path("net.py").write_text("from tests.toys import linear\ndef build(classes): return linear(classes, (1, 8, 8))")
    network = linear(4, (1, 8, 8))
    x, y = labelled(network, 6, (1, 8, 8))
    np.savez("own.npz", x_test=x.numpy(), y_test=y.numpy())
    torch.save(network.state_dict(), "net.pt")
    source = ["net.py:build", "--weights", "net.pt", "--trust-code", "--classes", 4, "--dataset", "own.npz"]
    run("import", *source, "--eps", "l2=0.2", "--out", "m")
    run("attack", "m", "--trust-code", "--dry-run")
    run("attack", "m", "--trust-code", "--certify", "--save-adversarial", "--attack", "race", "--out", "r.json")
    record = Record.load("r.json")
    robust = int(exactly_robust(network, x, y, "l2", 0.2).sum())
    assert 0 < record.masks["certified"].bit_count() <= record.masks["l2"].bit_count() == robust < len(x)
    assert not record.flags

    run("show", "r.json", "--trust-code", "--out", "page")
    run("verify", "r.json", "--trust-code", "--samples", 1)
    run("check", "r.json", "--min", "union=1")
    run("report", "r.json")
    run("list", "threats")
    run("export", "m", "--trust-code", "--out", "m.pt2")
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), network(x))

    recipe = ONE_STEP | {"extends": "demo", "dataset": toy_data.as_posix(), "norms": "linf", "eps": "linf=0.08"}
    lines = [f"recipe.{name} = {json.dumps(value)}" for name, value in recipe.items()]
    Path("study.toml").write_text("\n".join([*lines, STUDY]))
    run("sweep", "study.toml", "--no-compile", "--out", "study")

    monkeypatch.setattr("muonbench.doctor._BATCH", 2)
    monkeypatch.setattr("muonbench.doctor.STANDARD_NORMS", ["l2"])
    run("doctor", "--no-compile")
    # The demo is `train`, `attack` and `report` at a size that takes the simulator minutes.
    assert seen | {"demo"} == set(main.list_commands(None))


@pytest.mark.parametrize("threat", sorted({*NORMS.names(), *THREATS.names()} - NEED_FILES_OR_LARGE_IMAGES))
def test_every_threat_gives_the_cpus_verdicts(threat, device):
    model = linear()
    x, y = labelled(model, 4)
    attacks = ["race"] if threat in RADII else []
    on_cpu, on_device = (
        evaluate(model, x, y, {threat: SIZES[threat]}, attacks=attacks, device=where).record
        for where in ("cpu", device)
    )
    assert on_device.masks == on_cpu.masks
    assert on_device.flags == on_cpu.flags


@pytest.mark.parametrize("threat", ["l2", "l0", "patch"])
def test_a_mask_and_a_list_of_errors_give_the_cpus_verdicts(threat, device, monkeypatch):
    monkeypatch.setattr("muonbench.attacks.saddle._ITERATIONS", 3)
    model = linear()
    x, y = labelled(model, 4)
    question = {"threats": {threat: SIZES[threat]}, "mask": torch.ones(4, 4).tril().bool(), "errors": "*:1"}
    more = {"attacks": ["apgd:steps=1"], "certify": True} if threat in RADII else {}
    on_cpu, on_device = (evaluate(model, x, y, **question, **more, device=where).record for where in ("cpu", device))
    assert on_device.complete and on_device.masks == on_cpu.masks


def test_training_takes_a_mask(train, device):
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")
    run = train("run", mask="mask.png", device=device, compile=False, **ONE_STEP)
    assert json.loads((run.path / "run.json").read_text())["mask_sha256"]


def test_a_twin_gives_the_gradients(device):
    model = linear()
    x, y = labelled(model, 6)
    result = evaluate(model, x, y, {"l2": RADII["l2"]}, attacks=["race"], gradients_from=linear(), device=device)
    assert torch.equal(result.robust["l2"], exactly_robust(model, x, y, "l2", RADII["l2"]))


@pytest.mark.parametrize("method", plain_names(ADVERSARIES))
def test_the_adversary_of_a_users_loop_raises_the_loss(method, device):
    x, y = (each.to(device) for each in labelled(linear(), 6))
    model = linear().to(device)
    attacked = Adversary(RADII, 2, method=method, norm_choice="max")(model, x, y, mask=torch.ones(4, 4).tril().bool())
    assert F.cross_entropy(model(attacked), y) > F.cross_entropy(model(x), y)


@pytest.mark.slow
def test_the_demo(cli, device, monkeypatch):
    monkeypatch.setattr("muonbench.cli.demo.SHORTENED", ONE_STEP | {"norms": "linf"})
    assert "Rank" in cli("demo", "--device", device).stdout


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("onnxscript"), reason="needs the extra onnx")
def test_an_export_to_onnx(cli, toy_run):
    cli("export", toy_run.best, "--out", "m.onnx")
    assert Path("m.onnx").stat().st_size > 1000


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("imagecorruptions"), reason="needs the extra corruptions")
def test_corruptions(device):
    model = linear(3, (3, 32, 32))
    x, y = labelled(model, 2, (3, 32, 32))
    on_cpu, on_device = (evaluate(model, x, y, {"corruptions": None}, device=where).record for where in ("cpu", device))
    assert on_device.averages == on_cpu.averages


@pytest.mark.slow
@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("attack", plain_names(ATTACKS))
def test_every_attack_in_every_norm_leaves_the_robust_images(attack, norm, device):
    model = linear()
    x, y = labelled(model, 4)
    surrogates = [linear(seed=1)] if attack.startswith("transfer") else []
    options = {"threats": {norm: RADII[norm]}, "attacks": [attack], "surrogates": surrogates}
    try:
        on_cpu = evaluate(model, x, y, device="cpu", **options)
    except MuonbenchError:
        pytest.skip(f"{attack} is not for {norm}")
    result = evaluate(model, x, y, device=device, **options)
    assert result.robust[norm][exactly_robust(model, x, y, norm, RADII[norm])].all()
    assert result.record.flags == on_cpu.record.flags


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in plain_names(OPTIMIZERS)),
        *({"objective": name} for name in plain_names(OBJECTIVES) if name != "certified"),
        *({"adversary": name, "norms": "linf,l2,l1"} for name in plain_names(ADVERSARIES)),
        *({"opt": {"polar": name}} for name in ("cubic", "express", "svd")),
        *({"arch": name, "arch_opt": {}} for name in ("small-resnet", "small-vit", "wrn-10-1")),
        {"objective": "certified", "arch": "lipschitz-cnn", "select": "certified", "norms": "l2"},
        {"ema": 0.9, "awp": 0.01, "clip_norm": 1, "gradient_projection": 0.5, "augment": True, "balance": True},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_every_way_to_train_ends_near_the_cpus_loss(options, train, device):
    if "optimizer" in options and options["optimizer"] not in ("adamw", "muon", "sam", "sgd"):
        pytest.importorskip("pytorch_optimizer")
    if options == {"optimizer": "soap"} and device == "mps":
        pytest.skip("torch 2.11 has no eigh there, unless PYTORCH_ENABLE_MPS_FALLBACK is set, as by the command line")
    options = ONE_STEP | {"epochs": 2, "precision": "fp32"} | options
    on_cpu, on_device = (train(where, device=where, **options).metrics[-1] for where in ("cpu", device))
    assert on_device["train_loss"] == pytest.approx(on_cpu["train_loss"], rel=0.3)
