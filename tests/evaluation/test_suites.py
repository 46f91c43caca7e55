"""Which attacks a suite runs, and what it records of each."""

import pytest
import torch

from muonbench import Attack, Record, evaluate
from muonbench.attacks.apgd import APGD
from tests.evaluation.helpers import MODEL, X, Y, run
from tests.toys import RADII, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")


def test_a_reference_attack_that_cannot_run_is_recorded_and_replaced():
    model = linear()  # pyautoattack's L2 Square needs a side of at least 5 pixels.
    record = run(model, *labelled(model), "autoattack", {"l2": 0.2}).record
    assert [(s.attack, s.status) for s in record.outcomes[0].stages[-2:]] == [
        ("autoattack", "not run"),
        ("square", "ran"),
    ]
    assert not record.protocol.autoattack and "autoattack" not in record.outcomes[0].attacks
    assert "was not run" in record.warnings[0]


def test_full_scores_each_attack_alone_and_takes_the_worst_case():
    model = linear(5, (1, 6, 6))
    x, y = labelled(model, 12, (1, 6, 6))
    result = evaluate(model, x, y, RADII, "full", surrogates=[linear(5, (1, 6, 6), seed=1)])
    result.save("result.json")
    assert Record.load("result.json") == result.record and result.record.protocol.autoattack
    for norm, outcomes in result.record.headline.items():
        paper = set() if norm == "l1" else {"pgd", "cw", "transfer-pgd", "transfer-cw"}
        assert set(outcomes.attacks) == {"apgd", "autoattack"} | paper
        assert all(outcomes.survived & ~own == 0 for own in outcomes.attacks.values())
        assert sum(stage.new_breaks for stage in outcomes.stages) == outcomes.fooled.bit_count()
    assert result.record.headline["linf"].attacks["transfer-pgd"] != result.record.masks["linf"]


class Shift(Attack):
    """Moves every pixel by a share of the radius."""

    share: float = 1

    def run(self, arena):
        arena.submit(arena.rows, arena.x + self.share * arena.radius)


def private_shift(share):
    class Shift(Attack):
        def run(self, arena):
            arena.submit(arena.rows, arena.x + share * arena.radius)

    return Shift()


@pytest.mark.parametrize("make", [lambda share: Shift(share=share), private_shift], ids=["one class", "one name"])
def test_attacks_that_differ_all_run(make):
    def robust(*attacks):
        return evaluate(MODEL, X, Y, {"linf": 0.3}, attacks=attacks).robust["linf"]

    up, down = robust(make(1)), robust(make(-1))
    assert (up != down).any() and torch.equal(robust(make(1), make(-1), make(0)), up & down)


def test_an_instance_does_not_replace_the_suites_own_attack_and_equal_attacks_run_once():
    record = evaluate(MODEL, X, Y, {"linf": 0.06}, "apgd", attacks=[APGD(steps=1), "apgd:steps=1", APGD()]).record
    assert list(record.protocol.attacks) == ["apgd", "apgd:steps=1"]


@pytest.mark.parametrize("form", [lambda p: p, lambda p: p.view(-1, 1, 4, 4).numpy(), lambda p: (None, p)])
def test_the_points_that_a_plug_in_returns_are_verified(form):
    class Returns(Attack):
        def run(self, arena):
            return form(arena.x + arena.radius)

    returned, submitted = (evaluate(MODEL, X, Y, {"linf": 0.3}, attacks=[each]) for each in (Returns(), Shift()))
    assert returned.record.masks == submitted.record.masks and returned.robust_accuracy["linf"] < 1


@pytest.mark.parametrize(
    "work", [lambda arena: None, lambda arena: arena.clean_logits(), lambda arena: arena.x[:1], lambda arena: iter([])]
)
def test_a_plug_in_that_proposes_nothing_is_an_error(work):
    class Idle(Attack):
        def run(self, arena):
            return work(arena)

    result = evaluate(MODEL, X, Y, {"linf": 0.01}, "fast", attacks=[Idle()])
    assert result.robust_accuracy["union"] == 0 and not result.record.complete
    assert "proposed no point" in result.warnings[0]
