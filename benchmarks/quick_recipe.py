"""Try changes to the recipe `cifar10-quick` on a scale model of it, in minutes each.

The scale model has a quarter of the images, and far fewer parameters and steps. Its weight decay is raised to make up
for the steps. It is validated once, at the end, on 4,000 training images that it has not seen.
It leaves out the longer step and the label smoothing that its trials gave the recipe.
"""

import time
import tomllib
from pathlib import Path
from typing import Any

import click

from muonbench.formats.recipe import override
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.training.batches import epoch_batches
from muonbench.training.learner import Learner
from muonbench.training.plan import make_plan
from muonbench.training.run import resolve_recipe
from muonbench.training.validation import validate

SCALE_MODEL = {
    "arch_opt": {"width": 64},
    "train_samples": 12500,
    "val_samples": 4000,
    "epochs": 16,
    "opt": {"weight_decay": 0.15},
    "adversary_opt": {"step": 1.0},
    "label_smoothing": 0.0,
}


def trial(changes: dict[str, Any], data_dir: Path) -> dict[str, float]:
    plan = make_plan(resolve_recipe("cifar10-quick", override(SCALE_MODEL, changes), data_dir, False), data_dir, False)
    runtime = Runtime.choose()
    learner, norms = Learner(plan, runtime), list(range(len(plan.threats)))
    for epoch in range(plan.recipe.epochs):
        batches = epoch_batches(plan, epoch, slice(None), runtime.device, 0)
        for step, (images, labels) in enumerate(batches, epoch * plan.steps_per_epoch):
            learner.step(step, images, labels, norms)
    return validate(learner.published, plan, runtime)


@click.command(help=f"{__doc__}\nEach of CHANGES is one trial: recipe options in TOML, with commas between them.")
@click.argument("changes", nargs=-1)
@click.option("--data-dir", type=Path, default=Path("data"))
def main(changes: tuple[str, ...], data_dir: Path) -> None:
    keep_freed_memory()
    for text in changes or ("",):
        start = time.monotonic()
        scores = trial(tomllib.loads(f"changes = {{{text}}}")["changes"], data_dir)
        figures = "  ".join(f"{name.removeprefix('val_')} {100 * score:.1f}" for name, score in scores.items())
        click.echo(f"{text or 'unchanged'}: {figures}  ({time.monotonic() - start:.0f} s)")


if __name__ == "__main__":
    main()
