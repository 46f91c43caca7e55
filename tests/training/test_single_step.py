"""The single-step adversary and its collapse guard."""

import pytest
import torch

from muonbench import load_model
from muonbench.arena.losses import cross_entropy
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import Runtime
from muonbench.training.adversaries.base import Request, Setting
from muonbench.training.adversaries.single_step import SingleStep
from muonbench.training.learner import Learner
from muonbench.training.loop import Loop
from tests.toys import labelled, linear

CPU = Runtime(torch.device("cpu"))


def attack(model, x, y, threats, **options):
    setting = Setting(model, None, parse_threats(threats), [], CPU)
    return SingleStep(setting, **options)(Request(x, y, [], cross_entropy, y, False, False))


def test_each_norm_takes_its_share_and_its_published_step():
    model = linear(2)
    x, y = 0.3 + 0.4 * labelled(model, 40)[0], torch.zeros(40, dtype=torch.long)
    slope, threats = (model[1].weight[1] - model[1].weight[0]).detach(), {"linf": 0.05, "l2": 0.1, "l1": 0.04}
    found = attack(model, x, y, threats, shares=[2, 1, 1], noise=0)
    change = (found.points[0] - x).flatten(1)
    assert found.attacked.tolist() == [20, 10, 10]
    torch.testing.assert_close(change[:20], 0.05 * slope.sign().expand(20, -1))
    torch.testing.assert_close(change[20:30], 0.1 * (slope / slope.norm()).expand(10, -1))
    assert change[30:].abs().sum(1).tolist() == pytest.approx([0.08] * 10, abs=1e-5)
    noisy = (attack(model, x, y, {"linf": 0.05}).points[0] - x).flatten(1) - 0.05 * slope.sign()
    assert 0.095 < noisy.abs().max() <= 0.1001


def test_the_attack_leaves_batchnorm_alone(toy_run, images):
    model = load_model(toy_run).train()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    attack(model, *images, {"linf": 0.1, "l1": 1})
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


def test_a_collapse_goes_back_to_the_best_weights_for_an_epoch_of_apgd(train, monkeypatch, caplog):
    scores, starts, step = iter([0.5, 0.9, 0.1, 0.85, 0.8]), [], Learner.step

    def spied(self, number, *rest):
        starts.extend([(self.attack.splits_batches, self.model.network[0].weight.clone())] * (number % 2 == 0))
        return step(self, number, *rest)

    monkeypatch.setattr(Learner, "step", spied)
    monkeypatch.setattr(Loop, "_validate", lambda *_: {"val_clean": 1.0, "val_union": next(scores)})
    run = train("run", adversary="single-step", epochs=5, train_samples=64)
    assert [row["collapsed"] for row in run.metrics] == [0, 0, 1, 0, 0] and "collapsed since epoch 2" in caplog.text
    assert [single for single, _ in starts] == [True, True, True, False, True]
    assert torch.equal(starts[3][1], starts[2][1]) and torch.equal(starts[3][1], load_model(run).network[0].weight)


def test_after_a_collapse_apgd_stays_until_the_next_validation(train, monkeypatch):
    scores, restarts = iter([0.9, 0.1, 0.85, 0.8]), []
    monkeypatch.setattr(Loop, "_validate", lambda *_: {"val_clean": 1.0, "val_union": next(scores)})
    monkeypatch.setattr(Learner, "restart_from", lambda self, weights: restarts.append(weights))
    rows = train("run", adversary="single-step", epochs=7, val_every=2, train_samples=64, norms="linf").metrics
    assert [row["epoch"] for row in rows if row["train_error_linf"] is not None] == [5, 6] and len(restarts) == 1


def test_without_the_guard_a_run_keeps_its_single_steps(train, monkeypatch):
    scores = iter([0.9, 0.1, 0.2])
    monkeypatch.setattr(Loop, "_validate", lambda *_: {"val_clean": 1.0, "val_union": next(scores)})
    rows = train("run", adversary="single-step", collapse_guard=False, epochs=3, train_samples=64).metrics
    assert all(row["train_error_linf"] is None for row in rows) and rows[2]["best_minus_last"] == pytest.approx(0.7)


def test_the_last_epochs_can_take_apgd(train):
    rows = train("run", adversary="single-step", apgd_epochs=1, val_samples=4).metrics
    assert rows[0]["train_error_l1"] is None and rows[0]["share_l1"] == 0.5 and rows[1]["train_error_l1"] > 0
