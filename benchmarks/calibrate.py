"""What the race's options buy: robust images and passes, beside a slower suite's."""

import click

from benchmarks import reference_models
from benchmarks.measure import show
from muonbench import evaluate
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import keep_freed_memory

CAUTIONS = [f"caution={caution}" for caution in (0.25, 0.5, 1, 2)]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--eps", default="linf=8/255,l2=0.5,l1=12", show_default=True)
@click.option("--against", default="autoattack", show_default=True)
@click.option("--samples", default=200, show_default=True)
@click.option("--split", default="train", show_default=True, help="Limits are never set on test images.")
@click.option("--race", "choices", multiple=True, default=CAUTIONS, help="Options of one race, as doubt=2,rounds=8.")
def main(models: list[str], eps: str, against: str, samples: int, split: str, choices: list[str]) -> None:
    keep_freed_memory()
    attacks = [against, *(f"race:{choice}" for choice in choices)]
    rows = []
    for name in models:
        model, (x, y) = reference_models.load(name), reference_models.images(name, samples, split)
        for threat in parse_threats(eps):
            records = [evaluate(model, x, y, {threat.norm: threat.radius}, attacks=[each]).record for each in attacks]
            cells = [f"{r.masks['union'].bit_count()} ({r.cost.forwards + r.cost.backwards:,})" for r in records]
            rows.append([name, threat, *cells])
    print(f"Robust images of {samples} in the {split} split (passes)\n")
    show(["Model", "Threat", *attacks], rows)


if __name__ == "__main__":
    main()
