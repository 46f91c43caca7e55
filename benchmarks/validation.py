"""Training's validation against the suite `fast`, on the same held-out images, and its share of an epoch's time."""

from pathlib import Path

import click
import torch

from benchmarks.measure import show
from muonbench import evaluate, load_model
from muonbench.formats.recipe import make_recipe
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.training.folder import Run
from muonbench.training.plan import make_plan
from muonbench.training.validation import validate


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True, type=Path)
@click.option("--data-dir", type=Path)
def main(runs: list[Path], data_dir: Path | None) -> None:
    keep_freed_memory()
    rows = []
    for run in map(Run, runs):
        in_every_norm = run.info.recipe | {"val_norms": list(run.info.recipe["eps"])}
        plan = make_plan(make_recipe(in_every_norm), data_dir)
        model = load_model(run.last)
        short = validate(model, plan, Runtime(torch.device("cpu")))
        images = plan.validation.take(torch.arange(len(plan.validation)))
        fast = evaluate(model, images, plan.validation.labels, plan.recipe.eps).robust_accuracy
        share = sum(row["validation_seconds"] for row in run.metrics) / run.info.seconds
        pairs = (f"{100 * short[f'val_{name}']:.1f} / {100 * value:.1f}" for name, value in fast.items())
        rows.append([run.path.name, len(images), *pairs, f"{share:.0%}"])
    print("Each pair is validation / fast\n")
    show(["Run", "Images", *fast, "Share of the time"], rows)


if __name__ == "__main__":
    main()
