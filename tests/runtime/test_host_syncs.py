"""How often an attack waits for the device, and how many graphs it compiles."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from muonbench import Arena, Threat, evaluate, load_model
from muonbench.attacks.apgd_driver import restart_apgd
from muonbench.attacks.attacked_model import AttackedModel
from muonbench.attacks.losses import cross_entropy
from muonbench.attacks.square import random_search
from muonbench.runtime.device import Runtime
from tests.toys import THREATS, labelled, linear


class Syncs(TorchDispatchMode):
    """Counts the operations whose result, or whose result's shape, the host has to read."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masked = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(each is not None and each.dtype == torch.bool for each in args[1])
        )
        self.count += masked or name in ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")
        return operation(*args, **kwargs or {})


def apgd(arena, steps):
    restart_apgd(arena, arena.rows, cross_entropy, arena.labels, steps)


def square(arena, steps):
    random_search(arena, arena.rows, steps)


@pytest.mark.parametrize(("attack", "norm"), [*((apgd, norm) for norm in THREATS), (square, "linf"), (square, "l2")])
def test_a_step_in_which_nothing_falls_waits_once(attack, norm, monkeypatch):
    for module in ("norms.l1", "norms.l2", "attacks.arena"):  # As on an accelerator.
        monkeypatch.setattr(f"muonbench.{module}.may_stop_early", lambda _: False)
    model, counts = AttackedModel(linear(), (1, 4, 4), Runtime(torch.device("cpu")), 8), []
    for steps in (10, 20):
        arena = Arena(model, Threat.parse(norm, 1e-4), torch.arange(4), *labelled(linear(), 4), 0)
        with Syncs() as syncs:
            attack(arena, steps)
        counts.append(syncs.count)
    assert 0 < counts[1] - counts[0] <= 10


@pytest.fixture
def graphs(monkeypatch):
    compile, seen = torch.compile, []

    def backend(graph, inputs):
        seen.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, backend=backend, **options))
    torch.compiler.reset()
    return seen


def test_training_in_three_norms_stays_under_dynamos_limit(graphs, train, caplog):
    train("run", norms="linf,l2,l1", compile=True, epochs=1, val_samples=4)
    assert 0 < len(graphs) <= 4 and "self-check" not in caplog.text


def test_an_attack_stays_under_dynamos_limit(graphs, toy_run):
    x, y = labelled(load_model(toy_run), 20, (1, 8, 8))
    evaluate(load_model(toy_run), x, y, THREATS, attacks=["apgd:steps=3,restarts=1,targets=1"], compile=True)
    assert 0 < len(graphs) <= 5
