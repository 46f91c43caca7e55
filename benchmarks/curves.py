"""`--curve` against secml-torch's FMN at the same number of passes: the median distance of correct images."""

import click
import torch
from secmlt.adv.evasion.fmn import FMN
from secmlt.models.pytorch.base_pytorch_nn import BasePyTorchClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import reference_models
from benchmarks.measure import show
from muonbench import evaluate
from muonbench.runtime.device import keep_freed_memory
from muonbench.threats.norm import get_norm

RADII = {"linf": 16 / 255, "l2": 2.0, "l1": 30.0}
"""Far enough that most images fall."""
STEP_SIZES = {"linf": (1.0, 10.0), "l2": (1.0,), "l1": (1.0,)}
"""FMN's own default, and in L∞ also the larger one of its paper. The better result counts."""


def fmn_distances(model: nn.Module, x: Tensor, y: Tensor, norm: str, passes: int, step_size: float) -> Tensor:
    """A step of FMN is one forward and one backward pass."""
    attack = FMN(perturbation_model=norm, num_steps=passes // 2, step_size=step_size)
    found = attack(BasePyTorchClassifier(model), DataLoader(TensorDataset(x, y), batch_size=len(x)))
    points = torch.cat([batch for batch, _ in found]).detach().clamp(0, 1)
    return get_norm(norm).size((points - x).flatten(1)).masked_fill(model(points).argmax(1) == y, torch.inf)


def compare(name: str, norm: str, samples: int, split: str = "test") -> tuple[float, float, int]:
    """Our median, FMN's, and the passes for each image. Ours include those of the suite `fast`."""
    model, (x, y) = reference_models.load(name).requires_grad_(False), reference_models.images(name, samples, split)
    right = model(x).argmax(1) == y
    x, y = x[right], y[right]
    result = evaluate(model, x, y, {norm: RADII[norm]}, curve=True)
    passes = (result.record.cost.forwards + result.record.cost.backwards) // len(x)
    theirs = min(float(fmn_distances(model, x, y, norm, passes, size).median()) for size in STEP_SIZES[norm])
    return float(result.distance[norm].median()), theirs, passes


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--samples", default=200, show_default=True)
@click.option("--split", default="test", show_default=True)
def main(models: list[str], samples: int, split: str) -> None:
    keep_freed_memory()
    rows = []
    for name in models:
        for norm in RADII:
            ours, theirs, passes = compare(name, norm, samples, split)
            rows.append([f"`{name}`", norm, passes, f"{ours:.4g}", f"{theirs:.4g}", f"{ours / theirs:.3f}"])
    show(["Model", "Norm", "Passes an image", "Ours", "FMN", "Ratio"], rows)


if __name__ == "__main__":
    main()
