"""An attack that is added to a suite, as `full` adds several to `fast`, changes nothing of what the suite finds."""

import pytest
import torch

from muonbench import Attack, evaluate
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import labelled

pytestmark = pytest.mark.usefixtures("brief")
SHAPE = (3, 8, 8)
NETWORK = convnet().eval()
IMAGES, LABELS = labelled(NETWORK, 16, SHAPE)
THREATS = {"linf": [0.005, 0.02], "patch": 1}


def work(stage):
    return stage.name, stage.attacked, stage.broken, stage.forwards, stage.backwards


@pytest.mark.parametrize(
    "more",
    [{"suite": "full"}, {"suite": "fast", "attacks": ["admitted-pgd:steps=3"]}, {"surrogates": [NETWORK]}],
    ids=["full", "attack", "surrogate"],
)
def test_the_suite_does_the_same_work_first(more):
    fast, longer = (evaluate(NETWORK, IMAGES, LABELS, THREATS, curve=True, **how).record for how in ({}, more))
    for first, second in zip(fast.outcomes, longer.outcomes, strict=True):
        assert [work(stage) for stage in second.stages[: len(first.stages)]] == [work(stage) for stage in first.stages]
        assert not second.survived & ~first.survived
        assert all(near <= far for near, far in zip(second.distance or [], first.distance or [], strict=True))
    assert len(longer.outcomes[0].stages) > len(fast.outcomes[0].stages)


class StaysPut(Attack):
    def run(self, arena):
        arena.submit(arena.rows, arena.x)


def test_what_an_added_attack_breaks_at_a_smaller_radius_is_broken_at_the_larger_and_counted_once():
    """The first attack breaks images only at the larger radius, and the transfer breaks some of the same before it."""

    class OnlyFar(Attack):
        def run(self, arena):
            arena.submit(arena.rows, arena.x + arena.radius * (arena.radius > 0.1))

    result = evaluate(MODEL, X, Y, {"linf": [0.06, 0.3]}, attacks=[OnlyFar()], surrogates=[MODEL])
    small, large = result.record.outcomes
    assert small.fooled & ~large.attacks["onlyfar"] and not small.fooled & ~large.fooled
    assert sum(stage.new_breaks for stage in small.stages) == small.fooled.bit_count()
    assert sum(stage.new_breaks for stage in small.stages + large.stages) == large.fooled.bit_count()


def test_an_image_that_only_an_added_attack_breaks_gets_its_nearest_counterexample():
    transferred = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=[StaysPut()], surrogates=[MODEL], curve=True)
    direct = evaluate(MODEL, X, Y, {"linf": 0.06}, curve=True)
    found, exact = (torch.tensor(each.record.outcomes[0].distance) for each in (transferred, direct))
    assert found.isfinite().any() and torch.allclose(found[found.isfinite()], exact[found.isfinite()], atol=1e-3)
