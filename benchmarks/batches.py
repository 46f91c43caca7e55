"""How full `fast` keeps its batches: the share of image passes in a batch that is at least half full."""

from collections import Counter
from typing import Any
from unittest.mock import patch

import click
from torch import Tensor

from benchmarks import reference_models
from benchmarks.measure import show
from muonbench import evaluate
from muonbench.arena.attacked_model import AttackedModel
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import keep_freed_memory


@click.command(help=__doc__)
@click.argument("model")
@click.option("--eps", default="linf=8/255", show_default=True)
@click.option("--samples", default=10_000, show_default=True)
@click.option("--batch-size", default=256, show_default=True)
def main(model: str, eps: str, samples: int, batch_size: int) -> None:
    keep_freed_memory()
    network, (x, y) = reference_models.load(model), reference_models.images(model, samples)
    passes_by_size: Counter[int] = Counter()
    one_pass, rows = AttackedModel._one_pass, []

    def counted(self: AttackedModel, points: Tensor, *more: Any) -> Tensor:
        passes_by_size[len(points)] += len(points)
        return one_pass(self, points, *more)

    for threat in parse_threats(eps):
        passes_by_size.clear()
        with patch.object(AttackedModel, "_one_pass", counted):
            evaluate(network, x, y, {threat.norm: threat.radius}, batch_size=batch_size)
        full = sum(passes for size, passes in passes_by_size.items() if 2 * size >= batch_size)
        rows.append([threat, f"{passes_by_size.total():,}", f"{full / passes_by_size.total():.1%}"])
    show(["Threat", "Forward passes of the search", "In a batch at least half full"], rows)


if __name__ == "__main__":
    main()
