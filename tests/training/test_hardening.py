"""Imbalanced classes, a growing radius, and recipes under another optimizer."""

import numpy as np
import pytest
import torch

from muonbench import register_objective
from muonbench.formats.manifest import Manifest
from muonbench.optimizers.build import make_optimizer
from muonbench.training.progress import epoch_score
from muonbench.training.run import resolve_recipe
from tests.toys import blobs


@pytest.fixture
def imbalanced():
    x, y = blobs(1200, 0, classes=3)
    kept = np.random.default_rng(0).random(len(y)) < np.array([1, 0.2, 0.1])[y]
    np.savez("skewed.npz", x_train=x[kept][:352], y_train=y[kept][:352], x_test=x[kept][352:], y_test=y[kept][352:])
    return "skewed.npz"


@pytest.fixture
def seen(registries):
    batches = []

    @register_objective("watched")
    def watched(model, images, labels, adversary):
        points = adversary(images, labels)
        batches.append((labels, float((points - images).abs().max())))
        return torch.nn.functional.cross_entropy(model(points), labels)

    return batches


def test_imbalanced_classes_are_weighed_evenly_and_shown_so(imbalanced, seen, train, cli):
    run = train("run", dataset=imbalanced, objective="watched", norms="linf", epochs=3)
    shares = torch.cat([labels for labels, _ in seen]).bincount() / (32 * len(seen))
    assert run.info.recipe["balance"] and shares.min() > 0.27 and all("val_balanced" in row for row in run.metrics)
    printed = cli("attack", run.best, "--norms", "linf", "--attack", "race").stdout
    assert "Balanced" in printed and "commonest class would score 7" in printed


def test_balanced_data_is_left_alone(toy_run):
    assert toy_run.info.recipe["balance"] is False and "val_balanced" not in toy_run.metrics[0]


def test_the_radius_grows_over_its_share_of_the_steps(seen, train):
    # In bf16 the objective would also see the trial steps that prove the precision.
    train("run", objective="watched", norms="linf", radius_warmup=0.5, precision="fp32")
    assert [size for _, size in seen] == pytest.approx([0.01 * min(8, step) for step in range(1, 17)], abs=1e-6)


def test_an_epoch_with_one_answer_comes_under_any_other():
    constant, useless = {"val_clean": 0.75, "val_union": 0.75, "one_answer": 1}, {"val_clean": 0.1, "val_union": 0.0}
    assert epoch_score({}, "union") < epoch_score(constant, "union") < epoch_score(useless, "union")


def test_a_run_that_collapses_to_one_answer_keeps_its_earlier_best(imbalanced, registries, train, caplog):
    steps = []

    @register_objective("collapsing")
    def collapsing(model, images, labels, adversary):
        steps.append(1)
        return torch.nn.functional.cross_entropy(model(images), labels * (len(steps) <= 21))

    options = {"objective": "collapsing", "norms": "linf", "val_samples": 128, "schedule": "constant", "lr": 0.1}
    run = train("run", dataset=imbalanced, balance=False, epochs=6, opt={"aux_lr": 0.03}, **options)
    best = run.metrics[Manifest.load(run.best / "manifest.json").training.epoch - 1]
    assert run.metrics[-1]["one_answer"] and "one_answer" not in best and "one answer" in caplog.text


def test_a_recipes_options_for_its_own_optimizer_are_dropped_aloud(caplog):
    recipe = resolve_recipe("cifar10-quick", {"optimizer": "SGD"})
    whole = resolve_recipe("cifar10-quick", {"optimizer": "Muon"})
    assert (recipe.lr, recipe.opt, recipe.epochs) == (None, {}, whole.epochs) and "aux_lr" in caplog.text
    assert whole.lr == 0.05


def test_shampoo_moves_from_its_first_step():
    pytest.importorskip("pytorch_optimizer")
    weight = torch.nn.Parameter(torch.zeros(4, 3))
    weight.grad = torch.ones(4, 3)
    make_optimizer("shampoo", [weight], {"preconditioning_compute_steps": 20}).step()
    assert weight.all()
