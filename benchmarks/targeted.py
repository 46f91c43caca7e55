"""A targeted attack (`--errors '*:CLASS'`) beside foolbox's targeted PGD-100: survivors, and passes."""

import logging

import click
import foolbox
import torch
from torch import Tensor

from benchmarks import reference_models
from benchmarks.measure import show
from benchmarks.threats import Counted
from muonbench import evaluate
from muonbench.formats.threat import parse_radius

PGD = {"linf": foolbox.attacks.LinfPGD, "l2": foolbox.attacks.L2PGD}


def survivors_of_pgd(model: Counted, x: Tensor, target: int, norm: str, radius: float) -> Tensor:
    torch.manual_seed(0)
    aim = foolbox.criteria.TargetedMisclassification(torch.full((len(x),), target))
    return ~PGD[norm](steps=100)(foolbox.PyTorchModel(model, (0, 1)), x, aim, epsilons=radius)[2]


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=int)
@click.option("--model", "name", default="cifar10_resnet20", show_default=True)
@click.option("--samples", default=200, show_default=True)
@click.option("--norm", type=click.Choice(list(PGD)), default="linf", show_default=True)
@click.option("--radius", default="8/255", show_default=True)
def main(targets: list[int], name: str, samples: int, norm: str, radius: str) -> None:
    logging.disable(logging.WARNING)
    x, y = reference_models.images(name, samples)
    rows = []
    for target in targets or [2]:
        model = Counted(reference_models.load(name)).eval()
        result = evaluate(model.model, x, y, {norm: radius}, errors=[("*", target)], precision="fp32")
        ours = result.robust[norm]
        theirs = survivors_of_pgd(model, x[y != target], target, norm, float(parse_radius(radius)))
        counts = f"{int(theirs.sum())} / {int(ours.sum())}"
        passes = f"{model.passes:,} / {result.record.cost.forwards + result.record.cost.backwards:,}"
        rows.append([name, result.record.threats[0], target, len(ours), counts, int((ours & ~theirs).sum()), passes])
    print("Each pair is foolbox / ours\n")
    show(["Model", "Threat", "Target", "Images", "Survivors", "Broken only by foolbox", "Passes"], rows)


if __name__ == "__main__":
    main()
