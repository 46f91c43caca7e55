"""What the simulator counts: the operations and the host syncs of a step, and the switches that convs run under."""

import pytest
import torch

from muonbench import Arena, Threat, evaluate, load_model
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import cross_entropy
from muonbench.attacks.anneal import Anneal
from muonbench.attacks.apgd_step import restart_apgd
from muonbench.attacks.frank_wolfe import frank_wolfe
from muonbench.attacks.pgd import PGD
from muonbench.attacks.screening import forecasts
from muonbench.attacks.square import random_search
from muonbench.runtime.device import Runtime
from tests.toys import THREATS, labelled, linear

pytestmark = pytest.mark.gpu
MOST_OPERATIONS = {"linf": 120, "l2": 120, "l1": 300}


@pytest.fixture
def counts(simulator, cuda_only):
    return simulator.COUNTS


def on_likeliest_pairs(search):
    def run(arena, steps):
        (pairs,) = forecasts(arena, arena.rows, arena.likely_targets(1))
        search(arena, pairs, steps, arena.rows)

    return run


SEARCHES = {
    "apgd": lambda arena, steps: restart_apgd(arena, arena.rows, cross_entropy, arena.labels, steps),
    "annealed": on_likeliest_pairs(Anneal(reach=2)),
    "opening": on_likeliest_pairs(frank_wolfe),
    "pgd": lambda arena, steps: PGD(steps=steps).run(arena),
    "smoothed": on_likeliest_pairs(Anneal(softness=0.3, jitter=1)),
    "square": lambda arena, steps: random_search(arena, arena.rows, steps),
}


@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.parametrize("search", SEARCHES)
def test_a_step_in_which_nothing_falls_is_few_operations_and_one_wait(search, norm, counts):
    """The whole step, with the passes of a linear model, its loss and the ledger."""
    model = AttackedModel(linear().cuda(), (1, 4, 4), Runtime(torch.device("cuda", 0)), 8)
    x, y = (each.cuda() for each in labelled(linear(), 4))
    totals = []
    for steps in (50, 100):
        arena = Arena(model, Threat.parse(norm, 1e-4), torch.arange(4), x, y, 0)
        counts.clear()
        with torch.no_grad():
            SEARCHES[search](arena, steps)
        totals.append(counts.copy())
    operations, waits = ((totals[1][name] - totals[0][name]) / 50 for name in ("ops", "syncs"))
    print(f"{search} in {norm}: {operations:.0f} operations and {waits:g} waits a step")
    assert 0 < operations <= MOST_OPERATIONS[norm] and waits == 1


@pytest.mark.parametrize(("precision", "attack"), [("fp32", "race"), ("bf16", "race"), ("bf16", "autoattack")])
def test_no_attack_runs_a_conv_in_tf32(precision, attack, counts, toy_run, brief):
    model = load_model(toy_run)
    result = evaluate(
        model, *labelled(model, 4, (1, 8, 8)), {"linf": 0.01}, attacks=[attack], device="cuda", precision=precision
    )
    assert counts["conv torch.float32"] and not counts["conv tf32"] and result.record.environment["tf32"] is False


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_captures_tuned_graphs_and_takes_no_tf32(precision, counts, train):
    train("run", device="cuda", precision=precision, epochs=1, train_samples=64, val_samples=4)
    assert counts["graph, tuned=True"] == 2 and counts["replays"] and not counts["graph, tuned=False"]
    assert counts["conv torch.float32"] and not counts["conv tf32"]
    assert [count for name, count in counts.items() if name.startswith("graph in pool")] == [2]
