"""A user's optimizer, architecture, attack and norm."""

import json
from pathlib import Path

import pytest
import torch

import muonbench
from muonbench import MuonbenchError
from muonbench.threats.linf import Linf
from tests.toys import TINY_FLAGS, exactly_robust, labelled, linear

PACKAGE = """
import torch
import muonbench

class Signum(torch.optim.SGD):
    def __init__(self, params, lr=0.003):
        super().__init__(params, lr=lr)

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad.sign_()
        super().step()

def mlp(classes, shape, width=8):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, width), torch.nn.Linear(width, classes))

class Brighten(muonbench.Attack):
    def run(self, arena):
        arena.submit(arena.rows, arena.x + arena.radius)
"""
POINTS = """
[muonbench.optimizers]
signum = lab_tools:Signum
broken = lab_tools:Missing
[muonbench.architectures]
mlp = lab_tools:mlp
[muonbench.attacks]
brighten = lab_tools:Brighten
"""


pytestmark = pytest.mark.usefixtures("registries")


def test_a_separate_package_joins_through_entry_points(toy_data, cli, refused, monkeypatch):
    info = Path("site", "lab_tools-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-tools\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(POINTS)
    Path("site", "lab_tools.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(Path("site").resolve())
    assert "signum" in cli("list", "optimizers").stdout
    words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--arch", "mlp", "--epochs", "2", "--out", "run"]
    refused("lab_tools:Missing failed", *words, "--optimizer", "broken")
    cli(*words, "--optimizer", "Signum")
    record = json.loads(cli("attack", "run/last", "--attack", "brighten", "--json").stdout)
    assert record["clean_accuracy"] > 0.5 and record["training"]["recipe"]["lr"] == 0.003


def test_a_registered_optimizer_gets_groups_with_roles(train):
    @muonbench.register_optimizer("mine")
    def mine(groups, lr=0.1):
        assert [group["role"] for group in groups] == ["stem", "hidden", "head", "vector"]
        return torch.optim.SGD(groups, lr=lr)

    assert train("run", optimizer="mine", epochs=1).info.recipe["lr"] == 0.1
    with pytest.raises(MuonbenchError, match="built in"):
        muonbench.register_optimizer("muon")(mine)


def test_an_optimizer_that_ignores_its_closure_is_refused(train):
    @muonbench.register_optimizer("deaf")
    class Deaf(torch.optim.SGD):
        def step(self, closure=None):
            super().step()

    with pytest.raises(MuonbenchError, match="must call the closure"):
        train("run", optimizer="deaf")


@pytest.mark.parametrize("name", ["RMSprop", "torch:adamw", "lamb", "timm:adabelief"])
def test_library_optimizers_by_name(name, train):
    assert train("run", optimizer=name, lr=0.01, train_samples=64, epochs=1).info.status == "finished"


@pytest.mark.parametrize("name", ["lbfgs", "torch:muon", "sparseadam", "timm:adahessian"])
def test_a_library_optimizer_that_cannot_train_a_classifier_here_is_refused(name, train):
    with pytest.raises(MuonbenchError, match=f"the optimizer {name}"):
        train("run", optimizer=name, lr=0.01, train_samples=64, epochs=1)


def test_a_registered_norm_works_in_our_attacks():
    @muonbench.register_norm("box")
    class Box(Linf):
        reference_name = None

    model = linear()
    x, y = labelled(model)
    assert torch.equal(
        muonbench.evaluate(model, x, y, {"box": 0.06}).robust["box"], exactly_robust(model, x, y, "linf", 0.06)
    )


FAULTY = """import torch, muonbench
@muonbench.register_optimizer("unbuilt")
def unbuilt(groups): return {}["key"]
@muonbench.register_optimizer("stumbles")
class Stumbles(torch.optim.SGD):
    def step(self, closure): return closure().missing
@muonbench.register_architecture("unbuilt")
def network(classes, shape): return torch.nn.Linear(undefined, classes)
@muonbench.register_architecture("stumbles")
class Network(torch.nn.Linear):
    def __init__(self, classes, shape): super().__init__(64, classes)
    def forward(self, x): return super().forward(x.flatten(1))[:, :9] / (not self.training or {}[0])
@muonbench.register_attack("stumbles")
class Attack(muonbench.Attack):
    def run(self, arena): arena.submit(arena.rows, arena.x[:, :3])
"""


@pytest.mark.parametrize(
    ("flag", "name", "line"),
    [
        ("--optimizer", "unbuilt", 3),
        ("--optimizer", "stumbles", 6),
        ("--arch", "unbuilt", 8),
        ("--arch", "stumbles", 12),
    ],
)
def test_an_error_in_a_plug_in_names_its_file_and_line(flag, name, line, toy_data, refused):
    exec(compile(FAULTY, "lab.py", "exec"), {"__name__": "lab"})
    words = ["--dataset", toy_data, "--arch", "small-cnn", "--optimizer", "sgd", "--norms", "none"]
    refused(f"at lab.py, line {line}", "train", *words, flag, name)


def test_an_error_in_an_attack_names_its_file_and_line(toy_run, cli):
    exec(compile(FAULTY, "lab.py", "exec"), {"__name__": "lab"})
    assert "at lab.py, line 15" in cli("attack", toy_run.best, "--attack", "stumbles", code=2).stderr


@pytest.mark.parametrize("before", [True, False])
def test_a_plug_in_file_joins_any_command(before, toy_data, cli, refused):
    lines = [f"muonbench.register_{kind}" for kind in ("optimizer('signum')(Signum)", "architecture('mlp')(mlp)")]
    Path("lab.py").write_text("\n".join([PACKAGE, *lines]))
    Path("faulty.py").write_text("import torch\ntorch.zeros(-1)")

    def with_plugin(command, *words, file="lab.py"):
        return ["--plugin", file, command, *words] if before else [command, *words, "--plugin", file]

    words = [
        "--dataset",
        toy_data,
        *TINY_FLAGS,
        "--arch",
        "mlp",
        "--optimizer",
        "signum",
        "--epochs",
        "1",
        "--out",
        "run",
    ]
    refused("--plugin FILE.py", "train", *words)
    refused("FILE.py:FUNCTION", "train", *words, "--optimizer", "sgd")
    refused("faulty.py, line 2", *with_plugin("list", file="faulty.py"))
    assert "signum" in cli(*with_plugin("list")).stdout and cli(*with_plugin("train", *words)).stdout == "run\n"
