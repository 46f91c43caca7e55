"""Randomised defences, those without gradients, and those that reject."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from pyautoattack import AutoAttack
from scipy.optimize import linprog

from benchmarks import reference_models
from muonbench import MuonbenchError, assert_robust, evaluate
from muonbench.reporting.leaderboard import boards
from tests.evaluation.helpers import MODEL, X, Y, run, suites
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")


def noisy(model, sigma):
    return Wrapped(model, lambda x: x + sigma * torch.randn_like(x))


def majority_is_right(model, x, y, votes=301):
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(1)
        return sum((model(x).argmax(1) == y).int() for _ in range(votes)) > votes / 2


@pytest.mark.parametrize("norm", RADII)
def test_noise_gives_a_linear_model_of_two_classes_no_robustness_and_takes_none(norm):
    """Its majority is the plain model's answer. Only samples at the very boundary may go either way."""
    model, radius = linear(2), RADII[norm]
    x, y = labelled(model, 60)
    x, y = (each[exactly_robust(model, x, y, "linf", 0.01)] for each in (x, y))
    result = evaluate(noisy(model, 0.08), x, y, {norm: radius}, attacks=["race"] * (norm != "linf"), eot=10)
    surely, perhaps = (exactly_robust(model, x, y, norm, share * radius) for share in (1.25, 0.8))
    assert result.clean_accuracy == 1 and not result.record.flags and surely.any() and not perhaps.all()
    assert result.robust[norm][surely].all() and not result.robust[norm][~perhaps].any()


def test_a_record_with_eot_is_ranked_beside_its_like_and_passes_the_gate():
    plain = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=["race"]).record
    records = [
        evaluate(noisy(MODEL, sigma), X, Y, {"linf": 0.06}, attacks=["race"], eot=4, name=str(sigma)).record
        for sigma in (0.01, 0.02)
    ]
    together, apart = boards([plain, *records])
    assert "EOT 4" in together.title and all(row.rank for row in together.rows) and len(apart.rows) == 1
    assert_robust(*records, max_drop=20, union=10)
    with pytest.raises(MuonbenchError, match="not comparable"):
        assert_robust(records[0], plain)


def test_eot_does_not_excuse_answers_that_depend_on_the_batch():
    model = noisy(Wrapped(MODEL, lambda x: x + x[-1:] - 0.5), 0.01)
    assert "randomised" in evaluate(model, X, Y, {"linf": 0.01}, attacks=["pgd:steps=1"], eot=2).record.flags


def test_eot_is_as_strong_as_pyautoattacks_rand_under_one_verdict_rule(shared):
    model = noisy(reference_models.load("cifar10_resnet2b").requires_grad_(False), 0.05)
    x, y = reference_models.images("cifar10_resnet2b", 12)
    ours = evaluate(model, x, y, {"linf": "4/255"}, attacks=["race"], eot=20)
    theirs = AutoAttack(model, norm="Linf", eps=4 / 255, version="rand", seed=0, device="cpu")
    clean = majority_is_right(model, x, y)
    robust = [
        majority_is_right(model, p, y) & clean
        for p in (ours.adversarial["linf"], theirs.run_standard_evaluation(x, y)[0])
    ]
    assert ours.robust["linf"].sum() <= robust[1].sum() and abs(robust[0].sum() - ours.robust["linf"].sum()) <= 1


def jpeg(x, quality=75):
    def compressed(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=quality)
        return np.array(Image.open(file))

    pixels = (255 * x).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.from_numpy(np.stack([compressed(image) for image in pixels])).permute(0, 3, 1, 2) / 255


def test_real_jpeg_compression_falls_to_the_gradients_of_the_bare_model(shared):
    bare, (x, y) = reference_models.load("cifar10_resnet2b"), reference_models.images("cifar10_resnet2b", 40)
    defended, threats = Wrapped(bare, jpeg), {"linf": "8/255"}
    result = evaluate(defended, x, y, threats, gradients_from=bare)
    transferred = defended(evaluate(bare, x, y, threats, attacks=["race"]).adversarial["linf"]).argmax(1) == y
    assert torch.equal(defended(result.adversarial["linf"]).argmax(1) == y, result.robust["linf"])
    assert result.robust["linf"].sum() < transferred.sum() and not result.record.flags


@suites
def test_a_twin_gives_the_gradients_and_the_model_the_verdicts(suite):
    def outside(x):
        return MODEL(torch.from_numpy(x.numpy()))

    twin = Wrapped(MODEL, after=lambda logits: logits + torch.arange(5))
    result = run(outside, X, Y, suite, {"linf": 0.06}, gradients_from=twin)
    assert torch.equal(result.robust["linf"], exactly_robust(MODEL, X, Y, "linf", 0.06)) and not result.record.flags
    assert "another model" in result.record.notes[0] and not result.record.protocol.autoattack


def test_a_twin_without_gradients_is_flagged():
    result = evaluate(MODEL, X, Y, {"linf": 0.06}, gradients_from=lambda x: MODEL(torch.from_numpy(x.numpy())))
    assert "gradients" in result.record.flags


def robust_with_reject(model, x, y, reject, norm, radius):
    """By linear programs: no wrong class can pass both the true class and the reject class."""
    weight, bias = (parameter.detach().double().numpy() for parameter in model[1].parameters())

    def best_lead(point, label, target):
        slopes, size = weight[target] - weight[[label, reject]], len(point)
        rows, limits = np.c_[-slopes, slopes, [1, 1]], slopes @ point + bias[target] - bias[[label, reject]]
        if norm == "l1":
            rows, limits = np.r_[rows, [[1] * 2 * size + [0]]], np.r_[limits, radius]
        bounds = [(0, min(room, radius)) for room in np.r_[1 - point, point]] + [(None, None)]
        return -linprog([0] * 2 * size + [-1], rows, limits, bounds=bounds).fun

    samples = zip(x.flatten(1).double().numpy(), y.tolist(), strict=True)
    return torch.tensor([all(best_lead(p, k, t) < 0 for t in set(range(len(bias))) - {k, reject}) for p, k in samples])


@suites
@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_a_reject_class_is_no_success_for_the_attack(norm, suite):
    model, reject, radius = linear(5), 2, 1.5 * RADII[norm]
    with torch.no_grad():
        model[1].bias[reject] += 0.5
    x, predicted = labelled(model, 60)
    y = torch.where(predicted == reject, torch.tensor([0, 1, 3, 4]).repeat(15), predicted)
    result = evaluate(model, x, y, {norm: radius}, suite, reject_class=reject)
    truth = robust_with_reject(model, x, y, reject, norm, radius) & (predicted != reject)
    assert result.clean_accuracy == int((predicted != reject).sum()) / 60 < 1
    assert truth.sum() > (exactly_robust(model, x, y, norm, radius) & (predicted != reject)).sum()
    assert torch.equal(result.robust[norm], truth) and not result.record.unreliable


def test_a_published_model_with_a_reject_logit(shared):
    """It rejects when no logit reaches a threshold. A threshold that is never reached must change nothing."""
    bare, (x, y) = reference_models.load("cifar10_resnet2b"), reference_models.images("cifar10_resnet2b", 48)
    plain, threats = evaluate(bare, x, y, {"linf": "4/255"}, attacks=["race"]), {"linf": "4/255"}
    for threshold in (-100.0, 2.5):
        model = Wrapped(bare, after=lambda z, limit=threshold: torch.nn.functional.pad(z, (0, 1), value=limit))
        result = evaluate(model, x, y, threats, reject_class=10)
        longer = evaluate(model, x, y, threats, attacks=["apgd:steps=30,targets=4"], reject_class=10)
        predicted, right = model(result.adversarial["linf"]).argmax(1), model(x).argmax(1) == y
        assert ((predicted != y) & (predicted != 10))[right & ~result.robust["linf"]].all()
        assert result.robust["linf"].sum() <= longer.robust["linf"].sum()
        assert threshold > 0 or torch.equal(result.robust["linf"], plain.robust["linf"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reject_class": 5}, "one of the model's 5 outputs"),
        ({"reject_class": int(Y[0])}, "is the label of some"),
        ({"eot": 0}, "eot"),
        ({"gradients_from": linear(3)}, "has 3 classes"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(options, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(MODEL, X, Y, {"linf": 0.06}, **options)


def test_the_flags_reach_the_record(toy_run, cli):
    flags = ["--eot", "2", "--gradients-from", toy_run.last, "--attack", "pgd:steps=2", "--norms", "linf", "--json"]
    protocol = json.loads(cli("attack", toy_run.best, *flags).stdout)["protocol"]
    assert protocol["eot"] == 2 and len(protocol["gradients_from"]) == 64
