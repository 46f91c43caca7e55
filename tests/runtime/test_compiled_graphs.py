"""How many graphs training and attacks compile."""

import pytest
import torch

from muonbench import evaluate, load_model
from tests.toys import THREATS, labelled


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
