"""`muonbench.Adversary` beside torchattacks' PGD at equal steps: the loss that each reaches, and its time.

It needs `pip install --no-deps torchattacks`, whose own pins would downgrade other packages.
"""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import torch
import torch.nn.functional as F

from benchmarks import reference_models
from benchmarks.measure import show, side_by_side
from muonbench import Adversary, Threat
from muonbench.formats.threat import parse_threats

_BATCH = 128


class Outcome(NamedTuple):
    loss: float
    """The mean at the attacked images."""
    processor_seconds: float
    """For a batch, over all threads. Other programs on the machine change it less than they change the clock."""


def trial(ours: bool, name: str, threat: Threat, steps: int, batches: int) -> tuple[float, Outcome]:
    """The seconds for a batch, after one that warms up, and what else was measured."""
    import torchattacks

    model = reference_models.load(name)
    x, y = reference_models.images(name, _BATCH * (1 + batches))
    radius = float(threat.radius)
    if ours:
        attack = partial(Adversary({threat.norm: threat.radius}, steps), model)
    else:  # The steps can cross the ball, as in Madry et al.
        rival = {"linf": torchattacks.PGD, "l2": torchattacks.PGDL2}[threat.norm]
        attack = rival(model, eps=radius, alpha=2.5 * radius / steps, steps=steps)
    torch.manual_seed(0)
    attack(x[:_BATCH], y[:_BATCH])
    x, y = x[_BATCH:], y[_BATCH:]
    start = time.perf_counter()
    processor_start = time.process_time()
    attacked = torch.cat([attack(*batch) for batch in zip(x.split(_BATCH), y.split(_BATCH), strict=True)])
    seconds = (time.perf_counter() - start) / batches
    processor_seconds = (time.process_time() - processor_start) / batches
    with torch.no_grad():
        return seconds, Outcome(float(F.cross_entropy(model(attacked), y)), processor_seconds)


@click.command(help=__doc__)
@click.argument("model", default=str(Path("checkpoints", "cifar10-quick")))
@click.option("--eps", default="linf=8/255,l2=0.5", show_default=True)
@click.option("--steps", "counts", multiple=True, type=int, default=[3, 10], show_default=True)
@click.option("--batches", default=2, show_default=True)
@click.option("--repeats", default=1, show_default=True)
def main(model: str, eps: str, counts: list[int], batches: int, repeats: int) -> None:
    rows = []
    for threat in parse_threats(eps):
        for steps in counts:
            task = (model, threat, steps, batches)
            trials = {"theirs": partial(trial, False, *task), "ours": partial(trial, True, *task)}
            theirs, ours = side_by_side(trials, repeats).values()
            losses = f"{theirs.result.loss:.4f} / {ours.result.loss:.4f}"
            seconds = f"{theirs.seconds:.2f} / {ours.seconds:.2f}"
            ratios = (theirs.seconds / ours.seconds, theirs.result.processor_seconds / ours.result.processor_seconds)
            rows.append([threat, steps, losses, seconds, *(f"{ratio:.2f}×" for ratio in ratios)])
    print(f"{model}, batches of {_BATCH}; each pair is torchattacks / ours\n")
    show(["Threat", "Steps", "Loss", "Seconds a batch", "Faster", "In processor time"], rows)


if __name__ == "__main__":
    main()
