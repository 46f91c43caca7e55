"""The attacks against independent truth: exact optima, and pyautoattack."""

import pytest
import torch
from pyautoattack import AutoAttack

from benchmarks import reference_models
from benchmarks.strength import CASES, SINGLE_STEP
from muonbench import evaluate, load_model
from muonbench.data.npz import read_npz
from muonbench.runtime.device import has_native_bf16
from muonbench.threats.norm import get_norm
from tests.toys import RADII, ROOT, THREATS, exactly_robust, labelled, linear, seeded

CERTIFIED = {"cifar10_mmr": 354, "fashion_mmr": 471, "fashion_wong_kolter": 676}
"""Of the first 1,000 test images, as published."""


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("suite", ["fast", "apgd"])
def test_the_exact_optimum_of_a_linear_model(norm, suite):
    model = linear()
    x, y = labelled(model, 40)
    truth, result = exactly_robust(model, x, y, norm, RADII[norm]), evaluate(model, x, y, {norm: RADII[norm]}, suite)
    assert 5 < truth.sum() < 35
    assert torch.equal(result.robust[norm], truth)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("attack", "norm"),
    [(attack, norm) for attack in ("pgd", "cw", "square:queries=300", "autoattack") for norm in RADII]
    + [("cw-l2", "l2")],
)
def test_each_attack_is_sound_and_finds_most_of_what_there_is(attack, norm, brief):
    model = linear()
    x, y = labelled(model, 40)
    truth = exactly_robust(model, x, y, norm, RADII[norm])
    robust = evaluate(model, x, y, {norm: RADII[norm]}, attacks=[attack]).robust[norm]
    assert robust[truth].all()
    assert (~robust).sum() >= 0.6 * (~truth).sum()


@pytest.mark.parametrize("norm", THREATS)
def test_apgd_is_as_strong_as_pyautoattack_on_a_trained_model(norm, toy_run, toy_data):
    model, images = load_model(toy_run), read_npz(toy_data, "test").images
    x, y = images.take(torch.arange(48)), images.labels
    reference = AutoAttack(model, norm=get_norm(norm).reference_name, eps=THREATS[norm], seed=0, device="cpu")
    reference.attacks_to_run, reference.apgd_targeted.n_target_classes = ["apgd-ce", "apgd-t"], 3
    reference.apgd.n_restarts = 1
    theirs = reference.run_standard_evaluation(x, y)[1] == y
    assert 5 < theirs.sum() < (model(x).argmax(1) == y).sum()
    for attack in ("apgd", "race"):
        assert evaluate(model, x, y, {norm: THREATS[norm]}, attacks=[attack]).robust[norm].sum() <= theirs.sum()


def _marked(case):
    cheap = case.model not in ("mnist_trades", "cifar10_resnet20", SINGLE_STEP) and case.radii.count("=") == 1
    return pytest.param(case, id=f"{case.model}-{case.radii}", marks=[] if cheap else [pytest.mark.slow])


@pytest.mark.parametrize("case", [_marked(case) for case in CASES])
def test_fast_reaches_the_best_known_attack(case, shared, monkeypatch):
    monkeypatch.chdir(ROOT)
    record = case.run()
    assert CERTIFIED.get(case.model, 0) * (case.samples == 1000) <= record.score.mask.bit_count() <= case.most_robust
    assert record.cost.forwards + record.cost.backwards <= case.most_passes
    assert not record.flags and not record.protocol.autoattack


@pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="emulated bf16 is too slow")
def test_fast_reaches_the_best_known_attack_on_a_rugged_model_in_bf16(shared):
    case = next(case for case in CASES if case.model == "fashion_mmr")
    record = case.run(precision="bf16")
    assert record.environment["precision"] == "bf16" and record.score.mask.bit_count() <= case.most_robust


def test_the_race_finds_l1_optima_to_which_no_path_from_the_image_leads(shared, monkeypatch):
    """APGD's restarts break these images of the model. From the image itself, steps leave half of their margin."""
    monkeypatch.chdir(ROOT)
    model, (x, y) = reference_models.load(SINGLE_STEP), reference_models.images(SINGLE_STEP, 500)
    result = evaluate(model, x[[196, 454] * 3], y[[196, 454] * 3], {"l1": 12}, attacks=["race"])
    assert (result.robust["l1"].view(3, 2).sum(0) <= 1).all()


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("attack", ["race", "apgd:steps=1,restarts=1"])
def test_the_nearest_class_may_rank_last_of_hundreds(attack, norm):
    model, radius = linear(300, (1, 6, 6)), RADII[norm] / 20
    x = 0.5 + 0.002 * seeded(lambda: torch.randn(12, 1, 6, 6))
    with torch.no_grad():
        steep = 40 * torch.eye(36)[3] if norm == "l1" else seeded(lambda: torch.randn(36)).sign()
        steep *= 12 / (radius * get_norm(norm).dual_size(steep[None]))
        model[1].bias[0] += 4
        model[1].weight[-1], model[1].bias[-1] = steep, -8 - steep.sum() / 2
    logits = model(x)
    x, y = x[logits.argmin(1) == 299], logits.argmax(1)[logits.argmin(1) == 299]
    best = get_norm(norm).vertex(x.flatten(1), model[1].weight[-1] - model[1].weight[y], radius)
    truth = model(best).argmax(1) == y
    assert not truth.all() and torch.equal(evaluate(model, x, y, {norm: radius}, attacks=[attack]).robust[norm], truth)


@pytest.mark.parametrize("spread", [0.02, 0.1, 0.2])
def test_the_nearest_of_a_thousand_classes_is_found_where_all_are_about_as_near(spread):
    """Neither the logits nor the estimated steepness give the order of these classes."""
    model = linear(1000, (1, 6, 6)).requires_grad_(False)
    weight, bias = model[1].weight, model[1].bias
    weight *= seeded(lambda: 3 * torch.rand(1000, 1)).exp()
    weight[0] = 0
    gaps = 1.5 * weight.norm(dim=1) * seeded(lambda: spread * torch.randn(1000)).exp()
    bias.copy_(-gaps - 0.5 * weight.sum(1))
    x = 0.5 + 0.1 * seeded(lambda: torch.randn(40, 1, 6, 6)).clamp(-2, 2)
    distances = (-model(x)[:, 1:] / weight[1:].abs().sum(1)).amin(1)
    radius = float(distances.quantile(0.5))
    y = torch.zeros(40, dtype=torch.long)
    assert torch.equal(evaluate(model, x, y, {"linf": radius}, attacks=["race"]).robust["linf"], distances > radius)


def test_classes_out_of_reach_cost_one_backward_pass_each():
    few, many = (evaluate(model, *labelled(model, 40), {"linf": 1e-4}).record for model in (linear(2), linear(10)))
    assert few.score.share == many.score.share == 1
    assert few.cost.forwards + few.cost.backwards <= 40 * 21
    assert many.cost.backwards - few.cost.backwards == 40 * 8
    assert many.cost.forwards - few.cost.forwards <= 40


def test_a_class_that_the_linear_forecast_misses_is_tried_when_the_model_is_far_from_linear():
    def model(x):
        a, b = (x.flatten(1)[:, :2] - 0.5).T
        return torch.stack([1 + 0 * a, 0.5 + 0.01 * a + 10 * a.relu() ** 2, 0.05 * b + 200 * b.relu() ** 2], 1)

    assert not evaluate(model, torch.full((1, 1, 2, 2), 0.5), [0], {"linf": 0.1}, attacks=["race"]).robust["linf"].any()
