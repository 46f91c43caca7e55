"""Units that are off at the image: how they are measured, and that the race finds what they hide."""

import pytest
import torch

from muonbench import evaluate
from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import AttackedModel
from muonbench.attacks.dormancy import UNKNOWN, dormancy, softness_factor
from muonbench.formats.threat import Threat
from muonbench.runtime.device import Runtime
from tests.toys import SPELLINGS_OF_RELU

IMAGES = torch.full((20, 1, 4, 4), 0.5)
IMAGES[:, 0, 0, 0] = torch.linspace(0.3, 0.7, 20)
LABELS = torch.zeros(20, dtype=torch.long)


def network(hidden_weight, activation=torch.relu):
    """Class 1 is the likeliest mistake, and is out of reach. Class 2 looks further, but units that are off feed it."""

    def model(x):
        flat = x.flatten(1)
        hidden = activation(torch.cat([flat[:, 2:] - 0.595, flat[:, :2] + 1], 1))
        true = hidden[:, -2] - 0.5
        return torch.stack([true, 0.4 * hidden[:, -1] - 0.2, hidden_weight * hidden[:, :-2].sum(1) + 0.25], 1)

    return model


def arena_of(model, norm="linf", radius=0.1):
    attacked = AttackedModel(model, (1, 4, 4), Runtime(torch.device("cpu")), 16)
    return Arena(attacked, Threat.parse(norm, radius), torch.arange(20), IMAGES, LABELS, 0)


def measured(model, radius=0.1):
    arena = arena_of(model, radius=radius)
    return dormancy(arena, arena.rows)


def test_dormancy_grows_with_the_weight_of_the_units_that_are_off():
    assert (measured(network(0)) < 0.1).all()
    assert (measured(network(0.3)) > measured(network(0.1))).all()
    assert (measured(network(8)) > 1).all()


def test_a_ball_too_small_to_switch_them_on_sees_no_dormancy():
    assert (measured(network(8), radius=1e-4) < 0.1).all()


def test_a_network_without_relus_is_not_taken_for_smooth():
    assert (measured(network(8, torch.tanh)) == UNKNOWN).all()


def test_softness_follows_the_size_of_a_pixels_change_in_any_norm():
    in_linf = arena_of(network(0), "linf", 0.001)
    in_l2 = arena_of(network(0), "l2", 0.004)
    assert softness_factor(in_linf, 0.001) == pytest.approx(softness_factor(in_l2, 0.004), rel=0.01)
    assert softness_factor(in_linf, torch.tensor([[0.001], [1.0]]))[:, 0].tolist() == pytest.approx([0.1275, 1], 0.01)


@pytest.mark.parametrize("spelling", SPELLINGS_OF_RELU)
def test_the_race_wakes_a_class_that_looks_out_of_reach(spelling):
    model = network(9, SPELLINGS_OF_RELU[spelling])
    worst = IMAGES + 0.1 * torch.tensor([-1.0] + [1.0] * 15).view(1, 1, 4, 4)
    truth = model(worst).argmax(1) == LABELS
    assert 0 < truth.sum() < 20

    def survivors(attack):
        return evaluate(model, IMAGES, LABELS, {"linf": 0.1}, attacks=[attack], precision="fp32").robust["linf"]

    assert torch.equal(survivors("race"), truth)
    assert survivors("race:waking=0,wariness=0").sum() > truth.sum()
