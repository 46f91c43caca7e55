"""Gradient projection, decay, reparametrised weights, and the hooks for a lab's own tools."""

import pytest
import torch
from torch import nn

import muonbench
from muonbench import MuonbenchError, load_model
from muonbench.formats.manifest import Manifest
from muonbench.runtime.device import Runtime
from muonbench.training.learner import Learner
from muonbench.training.projection import project

CPU = Runtime(torch.device("cpu"))


def test_gradient_projection_follows_its_formula(plan):
    learner, projection = Learner(plan(), CPU), {}
    for number, (name, parameter) in enumerate(learner.model.named_parameters()):
        normal = torch.full_like(parameter, 3.0 if number % 2 else -3.0)
        projection[name] = torch.ones_like(parameter), normal
        parameter.data.fill_(3.0)
    project(learner, projection, 0.25)
    for number, parameter in enumerate(learner.model.parameters()):
        torch.testing.assert_close(parameter.data, torch.full_like(parameter, 1 + 0.75 * 2 + 0.25 * 3 * (number % 2)))


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "sam"])
def test_vectors_can_go_without_decay(optimizer, plan):
    groups = Learner(plan(optimizer=optimizer, decay_vectors=False), CPU).optimizer.param_groups
    assert {group["role"] for group in groups if not group["weight_decay"]} == {"vector"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("module", [nn.utils, nn.utils.parametrizations], ids=["old", "new"])
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
def test_normalised_weights_are_muons_under_every_option(module, kind, train, registries):
    @muonbench.register_architecture("normed")
    def normed(classes, shape):
        hidden = getattr(module, kind)(nn.Conv2d(4, 8, 2, 2))
        return nn.Sequential(nn.Conv2d(1, 4, 2, 2), hidden, nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, classes))

    extras = {
        "ema": 0.5,
        "awp": 0.01,
        "trades": 1,
        "gradient_projection": 0.5,
        "optimizer": "sam",
        "opt": {"base": "muon"},
    }
    run = train("run", arch="normed", arch_opt={}, val_samples=32, **extras)
    assert Manifest.load(run.last / "manifest.json").training.parameter_split["muon/hidden"] == 128
    assert run.metrics[-1]["val_clean"] > 0.5 and load_model(run)(torch.rand(1, 1, 8, 8)).isfinite().all()


def test_a_muon_run_in_which_muon_takes_nothing_is_refused(train, registries):
    muonbench.register_architecture("flat")(lambda classes, shape: nn.Sequential(nn.Flatten(), nn.Linear(64, classes)))
    with pytest.raises(MuonbenchError, match="matrices=all"):
        train("run", arch="flat", arch_opt={})


def test_callbacks_and_tensorboard_get_each_row(train):
    events, rows = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator"), []
    run = train("run", callbacks=[rows.append], tensorboard=True, train_samples=32, val_samples=4)
    logged = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train_loss")
    assert rows == run.metrics and [each.step for each in logged] == [1, 2]
    assert [each.value for each in logged] == pytest.approx([row["train_loss"] for row in rows])


def test_schedule_free_is_saved_at_its_evaluation_weights(train, monkeypatch):
    pytest.importorskip("pytorch_optimizer")
    learners, take = [], Learner.take_evaluation_weights
    monkeypatch.setattr(Learner, "take_evaluation_weights", lambda self, b: (learners.append(self), take(self, b)))
    run = train("run", optimizer="schedule-free", val_samples=4)
    saved, model = load_model(run.last).network, learners[-1].model.network
    assert not torch.allclose(saved[0].weight, model[0].weight) and run.info.recipe["schedule"] == "constant"
    learners[-1].optimizer.eval()
    torch.testing.assert_close(saved[0].weight, model[0].weight)
    assert saved[1].num_batches_tracked == 8 and not torch.equal(saved[1].running_mean, model[1].running_mean)
