"""Validation during training."""

import shutil
from pathlib import Path

import pytest
import torch

from muonbench import evaluate, load_model
from muonbench.formats.identity import method_key, run_differences
from muonbench.runtime.device import Runtime
from muonbench.training.folder import Run
from muonbench.training.validation import validate
from tests.formats.test_versions import RECIPE, V1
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
    own, model = plan(val_steps=10, val_norms="l2"), load_model(toy_run)
    found = validate(model, own, CPU)
    fast = evaluate(
        model, own.validation.take(torch.arange(32)), own.validation.labels, own.recipe.eps, attacks=["race"]
    )
    for name, accuracy in fast.robust_accuracy.items():
        assert found[f"val_{name}"] == pytest.approx(accuracy, abs=1.01 / 32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "linf l1"),
        ({"norms": "l2"}, "l2"),
        ({"norms": "linf", "select": "l1"}, "linf l1"),
        ({"norms": "linf", "val_norms": "L1 + Linf + l2"}, "linf l2 l1"),
        ({"norms": "none"}, ""),
        ({"norms": "none", "val_norms": "l2"}, "l2"),
        ({"norms": "none", "select": "union"}, "linf l2 l1"),
    ],
)
def test_a_run_is_validated_in_its_own_norms_and_those_asked_for(options, expected, plan):
    assert [threat.norm for threat in plan(**options).validation_threats] == expected.split()


@pytest.mark.parametrize(("val_norms", "best_epoch"), [("none", 3), ("l1", 1)])
def test_best_goes_by_the_trained_norms(val_norms, best_epoch, train, monkeypatch):
    """The last epoch is as robust in L∞ as the first, and has lost all in L1."""
    standing = {"linf": iter([1.0, 0.0, 1.0]), "l1": iter([1.0, 0.0, 0.0])}

    def survivors(recipe, model, threat, ids, x, labels):
        return torch.full((len(ids),), next(standing[threat.norm]))

    monkeypatch.setattr("muonbench.training.validation._survivors", survivors)
    monkeypatch.setattr("muonbench.training.validation.misclassified", lambda _, labels: labels < 0)
    run = train("run", norms="linf", val_norms=val_norms, epochs=3, train_samples=32)
    assert load_model(run.best).manifest.training.epoch == best_epoch
    assert ("val_l1" in run.metrics[-1]) == (val_norms == "l1")


def test_an_older_run_goes_on_in_all_norms_says_so_and_is_the_method_that_asks_for_them(cli):
    shutil.copytree(V1 / "run", "old")
    for said in ("Resuming", "already done"):
        printed = cli("train", *RECIPE.split(), "--out", "old").stderr
        assert said in printed and "chose best/ in L2 too" in printed
    assert all("val_l2" in row for row in Run(Path("old")).metrics)
    assert "L2 too" not in cli("train", *RECIPE.split(), "--val-norms", "l2", "--out", "old").stderr
    old = Run(Path("old")).info
    asking, plain = (old.model_copy(update={"recipe": old.recipe | {"val_norms": norms}}) for norms in (["l2"], []))
    assert method_key(old) == method_key(asking) != method_key(plain)
    assert run_differences(asking, plain) == ["val_norms ['l2'], not []"]


def test_a_run_records_its_validation(toy_run):
    assert load_model(toy_run).manifest.training.validation == "short race:caution=0.125"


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
