"""Training's validation against the suite `fast` on each model's held-out images, and its share of each recipe's work.

Work is counted in images that go through the model. That leaves out the gradients of the weights, so it overstates
validation's share.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from torch import nn

from benchmarks.measure import TEST_DATA, show
from muonbench import evaluate, load_model
from muonbench.formats.manifest import MANIFEST, Manifest
from muonbench.formats.recipe import gather_options, make_recipe, recipe_names
from muonbench.formats.threat import STANDARD_NORMS, label
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan, make_plan
from muonbench.training.validation import validate

MODELS = [Path("checkpoints", f"cifar10-{name}") for name in ("quick", "single-step", "vit")]


@dataclass
class Counter:
    images: int = 0

    def watch(self, model: nn.Module) -> None:
        """A copy of the model shares the hook, and so is counted too."""

        def count(_: nn.Module, inputs: Any) -> None:
            self.images += len(inputs[0])

        model.register_forward_pre_hook(count)


class Comparison(NamedTuple):
    validation: float
    fast: float
    work: float
    """Validation's, for one image."""


def compare(folder: Path, norm: str, samples: int) -> Comparison:
    """Every recipe validates alike, and the held-out images are the same for all."""
    trained = Manifest.load(folder / MANIFEST).training.recipe
    options = {name: trained[name] for name in ("dataset", "arch", "optimizer", "eps")}
    options |= {"norms": [norm], "val_samples": min(samples, trained["val_samples"])}
    plan = make_plan(make_recipe(options), TEST_DATA / "data")
    images = plan.validation.take(torch.arange(len(plan.validation)))
    model = load_model(folder)
    fast = evaluate(model, images, plan.validation.labels, {norm: plan.recipe.eps[norm]}).robust_accuracy[norm]
    counter = Counter()
    counter.watch(model)
    short = validate(model, plan, Runtime.choose("cpu"))[f"val_{norm}"]
    return Comparison(short, fast, counter.images / len(images))


def _on_cifar10(recipe: str) -> Plan:
    """The counts do not depend on the network, so it starts from a small one."""
    small = {"init": "checkpoints/cifar10-vit", "arch": "small-vit", "arch_opt": {}}
    options = gather_options(recipe, {}) | {"dataset": "cifar10"} | small
    return make_plan(make_recipe(options), TEST_DATA / "data")


def _training_work(plan: Plan) -> float:
    counter = Counter()
    counter.watch(plan.model)
    learner = Learner(plan, Runtime(torch.device("cpu")))
    every_norm = list(range(len(plan.threats)))
    takes_all = learner.attack.splits_batches or plan.recipe.norm_choice == "max"
    choices = [every_norm] if takes_all else [[norm] for norm in every_norm]
    ids = torch.arange(plan.recipe.batch_size)
    counter.images = 0
    for norms in choices:
        learner.step(0, plan.training.take(ids), plan.training.labels[ids], norms)
    return counter.images / len(choices) * learner.total_steps


def share(recipe: str, work: dict[str, float]) -> float:
    """Validation's share of a run, if one image takes so much `work` in each norm."""
    plan = _on_cifar10(recipe)
    validations = math.ceil(plan.recipe.epochs / plan.recipe.val_every)
    validation = validations * len(plan.validation) * sum(work[threat.norm] for threat in plan.validation_threats)
    return validation / (validation + _training_work(plan))


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=Path)
@click.option("--samples", default=400, show_default=True, help="At most so many held-out images.")
def main(models: list[Path], samples: int) -> None:
    keep_freed_memory()
    logging.disable(logging.WARNING)
    found = {model: {norm: compare(model, norm, samples) for norm in STANDARD_NORMS} for model in models or MODELS}
    rows = []
    for model, by_norm in found.items():
        cells = (f"{100 * each.validation:.2f} / {100 * each.fast:.2f} ({each.work:.0f})" for each in by_norm.values())
        rows.append([f"`{model.name}`", *cells])
    print("Accuracy under validation / under fast (validation's work for one image)\n")
    show(["Model", *map(label, STANDARD_NORMS)], rows)
    most = {norm: max(by_norm[norm].work for by_norm in found.values()) for norm in STANDARD_NORMS}
    attacked = [recipe for recipe in recipe_names() if gather_options(recipe, {}).get("objective") != "certified"]
    shares = [[f"`{recipe}`", f"{share(recipe, most):.0%}"] for recipe in attacked if recipe != "paper"]
    show(["Recipe", "Validation's share on all of CIFAR-10, at the most work above"], shares)


if __name__ == "__main__":
    main()
