"""The attacks against independent truth: exact optima, and pyautoattack."""

import json

import pytest
import torch
from pyautoattack import AutoAttack

from benchmarks import reference_models
from muonbench import evaluate, load_model
from muonbench.data.npz import read_npz
from muonbench.norms.base import get_norm
from tests.toys import RADII, THREATS, exactly_robust, labelled, linear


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


@pytest.mark.parametrize(
    ("row", "count"),
    [
        pytest.param(0, 500, id="resnet2b-linf"),
        pytest.param(1, 200, id="resnet2b-l1"),
        pytest.param(2, 200, id="resnet4b-linf"),
        pytest.param(3, 60, id="mnist_fgsm-part"),  # Its escalation runs Square on every survivor.
        pytest.param(3, 200, id="mnist_fgsm", marks=pytest.mark.slow),
    ],
)
def test_fast_is_within_a_fifth_of_a_point_of_autoattack(row, count, shared):
    reference = json.loads((shared / "models" / "autoattack.json").read_text())[row]
    name, norm = reference["model"], reference["norm"]
    result = evaluate(reference_models.load(name), *reference_models.images(name, count), {norm: reference["eps"]})
    assert result.robust_accuracy[norm] <= sum(map(int, reference["robust_mask"][:count])) / count + 0.002
    assert result.record.flags == (["masking"] if name == "mnist_fgsm" else [])
    assert not result.record.protocol.autoattack
