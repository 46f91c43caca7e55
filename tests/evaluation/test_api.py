"""`muonbench.evaluate` on the inputs that people really give it."""

import contextlib
import copy

import numpy as np
import pytest
import torch

from muonbench import MuonbenchError, evaluate
from tests.evaluation.helpers import assert_counterexamples, convnet, run, suites
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")


def test_classes_are_ranked_only_for_samples_that_withstand_the_likeliest():
    model = linear(1000, (1, 6, 6))
    result = run(model, *labelled(model, 10, (1, 6, 6), seed=1), threats={"linf": 0.3})
    assert result.robust_accuracy["union"] == 0 and result.record.cost.backwards <= 3 * 10


@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_ranked_classes_reach_the_exact_optimum(norm):
    model, radius = linear(16, (1, 6, 6)), RADII[norm] / 2
    x, y = labelled(model, 16, (1, 6, 6), seed=1)
    truth = exactly_robust(model, x, y, norm, radius)
    assert 0 < truth.sum() < 16 and torch.equal(run(model, x, y, threats={norm: radius}).robust[norm], truth)


@suites
@pytest.mark.parametrize("classes", [2, 3, 4, 9, 1000])
def test_any_number_of_classes(classes, suite):
    model = linear(classes, (1, 6, 6))
    x, y = labelled(model, 10, (1, 6, 6))
    threats = {norm: radius / 4 for norm, radius in RADII.items()} if classes == 1000 else RADII
    result = run(model, x, y, suite, threats)
    assert result.record.complete and result.record.data.classes == classes
    assert_counterexamples(model, x, y, result, threats)
    if classes < 1000:
        assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))
    assert any("margin loss" in note for note in result.record.notes) == (classes < 4 and suite != "fast")
    assert result.record.protocol.autoattack == (suite == "autoattack" and classes >= 4)


@suites
@pytest.mark.parametrize("shape", [(3, 32, 24), (1, 6, 6)])
def test_any_image_shape(shape, suite):
    model = linear(4, shape)
    x, y = labelled(model, 6, shape)
    threats = RADII | {"linf": 0.01}
    result = run(model, x, y, suite, threats)
    assert result.record.complete
    assert_counterexamples(model, x, y, result, threats)


@suites
@pytest.mark.parametrize(
    "form", ["channels-last", "float64", "int32", "numpy", "no_grad", "inference_mode", "function"]
)
def test_the_form_of_the_input_changes_nothing(form, suite):
    model, shape = linear(4, (3, 6, 6)), (3, 6, 6)
    x, y = labelled(model, 10, shape)
    threats = {"l2": 0.2}
    plain = run(model, x, y, suite, threats).robust["union"]
    with getattr(torch, form)() if form in ("no_grad", "inference_mode") else contextlib.nullcontext():
        arguments = {
            "channels-last": (model, x.to(memory_format=torch.channels_last), y),
            "float64": (copy.deepcopy(model).double(), x.double(), y),
            "int32": (model, x, y.int()),
            "numpy": (model, x.numpy(), y.numpy()),
            "function": (lambda images: model(images), x, y),
        }.get(form, (copy.deepcopy(model), x.clone(), y.clone()))
        result = run(*arguments, suite, threats)
    assert torch.equal(result.robust["union"], plain) and 0 < plain.sum() < 10
    assert result.warnings == []


@suites
def test_one_sample_one_survivor_and_none(suite):
    model = linear()
    x, y = labelled(model, 40)
    truth = exactly_robust(model, x, y, "linf", RADII["linf"])
    one = torch.cat([truth.nonzero()[:1, 0], (~truth).nonzero()[:4, 0]])
    assert run(model, x[one[:1]], y[one[:1]], suite).robust["linf"].tolist() == [True]
    assert run(model, x[one], y[one], suite, batch_size=3).robust["linf"].tolist() == [True] + [False] * 4
    wrong = run(model, x, (y + 1) % 5, suite)
    assert wrong.clean_accuracy == wrong.robust_accuracy["union"] == 0 and wrong.record.complete
    assert "normalisation" in wrong.warnings[0] and "label order" in wrong.warnings[0]


@suites
def test_radius_zero_is_clean_accuracy(suite):
    model = linear()
    x, y = labelled(model)
    y[:6] = (y[:6] + 1) % 5
    result = run(model, x, y, suite, dict.fromkeys(RADII, 0))
    assert set(result.robust_accuracy.values()) == {result.clean_accuracy} == {0.75}


@pytest.mark.parametrize("attack", ["race", "apgd:steps=10,restarts=1", "pgd:steps=5", "square:queries=15"])
def test_batch_size_changes_no_verdict(attack):
    model = convnet().eval()
    x, y = labelled(model, 15, (3, 8, 8))
    threats = {"linf": 0.015, "l2": 0.15, "l1": 0.7}
    results = [evaluate(model, x, y, threats, attacks=[attack], batch_size=size) for size in (1, 7, 64)]
    assert results[0].record.masks == results[1].record.masks == results[2].record.masks
    assert 0 < results[0].robust_accuracy["union"] < 1


def test_union_is_a_per_sample_and():
    model = linear(5)
    x, y = labelled(model, 300)
    result = run(model, x, y, threats={"linf": 0.06, "l1": 0.45})
    assert torch.equal(result.robust["union"], result.robust["linf"] & result.robust["l1"])
    assert result.robust_accuracy["union"] < min(result.robust_accuracy["linf"], result.robust_accuracy["l1"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: {"x": (x - 0.5) / 0.25}, "leave normalisation to the model"),
        (lambda x, y: {"x": x * 255}, "divide them by 255"),
        (lambda x, y: {"x": (x * 255).byte()}, "divide them by 255"),
        (lambda x, y: {"x": x / x}, "NaN"),
        (lambda x, y: {"x": x[:, 0]}, "samples, channels, height, width"),
        (lambda x, y: {"x": x[..., :3]}, "cannot take images of shape"),
        (lambda x, y: {"y": y + 5}, "out of range"),
        (lambda x, y: {"y": y - 5}, "out of range"),
        (lambda x, y: {"y": y[1:]}, "one class index for each"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "no samples"),
        (lambda x, y: {"threats": {"l2": -0.5}}, "negative"),
        (lambda x, y: {"threats": {"linf": 8}}, "did you mean 8/255?"),
        (lambda x, y: {"threats": {}}, "no threat"),
        (lambda x, y: {"threats": {"l3": 1}}, "unknown norm"),
        (lambda x, y: {"suite": "autoatack"}, "Did you mean 'autoattack'"),
        (lambda x, y: {"attacks": ["pgd:step=3"]}, "Did you mean 'steps'"),
        (lambda x, y: {"attacks": ["transfer"]}, "needs a --surrogate"),
        (lambda x, y: {"attacks": ["cw-l2"]}, "works in linf"),
        (lambda x, y: {"batch_size": 0}, "batch size"),
        (lambda x, y: {"model": Wrapped(linear(), after=lambda z: z * torch.nan)}, "NaN or infinite logits"),
        (lambda x, y: {"model": Wrapped(linear(), after=lambda z: (z, z))}, "not a tuple"),
    ],
)
def test_bad_input_is_refused(change, cause):
    model = linear()
    x, y = labelled(model)
    with pytest.raises(MuonbenchError) as refusal:
        evaluate(**{"model": model, "x": x, "y": y, "threats": RADII} | change(x, y))
    assert cause in str(refusal.value)


@suites
def test_a_model_in_train_mode_is_attacked_in_eval_mode_and_left_as_it_was(suite):
    model = convnet()
    twin = copy.deepcopy(model).eval()
    x, y = labelled(twin, 8, (3, 8, 8))
    model[0].bias.requires_grad_(False)
    model[3].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    given, rng, threats = x.clone(), torch.get_rng_state(), {"linf": 0.015}
    result = run(model, x, y, suite, threats)
    assert torch.equal(torch.get_rng_state(), rng) and torch.equal(x, given)
    assert [layer.training for layer in model] == [True, True, True, False, True, True]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True, True, True]
    assert model[0].weight.grad.eq(1).all() and all(p.grad is None for p in list(model.parameters())[1:])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert result.clean_accuracy == 1 and result.warnings == []
    assert_counterexamples(twin, x, y, result, threats)


def test_a_model_that_normalises_in_place_gets_the_same_verdicts():
    model = linear()
    x, y = labelled(model)
    in_place = Wrapped(Wrapped(model, lambda x: x + 0.5), lambda x: x.sub_(0.5))
    assert run(in_place, x, y).record.masks == run(model, x, y).record.masks


@suites
def test_the_batch_halves_when_memory_runs_out(suite):
    def small(x):
        if len(x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    model = linear()
    x, y = labelled(model, 12)
    result = run(Wrapped(model, small), x, y, suite, {"linf": RADII["linf"]})
    assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))
    assert result.warnings == []


def test_several_radii_give_a_curve_and_reuse_the_breaks():
    model = linear()
    x, y = labelled(model, 40)
    result = run(model, x, y, threats={"linf": [0.1, 0.02, 0.06]})
    counts = [int(exactly_robust(model, x, y, "linf", radius).sum()) for radius in (0.02, 0.06, 0.1)]
    assert [entry.survived.bit_count() for entry in result.record.outcomes] == counts
    assert [entry.stages[0].attacked for entry in result.record.outcomes] == [40, *counts[:2]]
    assert_counterexamples(model, x, y, result, {"linf": 0.1})


@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.flip(np.flip(x.numpy(), 3).copy(), 3),
        lambda x: np.broadcast_to(x.numpy(), x.shape),
        lambda x: x.numpy().astype(">f4"),
        lambda x: torch.where(x == 0, -3e-8, torch.where(x == 1, 1 + 2e-7, x)),
    ],
    ids=["reversed", "read-only", "big-endian", "rounding"],
)
def test_any_view_and_any_rounding_error_gives_the_same_record(view):
    model = linear()
    x, y = labelled(model)
    plain, result = (evaluate(model, each, y, {"linf": 0.06}, attacks=["race"]).record for each in (x, view(x)))
    assert (result.masks, result.data.sha256) == (plain.masks, plain.data.sha256)
