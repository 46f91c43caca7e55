"""The few-step adversary, on models whose worst points are known."""

import pytest
import torch
from torch import nn

from muonbench import MuonbenchError, load_model
from muonbench.arena.losses import cross_entropy
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import Runtime
from muonbench.training.adversaries.base import Request, Setting
from muonbench.training.adversaries.few_step import FewStep


def attack(model, x, y, threats, every_norm=False, **options):
    setting = Setting(model, None, parse_threats(threats), [], Runtime(torch.device("cpu")))
    return FewStep(setting, **options)(Request(x, y, [0, 1], cross_entropy, y, False, every_norm))


class TwoSlopes(nn.Module):
    """The margin of class 0 rests on all pixels alike, and that of class 1 mostly on pixel 5."""

    def __init__(self):
        super().__init__()
        self.slope, self.passes = torch.full((64,), 0.01).index_fill(0, torch.tensor(5), 1), []

    def forward(self, x):
        self.passes.append(len(x))
        return torch.stack([0.1 * x.flatten(1).sum(1), x.flatten(1) @ self.slope], 1)


def own_logit(logits, labels, extra):
    return -logits.gather(1, extra[:, None])[:, 0]


@pytest.mark.parametrize("l1_steps", [1, 2, 3])
def test_l1_gets_the_images_with_a_concentrated_gradient_and_only_they_take_more_passes(l1_steps):
    model, x, y = TwoSlopes(), torch.full((8, 1, 8, 8), 0.5), torch.tensor([0, 1, 0, 0, 0, 1, 0, 0])
    setting = Setting(model, None, parse_threats({"linf": 0.05, "l1": 0.1}), [], Runtime(torch.device("cpu")))
    adversary = FewStep(setting, shares=(3, 1), noise=0, l1_steps=l1_steps)
    found = adversary(Request(x, y, [0, 1], own_logit, y, False, False))
    change = (found.points[0] - x).flatten(1)
    torch.testing.assert_close(change[y == 0], torch.full((6, 64), -0.05))
    torch.testing.assert_close(change[y == 1], -0.2 * torch.eye(64)[[5, 5]])  # The best point at twice the radius.
    assert found.attacked.tolist() == [6, 2] and model.passes == [8] + [2] * (l1_steps - 1)


@pytest.mark.parametrize("dense", ["linf", "l2"])
def test_an_objective_can_have_each_image_in_both_norms(dense, toy_run, images):
    model, (x, y) = load_model(toy_run).train(), images
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    points = attack(model, x, y, {dense: 0.1, "l1": 1}, every_norm=True, noise=0).points
    in_dense, in_l1 = (points - x).flatten(2)
    assert 0 < in_dense.norm(torch.inf if dense == "linf" else 2, dim=1).max() <= 0.1001
    assert 1 < in_l1.norm(1, dim=1).max() <= 2.001 and 0 <= points.min() <= points.max() <= 1
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


@pytest.mark.parametrize("norms", [["linf"], ["l1"], ["linf", "l2"], ["linf", "l2", "l1"]])
def test_other_norms_are_refused(norms, images):
    with pytest.raises(MuonbenchError, match="needs --norms linf,l1 or l2,l1"):
        attack(TwoSlopes(), *images, dict.fromkeys(norms, 0.1))


def test_the_order_in_which_the_norms_are_typed_does_not_matter(train):
    first, second = (train(norms, adversary="few-step", norms=norms, epochs=1) for norms in ("linf,l1", "l1,linf"))
    assert first.metrics[0]["train_loss"] == second.metrics[0]["train_loss"]
