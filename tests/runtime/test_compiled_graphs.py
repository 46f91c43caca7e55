"""How many graphs training and attacks compile."""

import pytest
import torch
from torch import nn

from muonbench import evaluate, load_model
from muonbench.models.classifier import build_network
from muonbench.plugins import ADVERSARIES
from muonbench.runtime.compiled import Compiled, repays_compiling
from muonbench.runtime.device import Runtime
from tests.toys import THREATS, Wrapped, labelled

CPU = Runtime(torch.device("cpu"))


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


def test_an_attack_compiles_two_graphs_in_which_only_the_batch_is_dynamic(graphs, toy_run):
    x, y = labelled(load_model(toy_run), 20, (1, 8, 8))
    evaluate(load_model(toy_run), x, y, THREATS, attacks=["apgd:steps=3,restarts=1,targets=1"], compile=True)
    assert len(graphs) == 2  # With gradients and without.
    for graph in graphs:
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        sizes = [size for each in inputs if isinstance(each, torch.Tensor) for size in each.shape]
        assert sum(isinstance(size, torch.SymInt) for size in sizes) == 1


class WithAGraphBreak(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x)


def test_each_of_many_models_is_compiled(graphs):
    for width in range(1, 12):
        model = WithAGraphBreak(nn.Linear(2, width), nn.Linear(width, 2))
        before = len(graphs)
        Compiled(model, CPU)(torch.ones(3, 2))
        assert len(graphs) == before + 2


def test_a_model_that_needs_a_graph_for_each_call_stops_compiling_and_holds_up_no_other(graphs, caplog):
    model = Wrapped(nn.Linear(2, 2))
    restless = Compiled(model, CPU)
    for count in range(1, 12):
        torch.testing.assert_close(restless(torch.ones(count, 2)), model(torch.ones(count, 2)))
    assert len(graphs) == 8 and caplog.text.count("runs eagerly") == 1
    Compiled(Wrapped(nn.Linear(2, 3)), CPU)(torch.ones(1, 2))
    assert len(graphs) == 9


@pytest.mark.parametrize("adversary", ADVERSARIES.names())
@pytest.mark.parametrize("can_be_copied", [True, False])
def test_no_training_attack_asks_for_gradients_of_the_weights(adversary, can_be_copied, train, monkeypatch):
    """A compiled pass takes them for all weights that require one."""
    passes = []

    def watching(model, **_):
        def run(x):
            passes.append((x.requires_grad, any(weight.requires_grad for weight in model.parameters())))
            return model(x)

        return run

    monkeypatch.setattr(torch, "compile", watching)
    if not can_be_copied:
        monkeypatch.setattr("muonbench.training.learner.frozen_copy", lambda *_: None)
    train("run", adversary=adversary, compile=True, epochs=1, train_samples=8, val_samples=1, val_steps=1)
    assert {(True, False), (False, True)} <= set(passes) and (True, True) not in passes


def test_compiling_repays_a_long_attack_on_a_large_model_only():
    images = torch.empty(2, 3, 32, 32, device="meta")
    with torch.device("meta"):
        small, large = (build_network(name, {}, 10, (3, 32, 32)).eval() for name in ("preact-resnet18", "wrn-34-10"))
    fast = 10_000 * 500
    autoattack = 10_000 * 9800
    assert not repays_compiling(small, images, fast, "bf16")
    assert not repays_compiling(large, images, fast / 10, "bf16")
    assert repays_compiling(large, images, fast, "bf16")
    assert repays_compiling(small, images, autoattack, "bf16")
