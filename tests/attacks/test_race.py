"""Where the race puts its effort, and when it reports gradient masking."""

import pytest
import torch

from muonbench import evaluate
from muonbench.attacks.fast.schedule import Schedule
from tests.evaluation.helpers import MODEL, Backward, X, Y
from tests.toys import RADII, Wrapped, exactly_robust

REVERSED = Wrapped(MODEL, lambda x: Backward.apply(x, -1.0))


@pytest.mark.parametrize(
    "options",
    [{"suite": "fast"}, {"attacks": ["pgd:steps=10", "square"]}, {"attacks": ["pgd:steps=10"], "surrogates": [MODEL]}],
)
def test_misleading_gradients_are_reported_as_masking(options, brief):
    result = evaluate(REVERSED, X, Y, {"linf": 0.06}, **options)
    assert result.record.flags == ["masking"] and all("--gradients-from" in each for each in result.warnings)
    assert result.robust["linf"].sum() <= exactly_robust(MODEL, X, Y, "linf", 0.06).sum() + 1


def test_misleading_gradients_are_reported_as_masking_in_l1(brief):
    assert "masking" in evaluate(REVERSED, X, Y, {"l1": RADII["l1"]}).record.flags


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_smooth_model_gets_only_the_race(norm, precision):
    record = evaluate(MODEL, X, Y, {norm: RADII[norm]}, precision=precision).record
    assert [stage.attack for stage in record.outcomes[0].stages] == ["race"]
    assert record.tested_for_masking and not record.notes


def test_the_record_holds_the_schedule_and_any_change_to_it():
    protocol = evaluate(MODEL, X, Y, {"linf": 0.01}, "fast", attacks=["race:doubt=2"]).record.protocol
    assert Schedule(**protocol.search) == Schedule() and len(protocol.search) == len(Schedule.model_fields)
    assert [options.get("doubt") for options in protocol.attacks.values()] == [None, 2]


def hidden_units(x):
    """Each pixel has a unit that is off at the image, so no gradient shows that it can outweigh the margin."""
    flat = x.flatten(1)
    lead = 0.2 + flat[:, 0] + 0.01 * flat[:, 1:].sum(1) - 8 * (flat[:, 1:] - 0.595).relu().sum(1)
    return torch.stack([lead, 0 * lead], 1)


def test_what_no_gradient_at_the_image_shows_is_found_and_flagged():
    x = torch.full((60, 1, 4, 4), 0.5)
    x[:, 0, 0, 0] = torch.linspace(0, 0.6, 60)
    y = torch.zeros(60, dtype=torch.long)
    worst = x + 0.1 * torch.tensor([-1.0] + [1.0] * 15).view(1, 1, 4, 4)
    truth = hidden_units(worst.clamp(0, 1)).argmax(1) == y
    fast = evaluate(hidden_units, x, y, {"linf": 0.1})
    assert torch.equal(fast.robust["linf"], truth)
    assert fast.record.flags == ["masking"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_may_be_linear_around_its_closest_survivors_and_not_around_the_others(precision):
    def model(x):
        flat = x.flatten(1)
        hidden = 8 * (flat[:, 2:] - 0.595).relu().sum(1) * (flat[:, 1] > 0.5)
        lead = flat[:, 0] + 0.01 * flat[:, 2:].sum(1) - 0.2 - hidden
        return torch.stack([lead, 0 * lead], 1)

    x, y = torch.full((40, 1, 4, 4), 0.5), torch.zeros(40, dtype=torch.long)
    x[:, 0, 0, 0], x[:, 0, 0, 1] = torch.linspace(0.26, 0.5, 40), torch.arange(40) >= 8
    worst = x + 0.1 * torch.tensor([-1.0] + [1.0] * 15).view(1, 1, 4, 4)
    assert (model(worst.clamp(0, 1)).argmax(1) == y).tolist() == [True] * 8 + [False] * 32
    assert (
        evaluate(model, x, y, {"linf": 0.1}, precision=precision).robust["linf"].tolist() == [True] * 8 + [False] * 32
    )
