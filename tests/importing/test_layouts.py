"""Checkpoints as training frameworks write them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model

from muonbench import load_model
from muonbench.formats.manifest import Manifest
from tests.toys import weights


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def other(state):
    return {name: tensor + 1 for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        (
            lambda w: {"state_dict": under("net.", w), "optimizer_states": [{"state": {0: {"step": torch.ones(())}}}]},
            "net",
        ),
        (lambda w: {"state_dict": under("model.backbone.", w), "best": np.float64(0.9)}, "state_dict.model.backbone"),
        (lambda w: {"checkpoint": {"student": under("_orig_mod.", w) | {"step": 3}}}, "checkpoint.student"),
        (lambda w: under("module.", w) | {"n_averaged": torch.tensor(3)}, "module"),
    ],
    ids=["lightning", "deeper", "nested", "AveragedModel"],
)
def test_the_prefix_is_found_and_named(layout, key, toy, toy_run, cli):
    torch.save(layout(toy[0]), "w.pt")
    result = cli(*toy[1])
    assert weights("m") == weights(toy_run.best) and key in result.stdout and not result.stderr


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        (lambda raw, ema: {"state_dict_ema": ema, "state_dict": raw}, "state_dict_ema"),
        (lambda raw, ema: {"ema": {"module": ema}, "network": raw}, "ema"),
        (lambda raw, ema: {"state_dict": under("model.", raw) | under("model_ema.module.", ema)}, "model_ema"),
        (lambda raw, ema: raw | under("ema.", ema), "ema"),
    ],
    ids=["timm", "nested", "lightning", "flat"],
)
def test_raw_weights_are_taken_and_averaged_ones_offered(layout, key, toy, toy_run, cli, refused):
    torch.save(
        layout({name: tensor.clone() for name, tensor in toy[0].items()} | {"0.weight": -toy[0]["0.weight"]}, toy[0]),
        "w.pt",
    )
    warning = cli(*toy[1]).stderr.splitlines()[0]
    assert weights("m") != weights(toy_run.best) and "--weights-key" in warning and key in warning
    for chosen in (key, warning.rpartition(" ")[2].rstrip(".")):
        assert not cli(*toy[1], "--weights-key", chosen, "--overwrite").stderr
        assert weights("m") == weights(toy_run.best)
    refused("Give --weights-key one of", *toy[1], "--weights-key", "teacher", "--overwrite")


def test_madrylabs_layout_brings_its_normalisation(toy, toy_run, toy_data, cli):
    own = under("model.", toy[0]) | {
        "normalizer.new_mean": torch.full((1, 1, 1), 0.5),
        "normalizer.new_std": torch.full((1, 1, 1), 0.25),
    }
    torch.save({"model": under("module.", own) | under("module.attacker.", own), "epoch": 1}, "w.pt")
    result = cli(
        "import", "small-cnn", "--arch-opt", "width=8", "--weights", "w.pt", "--dataset", toy_data, "--out", "m"
    )
    x = torch.rand(2, 1, 8, 8)
    assert torch.equal(load_model("m")(x), load_model(toy_run)(x)) and not result.stderr


def test_pruned_weights_and_a_profilers_counters(toy, toy_run, cli):
    state = dict(toy[0])
    weight = state.pop("0.weight")
    mask = (weight > 0).float()
    state |= {
        "0.weight_orig": weight,
        "0.weight_mask": mask,
        "total_ops": torch.ones(1),
        "0.total_params": torch.ones(1),
    }
    torch.save(state, "w.pt")
    cli(*toy[1])
    assert torch.equal(load_model("m").network[0].weight, weight.clamp_min(0))


def test_tensors_outside_the_network_are_named(toy, cli):
    torch.save({"state_dict": under("backbone.", toy[0]) | {"head.weight": torch.ones(2, 4)}}, "w.pt")
    assert "were left: head.weight" in cli(*toy[1]).stderr


def test_tied_weights_that_safetensors_stored_once(cli):
    code = "from torch import nn\ndef build():\n    a, b = nn.Linear(4, 4), nn.Linear(4, 4)\n    b.weight = a.weight\n"
    Path("net.py").write_text(code + "    return nn.Sequential(nn.Flatten(), a, b)")
    namespace = {}
    exec(Path("net.py").read_text(), namespace)
    network, x = namespace["build"](), torch.rand(3, 1, 2, 2)
    save_model(network, "w.safetensors")
    flags = ["--weights", "w.safetensors", "--trust-code", "--image-size", "2", "--channels", "1", "--out", "m"]
    cli("import", "net.py:build", *flags)
    assert torch.equal(load_model("m", trust_code=True)(x), network(x))
    assert Manifest.load("m/manifest.json").classes == 4
