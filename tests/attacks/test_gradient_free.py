"""Wrong gradients are flagged under every threat and attack, and the figure is still the true one."""

import pytest
import torch

from muonbench import ThreatModel, evaluate, register_threat
from tests.evaluation.helpers import Backward
from tests.toys import Wrapped, exactly_robust, labelled, linear

SHAPE = (1, 6, 6)
MODEL = linear(5, SHAPE)
X, Y = labelled(MODEL, 20, SHAPE)
REVERSED = Wrapped(MODEL, lambda x: Backward.apply(x, -1.0))
SIZES = {"linf": 0.04, "l2": 0.2, "l1": 0.6, "l0": 1, "patch": 1, "spatial": {"pixels": 0.1, "degrees": 3, "angles": 3}}


class TopHalf(ThreatModel):
    radius: float

    def admit(self, x, proposal):
        change = (proposal - x).clamp(-self.radius, self.radius)
        change[:, :, x.shape[2] // 2 :] = 0
        return x + change


@pytest.mark.parametrize("attacks", [[], ["admitted-pgd:steps=2"]], ids=["fast", "one attack"])
@pytest.mark.parametrize("name", [*SIZES, "top-half"])
def test_wrong_gradients_are_flagged_and_change_no_verdict(name, attacks, brief, registries):
    register_threat("top-half")(TopHalf)
    threats = {name: SIZES.get(name, 0.08)}
    truth = evaluate(MODEL, X, Y, threats)
    result = evaluate(REVERSED, X, Y, threats, attacks=attacks)
    assert not truth.record.flags and result.record.flags == ["masking"]
    assert 0 < truth.robust[name].sum() < len(X) and torch.equal(result.robust[name], truth.robust[name])


@pytest.mark.parametrize("name", ["l0", "patch"])
def test_sparse_rs_nears_the_optimum_of_a_linear_model_without_a_backward_pass(name):
    exact = evaluate(MODEL, X, Y, {name: 1})
    result = evaluate(MODEL, X, Y, {name: 1}, attacks=["sparse-rs:queries=400"])
    assert result.robust[name].sum() <= exact.robust[name].sum() + 1
    assert not result.record.outcomes[0].stages[0].backwards


def test_random_search_works_through_a_plug_in_threat(brief, registries):
    register_threat("top-half")(TopHalf)
    exact = evaluate(MODEL, X, Y, {"top-half": 0.08})
    result = evaluate(MODEL, X, Y, {"top-half": 0.08}, attacks=["admitted-square"])
    assert result.robust["top-half"].sum() <= exact.robust["top-half"].sum() + 1


def test_finite_differences_move_the_pixels_of_a_large_image_in_blocks():
    """The weights are constant within each block, so nine queries give the whole gradient."""
    coarse = linear(5, (1, 3, 3))
    model = Wrapped(coarse, torch.nn.AvgPool2d(2))
    x, y = labelled(model, 20, SHAPE)
    exact = evaluate(model, x, y, {"linf": 0.04})
    result = evaluate(model, x, y, {"linf": 0.04}, attacks=["finite-differences:cells=9,jacobians=1"])
    assert torch.equal(result.robust["linf"], exact.robust["linf"])
    assert result.record.outcomes[0].stages[0].forwards <= 20 * (1 + 10 + 2 * 4)


@pytest.mark.parametrize(("cells", "most_queries"), [(3072, 16), (4, 4)])
def test_finite_differences_spend_no_query_outside_a_mask(cells, most_queries):
    """The model of the other tests is scattered over a large image, a pixel in every square of ten."""
    small = linear()
    model = torch.nn.Sequential(torch.nn.AvgPool2d(1, 10), small)
    x, y = labelled(small, 8)
    mask = torch.zeros(40, 40, dtype=torch.bool)
    mask[::10, ::10] = True
    attack = f"finite-differences:cells={cells},jacobians=1"
    result = evaluate(
        model, x.repeat_interleave(10, 2).repeat_interleave(10, 3), y, {"linf": 0.06}, mask=mask, attacks=[attack]
    )
    assert result.record.outcomes[0].stages[0].forwards <= len(x) * (most_queries + 10)
    if cells > 16:
        assert torch.equal(result.robust["linf"], exactly_robust(small, x, y, "linf", 0.06))
