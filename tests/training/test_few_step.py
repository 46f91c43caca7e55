"""The few-step adversary, on models whose worst points are known."""

import pytest
import torch

from muonbench import load_model
from muonbench.arena.losses import cross_entropy
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import Runtime
from muonbench.training.adversaries.base import Request, Setting
from muonbench.training.adversaries.few_step import FewStep
from muonbench.training.adversaries.single_step import SingleStep
from tests.toys import labelled, linear, seeded

THREATS = {"linf": 0.05, "l2": 0.1, "l1": 0.1}


def attack(model, x, y, kind=FewStep, every_norm=False, **options):
    setting = Setting(model, None, parse_threats(THREATS), [], Runtime(torch.device("cpu")))
    return seeded(lambda: kind(setting, **options)(Request(x, y, [0, 1, 2], cross_entropy, y, False, every_norm)))


@pytest.mark.parametrize("l1_steps", [1, 2, 3])
def test_only_the_l1_share_takes_more_steps(l1_steps):
    model, passes = linear(), []
    x, y = labelled(model, 12)
    single = attack(model, x, y, SingleStep).points[0]
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    few = attack(model, x, y, l1_steps=l1_steps).points[0]
    assert passes == [12] + [4] * (l1_steps - 1)
    assert torch.equal(few[:8], single[:8]) and torch.equal(few[8:], single[8:]) == (l1_steps == 1)


def test_the_steps_climb_to_a_linear_models_optimum_at_twice_the_radius():
    model = linear(2)
    x, y = 0.3 + 0.4 * labelled(model, 6)[0], torch.zeros(6, dtype=torch.long)
    slope = (model[1].weight[1] - model[1].weight[0]).detach()
    one, two, many = (
        (attack(model, x, y, every_norm=True, l1_steps=steps).points[2] - x).flatten(1) @ slope for steps in (1, 2, 400)
    )
    assert (one < two).all() and (two < many).all()
    assert many.tolist() == pytest.approx([0.2 * float(slope.abs().max())] * 6, rel=2e-3)


def test_the_further_steps_leave_batchnorm_alone(toy_run, images):
    model = load_model(toy_run).train()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    attack(model, *images)
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)
