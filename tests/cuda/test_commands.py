"""Each command on CUDA, beside the same command on the CPU."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from muonbench import Record, evaluate, load_model
from muonbench.certifiers import tracing
from muonbench.errors import Interrupted
from muonbench.training.learner import Learner
from tests.toys import RADII, THREATS, Wrapped, exactly_robust, labelled, linear, seeded

pytestmark = pytest.mark.gpu


def records(cli, *words):
    for device in ("cpu", "cuda"):
        cli("attack", *words, "--device", device, "--out", f"{device}.json")
    return Record.load("cpu.json"), Record.load("cuda.json")


@pytest.mark.parametrize("adversary", ["apgd", "single-step", "few-step"])
def test_a_run_that_is_stopped_and_resumed_learns_as_on_the_cpu(adversary, train, monkeypatch, caplog):
    options, step = {"adversary": adversary, "train_samples": 128, "val_samples": 8}, Learner.step

    def stopping(self, number, *batch):
        if number == 6:
            raise Interrupted("stopped")
        return step(self, number, *batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Learner, "step", stopping)
        train("cuda", device="cuda", checkpoint_seconds=0, **options)
    with caplog.at_level("INFO"):
        resumed = train("cuda", device="cuda", **options)
    assert "Resuming at step 6 of 8" in caplog.text and "self-check" not in caplog.text
    losses = [[row["train_loss"] for row in run.metrics] for run in (resumed, train("cpu", **options))]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_attack_show_verify_and_check(cli, toy_run, brief):
    cpu, cuda = records(cli, toy_run.best, "--samples", 12, "--save-adversarial")
    # The two devices draw other random starts, and in L1 one image can depend on them.
    assert all((cuda.masks[name] ^ cpu.masks[name]).bit_count() <= (name == "l1") for name in ("clean", *THREATS))
    assert 0 < cuda.robust_accuracy["union"] < cuda.clean_accuracy and not cuda.flags
    cli("check", "cuda.json", "--baseline", "cpu.json")
    cli("show", "cuda.json", "--device", "cuda", "--out", "page")
    assert "taken for" in Path("page/index.html").read_text("utf-8")
    for record, device in (("cpu.json", "cuda"), ("cuda.json", "cpu")):
        assert cli("verify", record, "--device", device, "--samples", 1, "--seed", 0).stdout.endswith("pass\n")


def test_curves(cli, toy_run):
    cpu, cuda = records(cli, toy_run.best, "--samples", 6, "--norms", "l2,l1", "--eps", "l2=3,l1=12", "--curve")
    for norm in ("l2", "l1"):
        assert cuda.distance[norm] == pytest.approx(cpu.distance[norm], rel=0.05)


def test_other_threats_and_certificates(brief, monkeypatch):
    model = linear()
    x, y = labelled(model, 6)
    if "tests.cuda.simulator" in sys.modules:  # torch.export can't fake a tensor of the simulated device.
        graph = tracing._exported(model, x[:1])
        monkeypatch.setattr(tracing, "_exported", lambda _, image: graph.to(image.device))
    threats = {"l2": RADII["l2"], "l0": {"pixels": 1}, "patch": {"side": 1}, "spatial": {"degrees": 3, "pixels": 0}}
    cpu, cuda = (evaluate(model, x, y, threats, certify=True, device=device).record for device in ("cpu", "cuda"))
    assert cpu.masks == cuda.masks and cuda.masks["certified"] == cuda.masks["l2"] > 0


def test_a_randomised_model():
    model = linear(2)
    x, y = labelled(model, 8)
    noisy = Wrapped(model, lambda images: images + 0.002 * torch.randn_like(images))
    for device in ("cpu", "cuda"):
        result = evaluate(noisy, x, y, {"linf": RADII["linf"]}, attacks=["pgd:steps=6"], eot=2, device=device)
        assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))


class KnowsItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.constant = nn.Linear(64, 4), torch.linspace(0, 1, 64)

    def forward(self, x):
        return self.linear(x.float().flatten(1) - torch.ones(64, device=x.device) * self.constant)


def test_a_model_that_was_exported_on_the_cpu(cli, toy_data):
    network, batch = seeded(KnowsItsDevice).eval(), {0: torch.export.Dim.AUTO}
    program = torch.export.export(network, (torch.rand(2, 1, 8, 8),), dynamic_shapes=(batch,))
    torch.export.save(program, "net.pt2")
    cli("import", "net.pt2", "--trust-code", "--dataset", toy_data, "--device", "cuda", "--eps", "l2=0.1", "--out", "m")
    cpu, cuda = records(cli, "m", "--trust-code", "--attack", "race")
    x, y = labelled(network, 8, (1, 8, 8))
    torch.testing.assert_close(load_model("m", True).cuda()(x.cuda()).cpu(), network(x), atol=1e-4, rtol=0)
    assert cpu.masks == cuda.masks
    assert evaluate(program.module(), x, y, {"l2": 0.01}, attacks=["race"], device="cuda").clean_accuracy == 1


def test_doctor(cli, monkeypatch):
    monkeypatch.setattr("muonbench.doctor._BATCH", 8)
    checks = json.loads(cli("doctor", "--device", "cuda", "--json").stdout)["checks"]
    assert [(check["path"], check["status"]) for check in checks] == [("compiled bf16", "passed")] * 6
