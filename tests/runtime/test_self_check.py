"""A fast path that is wrong or missing is found out, and the work goes on eagerly."""

import json

import pytest
import torch
from torch import nn

from muonbench import evaluate, register_architecture
from tests.toys import RADII, exactly_robust, labelled, linear, weights


def wrong_values(model, **_):
    return lambda x: model(x).roll(1, 1)


def wrong_gradients(model, **_):
    return lambda x: model(2 * x.detach() - x) if x.requires_grad else model(x)


def no_compiler(model, **_):
    def compiled(x):
        raise RuntimeError("No working C++ compiler found")

    return compiled


faults = pytest.mark.parametrize("compiler", [wrong_values, wrong_gradients, no_compiler])


@faults
def test_training_says_so_and_ends_as_an_eager_run_does(compiler, train, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", compiler)
    compiled, eager = (
        train(str(flag), compile=flag, epochs=1, train_samples=64, val_samples=4) for flag in (True, False)
    )
    assert weights(compiled.last) == weights(eager.last) and caplog.text.count("failed its self-check") == 1


@faults
def test_an_attack_says_so_and_reaches_the_exact_optimum(compiler, monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler)
    model = linear()
    x, y = labelled(model, seed=1)
    result = evaluate(model, x, y, {"linf": RADII["linf"]}, attacks=["race"], compile=True)
    assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))
    assert "failed its self-check" in result.record.notes[0] and not result.record.environment["compile"]


class Tight(nn.Module):
    """It has the memory for the gradients of `most` images in bf16, and of half as many in fp32."""

    def __init__(self, classes, most):
        super().__init__()
        self.first = nn.Linear(64, 16)
        self.norm = nn.BatchNorm1d(16)
        self.last = nn.Linear(16, classes)
        self.most = most

    def forward(self, x):
        hidden = self.first(x.flatten(1))
        if torch.is_grad_enabled() and len(x) * hidden.element_size() > 2 * self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.last(self.norm(hidden).relu())


@pytest.mark.parametrize(
    ("batch_size", "accumulate", "compile"), [(32, 1, False), (32, 1, True), (24, 2, True), (37, 1, True)]
)
def test_a_batch_that_fits_only_in_bf16_trains(batch_size, accumulate, compile, train, registries, monkeypatch, caplog):
    register_architecture("tight")(lambda classes, shape: Tight(classes, batch_size // accumulate))
    shapes = set()
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda x: shapes.add(len(x)) or model(x))
    model = {"arch": "tight", "arch_opt": {}, "optimizer": "sgd", "precision": "bf16", "compile": compile}
    run = train("run", **model, batch_size=batch_size, accumulate=accumulate, train_samples=74, epochs=1)
    assert run.precision == "bf16" and "self-check" not in caplog.text
    assert shapes == ({batch_size // accumulate} if compile else set())  # The check compiled no shape of its own.


@pytest.mark.parametrize(("compiler", "status"), [(wrong_gradients, "failed"), (no_compiler, "not available")])
def test_doctor_passes_on_a_cpu_and_catches_a_wrong_compiled_step(compiler, status, cli, monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler)
    monkeypatch.setattr("muonbench.doctor._BATCH", 8)
    report = json.loads(cli("doctor", "--json", code=int(status == "failed")).stdout)
    assert [check["status"] for check in report["checks"]] == ["passed"] * 6 + [status] * 6
    assert all(check["images_per_second"] > 0 for check in report["checks"][:6]) and report["environment"]["torch"]


@pytest.mark.slow
def test_doctor_with_the_real_compiler(cli):
    assert cli("doctor").stdout.count("| passed") == 12
