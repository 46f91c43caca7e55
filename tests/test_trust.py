"""Models and attacks that would make a careless harness too optimistic."""

import pytest
import torch

from muonbench import Attack, assert_robust, evaluate
from muonbench.attacks.sentinel import Sentinel
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.reporting.leaderboard import boards
from tests.test_attacks import RADII
from tests.test_evaluate import run, suites
from tests.toys import Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")
MODEL = linear()
X, Y = labelled(MODEL, 20)


class Backward(torch.autograd.Function):
    """The identity, with its gradient multiplied by `factor`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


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
    assert "square" in [stage.attack for stage in result.record.outcomes[0].stages]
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


def test_saturated_probabilities_bring_a_warning():
    result = run(Wrapped(MODEL, after=lambda z: (1000 * z).softmax(1)), X, Y, threats={"linf": 0.06})
    assert "saturated" in result.record.flags and result.record.unreliable


def test_a_randomised_model_is_not_ranked():
    noisy = run(Wrapped(MODEL, lambda x: x + 0.01 * torch.randn_like(x)), X, Y, threats={"linf": 0.06}, name="noisy")
    plain = run(MODEL, X, Y, threats={"linf": 0.06}, name="plain")
    assert "randomised" in noisy.warnings[0]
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


def test_two_functions_are_not_taken_for_the_same_weights():
    def record(function):
        return evaluate(function, X, Y, {"linf": 0.06}).record

    weak, again, strong = record(lambda x: MODEL(x).roll(1, 1)), record(MODEL.forward), record(lambda x: MODEL(x))
    assert weak.model.weights_sha256 != strong.model.weights_sha256 == again.model.weights_sha256
    assert strong.robust_accuracy["union"] > weak.robust_accuracy["union"]
    assert_robust(strong, weak)


@pytest.mark.parametrize(
    "options",
    [
        {"suite": "fast"},
        {"attacks": ["pgd:steps=10", "square"]},
        {"attacks": ["pgd:steps=10"], "surrogates": [MODEL]},
    ],
)
def test_misleading_gradients_are_reported_as_masking(options):
    result = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"linf": 0.06}, **options)
    assert "masking" in result.record.flags and "masking" in result.warnings[0]
    assert result.robust["linf"].sum() <= exactly_robust(MODEL, X, Y, "linf", 0.06).sum() + 1


def test_misleading_gradients_are_reported_as_masking_in_l1():
    result = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"l1": RADII["l1"]})
    assert "masking" in result.record.flags


def test_a_lone_lead_warns_once_square_breaks_what_apgd_left(monkeypatch):
    monkeypatch.setattr(Sentinel, "run", lambda self, arena: arena.masked[:1].fill_(True))
    record = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"linf": 0.03}).record
    assert "1 of the 16" in record.notes[0] and record.flags == ["masking"] and "square broke" in record.warnings[0]


@pytest.mark.parametrize(
    ("samples", "leads", "falls", "warns"),
    [(20, 1, False, False), (20, 1, True, True), (20, 2, False, True), (4, 1, False, True)],
)
def test_any_lead_of_the_sentinel_escalates_and_only_a_lone_one_is_excused(samples, leads, falls, warns, monkeypatch):
    def lead(self, arena):
        arena.masked[:leads], arena.fooled[:leads] = True, falls

    escalated = []
    monkeypatch.setattr(Sentinel, "run", lead)
    monkeypatch.setattr(ThreatLedger, "top_up", lambda self, name, attack, among: escalated.append(name))
    record = evaluate(MODEL, X[:samples], Y[:samples], {"linf": 1e-4}).record
    assert escalated == ["apgd", "square", "reference-square"]
    assert record.unreliable == warns and "escalated" in (record.warnings if warns else record.notes)[0]


class Crashes(Attack):
    def run(self, arena):
        raise ZeroDivisionError("a bug")


class ProposesNaN(Attack):
    def run(self, arena):
        arena.submit(arena.rows, arena.x * torch.nan)


class LeavesTheBall(Attack):
    def run(self, arena):
        arena.submit(arena.rows, 3 - 5 * arena.x)


@pytest.mark.parametrize("attack", [Crashes(), ProposesNaN()])
def test_a_failed_attack_leaves_no_sample_robust(attack):
    result = evaluate(MODEL, X, Y, {"l2": 0.2}, attacks=[attack])
    assert result.robust_accuracy["union"] == 0 and not result.record.complete and result.warnings
    assert result.record.outcomes[0].fooled == 0


def test_nan_logits_under_attack_leave_no_sample_robust():
    def only_clean(x):
        return x + torch.where((x[:, None] == X).flatten(2).all(2).any(1), 0, torch.nan).view(-1, 1, 1, 1)

    result = run(Wrapped(MODEL, only_clean), X, Y, threats={"linf": 0.06})
    assert result.robust_accuracy["union"] == 0 and "errors" in result.record.flags


@pytest.mark.parametrize(("fault", "label"), [(torch.nan, 0), (torch.inf, 0), (torch.nan, 1)])
@pytest.mark.parametrize("attack", ["race", "apgd:steps=5", "cw-l2:steps=5", "autoattack", "reference-square"])
def test_broken_logits_near_one_sample_void_that_sample_alone(attack, fault, label):
    """The argmax of such logits is class 0, so an attack can take them for a right answer."""
    sound, radius = linear(shape=(1, 6, 6)), 0.05
    x, y = labelled(sound, 20, (1, 6, 6))
    safe = exactly_robust(sound, x, y, "l2", radius)
    pair = [int((safe & (y == each)).nonzero()[0]) for each in (2, label)]
    x, y, victim = x[pair], y[pair], 1

    def model(images):
        distance = (images - x[victim]).flatten(1).norm(dim=1, keepdim=True)
        near = (distance > 0.05 * radius) & (distance < 2 * radius)
        return sound(images) + torch.where(near & (torch.arange(5) == 0), fault, 0)

    record = evaluate(Wrapped(model), x, y, {"l2": radius}, attacks=[attack]).record
    assert record.outcomes[0].errored == 1 << victim and not record.complete
    assert any(attack in warning and "met NaN" in warning for warning in record.warnings)


def test_a_nan_is_not_forgotten_when_pyautoattack_then_crashes(monkeypatch):
    hole = (X[:1] + 0.003).clamp(0, 1)

    def model(images):
        return MODEL(images) + torch.where((images == hole).flatten(1).all(1, keepdim=True), torch.nan, 0)

    def query_and_crash(self, *_, **__):
        self.model(hole)
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr("pyautoattack.AutoAttack.run_standard_evaluation", query_and_crash)
    result = evaluate(Wrapped(model), X[:2], Y[:2], {"linf": 0.005}, attacks=["reference-square"])
    assert exactly_robust(MODEL, X, Y, "linf", 0.005)[0]
    assert not result.robust["linf"][0] and not result.record.complete


@pytest.mark.parametrize("norm", RADII)
def test_an_attack_cannot_win_from_outside_the_ball(norm):
    result = evaluate(MODEL, X, Y, {norm: RADII[norm]}, attacks=[LeavesTheBall()])
    assert result.robust[norm][exactly_robust(MODEL, X, Y, norm, RADII[norm])].all()
