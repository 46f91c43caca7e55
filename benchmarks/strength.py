"""`fast` against the best known attack: robust images and passes, from fresh runs."""

from collections.abc import Iterator
from typing import NamedTuple

import click

from benchmarks import reference_models
from benchmarks.measure import show_as_it_comes
from muonbench import Record, evaluate
from muonbench.runtime.device import keep_freed_memory

AUTOATTACK_PASSES = 9800
"""For each robust image, in one norm."""
SINGLE_STEP, TRANSFORMER = "checkpoints/cifar10-single-step", "checkpoints/cifar10-vit"


class Case(NamedTuple):
    model: str
    radii: str
    samples: int
    best_other: int
    """Robust images under the best other attack; docs/performance.md has the sources."""
    most_robust: int
    """With `most_passes`: what the tests hold `fast` to at seed 0, with room for another processor's rounding."""
    most_passes: int

    def run(self, seed: int = 0, precision: str = "fp32") -> Record:
        model, data = reference_models.load(self.model), reference_models.images(self.model, self.samples)
        return evaluate(model, *data, self.radii, seed=seed, precision=precision).record


CASES = [
    Case("fashion_mmr", "linf=0.1", 1000, 566, 564, 120_000),
    Case("fashion_mmr", "l2=1.15", 200, 103, 93, 70_000),
    Case("fashion_wong_kolter", "linf=0.1", 1000, 676, 676, 63_000),
    Case("mnist_fgsm", "linf=0.3", 200, 166, 166, 245_000),
    Case("cifar10_mmr", "linf=2/255,l2=0.1,l1=2", 1000, 362, 362, 128_000),
    Case("cifar10_mmr", "linf=2/255", 200, 73, 73, 6_000),
    Case("cifar10_mmr", "l2=0.1", 200, 100, 100, 7_000),
    Case("cifar10_mmr", "l1=2", 200, 87, 87, 20_000),
    Case("cifar10_resnet2b", "linf=2/255", 500, 267, 267, 21_000),
    Case("cifar10_resnet2b", "l2=0.5", 200, 34, 34, 17_000),
    Case("cifar10_resnet2b", "l1=4", 200, 19, 19, 54_000),
    Case("cifar10_resnet4b", "linf=2/255", 200, 128, 128, 17_000),
    Case("cifar10_resnet4b", "l2=0.5", 200, 79, 79, 10_000),
    Case("cifar10_resnet4b", "l1=4", 200, 79, 79, 74_000),
    Case("checkpoints/reference", "linf=0.1", 200, 121, 120, 28_000),
    Case("checkpoints/reference", "linf=0.18", 500, 87, 87, 158_000),
    Case("checkpoints/reference", "l2=1", 200, 139, 139, 17_000),
    Case("checkpoints/reference", "l1=8", 200, 105, 104, 100_000),
    Case(SINGLE_STEP, "l1=12", 500, 208, 201, 150_000),
    Case(TRANSFORMER, "linf=8/255", 200, 49, 49, 10_000),
    Case(TRANSFORMER, "l1=12", 200, 71, 71, 35_000),
    Case("mnist_trades", "linf=0.3", 200, 182, 182, 75_000),
    Case("cifar10_resnet20", "linf=8/255", 500, 174, 174, 30_000),
]


def rows(cases: list[Case], seeds: int, precision: str) -> Iterator[list[object]]:
    costs = ["Most passes", "A correct image", "Fewer than AutoAttack's"]
    yield ["Model", "Threat", "Images", "Best other attack", "`fast`, by seed", *costs, "Flags"]
    for case in cases:
        records = [case.run(seed, precision) for seed in range(seeds)]
        first = records[0]
        passes = max(record.cost.forwards + record.cost.backwards for record in records)
        autoattack = AUTOATTACK_PASSES * sum(entry.survived.bit_count() for entry in first.outcomes)
        yield [
            f"`{case.model}`",
            ", ".join(map(str, first.threats)),
            f"{case.samples:,}",
            case.best_other,
            ", ".join(str(record.score.mask.bit_count()) for record in records),
            f"{passes:,}",
            f"{passes / first.correct.bit_count() / len(first.threats):.0f}",
            f"{autoattack / passes:.0f}×",
            " ".join(sorted({flag for record in records for flag in record.flags})),
        ]


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--seeds", default=3, show_default=True)
@click.option("--precision", default="fp32", show_default=True)
def main(models: tuple[str, ...], seeds: int, precision: str) -> None:
    keep_freed_memory()
    show_as_it_comes(rows([case for case in CASES if not models or case.model in models], seeds, precision))


if __name__ == "__main__":
    main()
