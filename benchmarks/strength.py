"""`fast` on published models against the best known attack: robust images and passes, from fresh runs."""

from typing import NamedTuple

import click

from benchmarks import reference_models
from benchmarks.measure import show
from muonbench import Record, evaluate
from muonbench.runtime.device import keep_freed_memory

AUTOATTACK_PASSES = 9800
"""For each robust image, in one norm."""


class Case(NamedTuple):
    model: str
    radii: str
    samples: int
    best_known: int
    """Robust images under the best other attack; docs/performance.md has the sources."""
    slack: int = 1
    """How many more we may leave."""
    fewer: float | None = None
    """The target for AutoAttack's passes over ours."""
    earlier_passes: int | None = None
    """Of revision 2 of `fast`, at seed 0. The target is at most 1.3 times as many."""

    def run(self, seed: int = 0, precision: str = "auto") -> Record:
        model, data = reference_models.load(self.model), reference_models.images(self.model, self.samples)
        return evaluate(model, *data, self.radii, seed=seed, precision=precision).record

    @property
    def most_passes(self) -> float:
        return AUTOATTACK_PASSES * self.best_known / self.fewer if self.fewer else 1.3 * (self.earlier_passes or 0)


RUGGED = [
    Case("fashion_mmr", "linf=0.1", 1000, 566, slack=0, fewer=15),
    Case("fashion_wong_kolter", "linf=0.1", 1000, 676, fewer=15),
    Case("mnist_trades", "linf=0.3", 200, 182, fewer=5),
    Case("mnist_fgsm", "linf=0.3", 200, 166, fewer=5),
]
SMOOTH = [
    Case("cifar10_mmr", "linf=2/255,l2=0.1,l1=2", 1000, 362, earlier_passes=147_921),
    Case("cifar10_mmr", "linf=2/255", 200, 73, earlier_passes=11_630),
    Case("cifar10_mmr", "l2=0.1", 200, 100, earlier_passes=13_223),
    Case("cifar10_mmr", "l1=2", 200, 87, earlier_passes=18_030),
    Case("cifar10_resnet2b", "linf=2/255", 500, 267, earlier_passes=27_828),
    Case("cifar10_resnet2b", "l2=0.5", 200, 34, earlier_passes=12_649),
    Case("cifar10_resnet2b", "l1=4", 200, 19, earlier_passes=33_215),
    Case("cifar10_resnet4b", "linf=2/255", 200, 128, earlier_passes=17_332),
    Case("cifar10_resnet4b", "l2=0.5", 200, 79, earlier_passes=12_880),
    Case("cifar10_resnet4b", "l1=4", 200, 79, earlier_passes=40_481),
    Case("checkpoints/reference", "linf=0.1", 200, 121, earlier_passes=19_568),
    Case("checkpoints/reference", "l2=1", 200, 139, earlier_passes=15_405),
    Case("checkpoints/reference", "l1=8", 200, 105, earlier_passes=53_685),
]


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--seeds", default=3, show_default=True)
@click.option("--precision", default="auto", show_default=True)
def main(models: tuple[str, ...], seeds: int, precision: str) -> None:
    keep_freed_memory()
    rows = []
    for case in (case for case in (*RUGGED, *SMOOTH) if not models or case.model in models):
        records = [case.run(seed, precision) for seed in range(seeds)]
        robust = [record.masks["union"].bit_count() for record in records]
        passes = max(record.cost.forwards + record.cost.backwards for record in records)
        autoattack = AUTOATTACK_PASSES * sum(entry.survived.bit_count() for entry in records[0].outcomes)
        cost = f"{autoattack / passes:.0f}× fewer"
        cost += f"; {passes / case.earlier_passes:.2f}× revision 2's" if case.earlier_passes else ""
        missed = ["count"] * (max(robust) > case.best_known + case.slack) + ["passes"] * (passes > case.most_passes)
        flags = sorted({flag for record in records for flag in record.flags})
        threat, counts = ", ".join(map(str, records[0].threats)), ", ".join(map(str, robust))
        cells = [case.samples, case.best_known, counts, f"{passes:,}", cost, " ".join(flags), " and ".join(missed)]
        rows.append([f"`{case.model}`", threat, *cells])
    columns = ["Images", "Best known", "`fast`, by seed", "Most passes", "Against AutoAttack", "Flags", "Target missed"]
    show(["Model", "Threat", *columns], rows)


if __name__ == "__main__":
    main()
