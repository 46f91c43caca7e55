"""The attack by labels: its strength on linear models, its budget, and what it may not depend on."""

import pytest
import torch
import torch.nn.functional as F

from muonbench import evaluate
from tests.toys import Wrapped, exactly_robust, labelled, linear

SHAPE = (2, 3, 5)
MODEL = linear(2, SHAPE)
X, Y = labelled(MODEL, 30, SHAPE)
SIZES = {"linf": 0.06, "l2": 0.3, "l1": 0.8, "l0": 1}


def attack(model, name, queries, rows=slice(None), **options):
    result = evaluate(
        model, X[rows], Y[rows], {name: SIZES[name]}, attacks=[f"labels-only:queries={queries}"], **options
    )
    return result.record.outcomes[0]


def survivors(outcomes):
    (mask,) = outcomes.attacks.values()
    return mask


@pytest.mark.parametrize("name", ["linf", "l2", "l1"])
def test_it_nears_the_optimum_of_a_linear_model(name):
    exact = int(exactly_robust(MODEL, X, Y, name, SIZES[name]).sum())
    assert 5 < exact <= survivors(attack(MODEL, name, 800)).bit_count() <= exact + 3 < len(X) - 5


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("queries", [1, 23, 100])
def test_no_image_gets_more_queries_than_the_budget(name, queries):
    stage = attack(MODEL, name, queries, rows=[1]).stages[0]
    assert 0 < stage.forwards <= queries and not stage.backwards


@pytest.mark.parametrize("name", ["linf", "l2"])
def test_a_verdict_depends_on_neither_the_scores_nor_the_batch(name, brief):
    one_hot = Wrapped(MODEL, after=lambda logits: F.one_hot(logits.argmax(1), 2).float())
    whole = survivors(attack(MODEL, name, 120))
    assert survivors(attack(one_hot, name, 120)) == whole
    assert survivors(attack(MODEL, name, 120, rows=slice(12), batch_size=5)) == whole & (2**12 - 1)


def test_with_more_queries_than_pixels_it_comes_nearer_in_l2_than_a_walk_does():
    """The images need from 86% to 90% of the radius, and a pixel's slope says nothing of its neighbour's."""
    model = linear(2, (1, 24, 24))
    slope = model[1].weight.diff(dim=0).detach().view(1, 1, 24, 24)
    grey = torch.full_like(slope, 0.5)
    boundary = grey - model(grey).diff().detach() * slope / slope.square().sum()
    x = boundary - torch.tensor([0.86, 0.88, 0.9]).view(-1, 1, 1, 1) * slope / slope.norm()
    result = evaluate(model, x, [0] * 3, {"l2": 1}, attacks=["labels-only:queries=7000"])
    assert result.clean_accuracy == 1 and result.robust_accuracy["l2"] == 0
    stage = evaluate(model, x[:1], [0], {"l2": 0.5}, attacks=["labels-only:queries=3000"]).record.outcomes[0].stages[0]
    assert 2800 < stage.forwards <= 3000
