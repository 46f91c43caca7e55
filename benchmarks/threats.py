"""The attacks under l0, patch and spatial beside independent ones: robust images, and passes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import click
import foolbox
import torch
from torch import Tensor, nn

from benchmarks import reference_models
from benchmarks.measure import show_as_it_comes
from muonbench import evaluate
from muonbench.arena.losses import margin


class Counted(nn.Module):
    """Counts the images that go forwards and backwards."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model.requires_grad_(False), 0

    def forward(self, x: Tensor) -> Tensor:
        self.passes += len(x) * (2 if x.requires_grad and torch.is_grad_enabled() else 1)
        return self.model(x)


def fmn(model: Counted, x: Tensor, y: Tensor, options: dict[str, Any], budget: int) -> Tensor:
    """foolbox's L0 attack, for at least its usual 100 steps. It counts channels, and is judged by pixels as we are."""
    attack = foolbox.attacks.L0FMNAttack(steps=max(100, budget // (2 * len(x)) + 1))
    points = attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=None)[0]
    return (model(points).argmax(1) == y) | ((points != x).any(1).flatten(1).sum(1) > options["pixels"])


def every_place(model: Counted, x: Tensor, y: Tensor, options: dict[str, Any], budget: int, steps: int = 20) -> Tensor:
    """Sign steps of shrinking length on the margin, at each place in turn. An image leaves when it falls."""
    side, standing = options["side"], torch.ones(len(x), dtype=torch.bool)
    for top, left in torch.cartesian_prod(*(torch.arange(size - side + 1) for size in x.shape[2:])).tolist():
        (mask := torch.zeros_like(x[:1, :1]))[..., top : top + side, left : left + side] = 1
        ids = standing.nonzero()[:, 0]
        points = x[ids]
        for step in range(steps + 1 if len(ids) else 0):
            margins = margin(model(points.requires_grad_(step < steps)), y[ids])
            standing[ids[margins < 0]] = False
            if step < steps:
                (gradient,) = torch.autograd.grad(margins.sum(), points)
                points = (points.detach() - 0.5 * (1 - step / steps) * mask * gradient.sign()).clamp(0, 1)
    return standing


def foolbox_grid(model: Counted, x: Tensor, y: Tensor, options: dict[str, Any], budget: int) -> Tensor:
    attack = foolbox.attacks.SpatialAttack(options["pixels"], options["degrees"], 5, 31)
    return ~attack(foolbox.PyTorchModel(model, (0, 1)), x, y)[2]


Rival = Callable[[Counted, Tensor, Tensor, dict[str, Any], int], Tensor]
Case = tuple[str, dict[str, Any], int, str, Rival]
CASES: list[Case] = [
    *(("l0", {"pixels": pixels}, 200, "foolbox's FMN", fmn) for pixels in (2, 5, 10, 20)),
    *(("patch", {"side": side}, 50, "Every place in turn", every_place) for side in (3, 5)),
    ("spatial", {"degrees": 30, "pixels": 3}, 200, "foolbox's grid", foolbox_grid),
]


def rows(models: Sequence[str], cases: Sequence[Case]) -> Iterator[list[object]]:
    yield ["Model", "Threat", "Images", "Rival", "Robust", "Broken only by the rival", "Passes"]
    for name, (threat, options, samples, title, rival) in product(models, cases):
        model = Counted(reference_models.load(name)).eval()
        x, y = reference_models.images(name, samples)
        ours = evaluate(model.model, x, y, {threat: options}, precision="fp32")
        passes = ours.record.cost.forwards + ours.record.cost.backwards
        right = model.model(x).argmax(1) == y
        theirs = right.clone()
        theirs[right] = rival(model, x[right], y[right], options, passes)
        counts = f"{int(theirs.sum())} / {int(ours.robust[threat].sum())}"
        missed = int((ours.robust[threat] & ~theirs).sum())
        yield [name, ours.record.threats[0], samples, title, counts, missed, f"{model.passes:,} / {passes:,}"]


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--only", multiple=True, help="A threat.")
def main(models: list[str], only: list[str]) -> None:
    logging.disable(logging.WARNING)
    print("Each pair is the rival / ours\n")
    show_as_it_comes(rows(models or ["cifar10_resnet4b"], [case for case in CASES if case[0] in only or not only]))


if __name__ == "__main__":
    main()
