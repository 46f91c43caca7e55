"""Attacks that crash, cheat or meet NaN never leave a sample robust, or fool one unfairly."""

import pytest
import torch

from muonbench import Attack, evaluate
from muonbench.errors import MuonbenchError
from tests.evaluation.helpers import MODEL, X, Y, run
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")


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


@pytest.mark.parametrize(
    "write",
    [
        lambda arena: arena.fooled.fill_(True),
        lambda arena: setattr(arena, "fooled", ~arena.fooled),
        lambda arena: arena.fooled.numpy().fill(True),
        lambda arena: setattr(arena.ledger, "fooled", ~arena.fooled),
        lambda arena: arena.fooled.fill_(True).fill_(False),
        lambda arena: arena.x.add_(0.5),
        lambda arena: arena.labels.zero_(),
    ],
)
def test_only_the_verifier_marks_a_sample(write):
    class Writes(Attack):
        def run(self, arena):
            write(arena)
            return arena.x

    with pytest.raises(MuonbenchError, match="Only the verifier"):
        evaluate(linear(), *labelled(linear()), {"linf": 0.01}, attacks=[Writes()])
