"""Validation during training."""

import pytest
import torch

from muonbench import evaluate, load_model
from muonbench.runtime.device import Runtime
from muonbench.training.validation import validate
from tests.toys import Wrapped, weights


@pytest.mark.parametrize("broken", ["everywhere", "off the clean images"])
def test_nan_logits_are_never_right_in_validation(broken, plan):
    own = plan()

    def zeroth_class(x):
        on_grid = ((255 * x).round() / 255 == x).flatten(1).all(1, keepdim=True) & (broken != "everywhere")
        return torch.where(on_grid, 0, torch.nan) + torch.eye(4)[0] + 1e-3 * torch.eye(4)[1] * x.mean((1, 2))[:, :1]

    found = validate(Wrapped(zeroth_class), own, CPU)
    assert found["val_union"] == 0
    assert found["val_clean"] == (own.validation.labels == 0).sum() / 32 * (broken != "everywhere")


def test_validation_of_a_small_model_finds_what_the_whole_race_does(plan, toy_run):
    own, model = plan(val_steps=10), load_model(toy_run)
    found = validate(model, own, CPU)
    fast = evaluate(
        model, own.validation.take(torch.arange(32)), own.validation.labels, own.recipe.eps, attacks=["race"]
    )
    for name, accuracy in fast.robust_accuracy.items():
        assert found[f"val_{name}"] == pytest.approx(accuracy, abs=1.01 / 32)


def test_a_run_records_its_validation(toy_run):
    assert load_model(toy_run).manifest.training.validation == "short race:caution=0.1"


def test_validation_images_are_held_out(plan):
    training, validation = (
        {row.numpy().tobytes() for row in part.pixels} for part in (plan().training, plan().validation)
    )
    assert len(training) == 256 and len(validation) == 32 and not training & validation


def test_validation_and_diagnostics_do_not_change_the_training_stream(train):
    one = train("a", train_samples=96, augment=True)
    other = train("b", train_samples=96, augment=True, val_samples=9, val_steps=1, diagnostics_every=0)
    assert weights(one.last) == weights(other.last) != weights(train("c", train_samples=96, seed=1).last)


CPU = Runtime(torch.device("cpu"))
