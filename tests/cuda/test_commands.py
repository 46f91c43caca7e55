"""Each command on the accelerator, beside the same command on the CPU."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from muonbench import Record, evaluate, load_model
from muonbench.errors import Interrupted
from muonbench.runtime.device import Runtime
from muonbench.training.learner import Learner
from tests.toys import RADII, THREATS, Wrapped, exactly_robust, labelled, linear, seeded

pytestmark = pytest.mark.gpu


def records(cli, device, *words):
    cli("attack", *words, "--device", "cpu", "--out", "cpu.json")
    cli("attack", *words, "--device", device, "--out", "gpu.json")
    return Record.load("cpu.json"), Record.load("gpu.json")


@pytest.mark.parametrize("adversary", ["apgd", "single-step", "few-step"])
def test_a_run_that_is_stopped_and_resumed_learns_as_on_the_cpu(adversary, train, device, monkeypatch, caplog):
    options, step = {"adversary": adversary, "train_samples": 128, "val_samples": 8}, Learner.step

    def stopping(self, number, *batch):
        if number == 6:
            raise Interrupted("stopped")
        return step(self, number, *batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Learner, "step", stopping)
        train("gpu", device=device, checkpoint_seconds=0, **options)
    with caplog.at_level("INFO"):
        resumed = train("gpu", device=device, **options)
    assert "Resuming at step 6 of 8" in caplog.text and "self-check" not in caplog.text
    losses = [[row["train_loss"] for row in run.metrics] for run in (resumed, train("cpu", **options))]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_attack_show_verify_and_check(cli, device, toy_run, brief):
    cpu, gpu = records(cli, device, toy_run.best, "--samples", 12, "--save-adversarial")
    # The two devices draw other random starts, and in L1 one image can depend on them.
    assert all((gpu.masks[name] ^ cpu.masks[name]).bit_count() <= (name == "l1") for name in ("clean", *THREATS))
    assert 0 < gpu.robust_accuracy["union"] < gpu.clean_accuracy and not gpu.flags
    cli("check", "gpu.json", "--baseline", "cpu.json")
    cli("show", "gpu.json", "--device", device, "--out", "page")
    assert "taken for" in Path("page/index.html").read_text("utf-8")
    for record, where in (("cpu.json", device), ("gpu.json", "cpu")):
        assert cli("verify", record, "--device", where, "--samples", 1, "--seed", 0).stdout.endswith("pass\n")


def test_curves(cli, device, toy_run):
    cpu, gpu = records(cli, device, toy_run.best, "--samples", 6, "--norms", "l2,l1", "--eps", "l2=3,l1=12", "--curve")
    for norm in ("l2", "l1"):
        assert gpu.distance[norm] == pytest.approx(cpu.distance[norm], rel=0.05)


def test_other_threats_and_certificates(device, brief):
    model = linear()
    x, y = labelled(model, 6)
    threats = {"l2": RADII["l2"], "l0": {"pixels": 1}, "patch": {"side": 1}, "spatial": {"degrees": 3, "pixels": 0}}
    cpu, gpu = (evaluate(model, x, y, threats, certify=True, device=where).record for where in ("cpu", device))
    assert cpu.masks == gpu.masks and gpu.masks["certified"] == gpu.masks["l2"] > 0


def test_a_randomised_model(device):
    model = linear(2)
    x, y = labelled(model, 8)
    noisy = Wrapped(model, lambda images: images + 0.002 * torch.randn_like(images))
    for where in ("cpu", device):
        result = evaluate(noisy, x, y, {"linf": RADII["linf"]}, attacks=["pgd:steps=6"], eot=2, device=where)
        assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))


class KnowsItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.constant = nn.Linear(64, 4), torch.linspace(0, 1, 64)

    def forward(self, x):
        return self.linear(x.float().flatten(1) - torch.ones(64, device=x.device) * self.constant)


def test_a_model_that_was_exported_on_the_cpu(cli, device, toy_data):
    network, batch = seeded(KnowsItsDevice).eval(), {0: torch.export.Dim.AUTO}
    program = torch.export.export(network, (torch.rand(2, 1, 8, 8),), dynamic_shapes=(batch,))
    torch.export.save(program, "net.pt2")
    cli("import", "net.pt2", "--trust-code", "--dataset", toy_data, "--device", device, "--eps", "l2=0.1", "--out", "m")
    cpu, gpu = records(cli, device, "m", "--trust-code", "--attack", "race")
    x, y = labelled(network, 8, (1, 8, 8))
    torch.testing.assert_close(load_model("m", True).to(device)(x.to(device)).cpu(), network(x), atol=1e-4, rtol=0)
    assert cpu.masks == gpu.masks
    assert evaluate(program.module(), x, y, {"l2": 0.01}, attacks=["race"], device=device).clean_accuracy == 1


def test_doctor(cli, device, monkeypatch):
    monkeypatch.setattr("muonbench.doctor._BATCH", 8)
    checks = json.loads(cli("doctor", "--device", device, "--json").stdout)["checks"]
    default = Runtime.choose(device).path
    assert [check["status"] for check in checks if check["path"] == default] == ["passed"] * 6
