"""Models whose outputs or gradients would make a careless harness too optimistic."""

import pytest
import torch

from muonbench import evaluate
from muonbench.reporting.leaderboard import boards
from tests.evaluation.helpers import MODEL, Backward, X, Y, run, suites
from tests.toys import RADII, Wrapped, exactly_robust

pytestmark = pytest.mark.usefixtures("brief")


BLOCKERS = {
    "rounded": lambda x: (x * 4096).round() / 4096,
    "detached": lambda x: x.detach(),
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "zero": lambda x: Backward.apply(x, 0.0),
    "nan": lambda x: Backward.apply(x, torch.nan),
}


@suites
@pytest.mark.parametrize("blocker", BLOCKERS)
def test_useless_gradients_bring_a_warning_and_gradient_free_search(blocker, suite):
    result = run(Wrapped(MODEL, BLOCKERS[blocker]), X, Y, suite, {"linf": RADII["linf"]})
    assert "gradients" in result.record.flags and result.record.unreliable
    assert "finite-differences" in [stage.attack for stage in result.record.outcomes[0].stages]
    assert result.adversarial["linf"].isfinite().all()
    assert torch.equal(result.robust["linf"], exactly_robust(MODEL, X, Y, "linf", RADII["linf"]))


@pytest.mark.parametrize("norm", ["l2", "l1"])
@suites
def test_nan_gradients_make_no_nan_counterexample(norm, suite):
    result = run(Wrapped(MODEL, BLOCKERS["nan"]), X, Y, suite, {norm: RADII[norm]})
    truth = exactly_robust(MODEL, X, Y, norm, RADII[norm])
    assert result.adversarial[norm].isfinite().all() and result.robust[norm][truth].all()
    assert (~result.robust[norm]).sum() >= 0.6 * (~truth).sum()


def test_gradients_that_fail_only_on_later_samples_are_noticed():
    x = X.clone()
    x[:, 0, 0, 0] = (torch.arange(20) >= 16).float()
    y = MODEL(x).argmax(1)
    model = Wrapped(MODEL, lambda images: Backward.apply(images, (images[:, :1, :1, :1] < 0.5).float()))
    result = run(model, x, y, threats={"linf": 0.02})
    assert "gradients" in result.record.flags
    assert torch.equal(result.robust["linf"], exactly_robust(MODEL, x, y, "linf", 0.02))


@suites
@pytest.mark.parametrize("after", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: 1000 * z])
def test_rescaled_outputs_are_no_more_robust(after, suite):
    plain, result = run(MODEL, X, Y, suite), run(Wrapped(MODEL, after=after), X, Y, suite)
    assert all(mask & ~plain.record.masks[name] == 0 for name, mask in result.record.masks.items())


@pytest.mark.parametrize("shift", [0, -40])
def test_outputs_that_are_all_positive_get_the_figure_of_their_logarithms(shift):
    plain, result = (run(model, X, Y) for model in (MODEL, Wrapped(MODEL, after=lambda z: (3 * z + shift).exp())))
    assert result.record.masks == plain.record.masks and not result.record.flags
    assert "logarithms" in result.record.notes[0]


@pytest.mark.parametrize("after", [lambda z: z + 100, torch.relu])
def test_logits_that_only_happen_to_be_positive_stay_as_they_are(after):
    result = evaluate(Wrapped(MODEL, after=after), X, Y, {"linf": 0.01}, attacks=["pgd:steps=1"])
    assert not any("logarithms" in note for note in result.record.notes)


def test_saturated_probabilities_bring_a_warning():
    result = run(Wrapped(MODEL, after=lambda z: (1000 * z).softmax(1)), X, Y, threats={"linf": 0.06})
    assert "saturated" in result.record.flags and result.record.unreliable


def test_a_randomised_model_is_not_ranked():
    noisy = run(Wrapped(MODEL, lambda x: x + 0.01 * torch.randn_like(x)), X, Y, threats={"linf": 0.06}, name="noisy")
    plain = run(MODEL, X, Y, threats={"linf": 0.06}, name="plain")
    assert "randomised" in noisy.warnings[0] and "--eot" in noisy.warnings[0]
    (board,) = boards([noisy.record, plain.record])
    assert [(row.name, row.rank) for row in board.rows] == [("plain", 1), ("noisy", None)]


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("training", [True, False])
def test_a_function_that_hides_batchnorm_in_train_mode_is_unreliable(training, batch_size):
    network = torch.nn.Sequential(torch.nn.BatchNorm2d(1), MODEL).train(training)
    result = evaluate(lambda x: network(x), X, Y, {"linf": 0.01}, attacks=["pgd:steps=2"], batch_size=batch_size)
    # One image at a time, it is a model like any other.
    assert ("randomised" in result.record.flags) == (training and batch_size > 1)
    assert any("train mode" in warning for warning in result.warnings) == (training and batch_size > 1)


def masked(model, value):
    return lambda x: torch.nn.functional.pad(model(x), (0, 2), value=value)


LOW = [-50, -1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf]


@suites
@pytest.mark.parametrize("value", LOW)
def test_masked_classes_change_nothing(value, suite):
    plain, result = (run(model, X, Y, suite, {"linf": 0.06}).record for model in (MODEL, masked(MODEL, value)))
    assert result.masks == plain.masks and not result.flags


@pytest.mark.parametrize("value", [None, *LOW])
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + 0.01 * torch.randn_like(x),
        lambda x: x - x.mean(0) + 0.5,
        lambda x: x + 0.02 * (torch.arange(len(x)) % 2).view(-1, 1, 1, 1),
        lambda x: x * (torch.arange(len(x)) < 100).view(-1, 1, 1, 1),
    ],
    ids=["noise", "batch mean", "odd places", "late places"],
)
def test_answers_that_do_not_repeat_are_flagged_beside_masked_classes_too(fault, value):
    model = Wrapped(MODEL, fault) if value is None else masked(Wrapped(MODEL, fault), value)
    assert "randomised" in evaluate(model, X, Y, {"linf": 0.01}, attacks=["pgd:steps=1"]).record.flags
