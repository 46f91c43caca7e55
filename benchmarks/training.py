"""Our training step against a plain eager fp32 loop around pyautoattack's APGD, and Muon's share of ours."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
import torch
import torch.nn.functional as F
from pyautoattack.autopgd_base import APGDAttack

from benchmarks.measure import show, side_by_side
from muonbench.data.catalog import conventions
from muonbench.runtime.backends import set_for_training
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.threats.norm import get_norm
from muonbench.training.plan import Plan, make_plan
from muonbench.training.proven import proven_learner
from muonbench.training.run import resolve_recipe

STEPS_IN_AN_EPOCH = 49_000 // 128


def _batch(plan: Plan, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.arange(plan.recipe.batch_size)
    return plan.training.take(ids).to(device), plan.training.labels[ids].to(device)


def _median_seconds(step: Callable[[], object], device: torch.device, seconds: float) -> float:
    """After one step that warms up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def plain(options: dict[str, object], where: str, seconds: float) -> tuple[float, None]:
    plan, device = make_plan(resolve_recipe(None, options)), torch.device(where)
    model, (threat,), (x, y) = plan.model.to(device), plan.threats, _batch(plan, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=5e-4)
    attack = APGDAttack(model, 10, get_norm(threat.norm).reference_name, eps=float(threat.radius), device=device)
    attack.init_hyperparam(x)

    def step() -> None:
        model.eval()
        points = attack.attack_single_run(x, y, x_init=x)[0]
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(points), y).backward()
        optimizer.step()

    return _median_seconds(step, device, seconds), None


def tuned(options: dict[str, object], where: str, seconds: float) -> tuple[float, float]:
    """A step with Muon, and Muon's update alone."""
    keep_freed_memory()  # As `muonbench train` does.
    plan, runtime = make_plan(resolve_recipe(None, options)), Runtime.choose(where)
    with set_for_training(runtime.device):
        learner, (x, y) = proven_learner(plan, runtime), _batch(plan, runtime.device)
        whole = _median_seconds(lambda: learner.step(0, x, y, [0]), runtime.device, seconds)
        return whole, _median_seconds(learner.optimizer.step, runtime.device, seconds / 10)


@click.command(help=__doc__)
@click.option("--arch", "architectures", multiple=True, default=["small-cnn", "preact-resnet18"], show_default=True)
@click.option("--device", default="cpu")
@click.option("--batch-size", default=128, show_default=True)
@click.option("--seconds", default=5.0, show_default=True, help="Of steps in each trial.")
@click.option("--repeats", default=1, show_default=True)
def main(architectures: list[str], device: str, batch_size: int, seconds: float, repeats: int) -> None:
    rows, random = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        # A step does the same work on any images, so the benchmark needs no data set.
        data, count = Path(folder, "noise.npz"), batch_size + 1
        np.savez(data, x=random.integers(256, size=(count, 3, 32, 32), dtype=np.uint8), y=np.arange(count) % 10)
        shared = {"dataset": data, "optimizer": "muon", "lr": 1e-3, "batch_size": batch_size, "val_samples": 1}
        for arch in architectures:
            for norm in ("linf", "l1"):
                task = (shared | {"arch": arch, "norms": norm, "eps": conventions("cifar10").radii}, device, seconds)
                trials = {"plain": partial(plain, *task), "tuned": partial(tuned, *task)}
                pair = other, own = tuple(side_by_side(trials, repeats).values())
                rows.append(
                    [
                        *(arch, norm, f"{other.seconds / own.seconds:.2f}×"),
                        " / ".join(f"{each.seconds:.3f}" for each in pair),
                        f"{own.seconds * STEPS_IN_AN_EPOCH * 128 / batch_size:.0f}",
                        f"{own.result / own.seconds:.1%}",
                        " / ".join(f"{each.megabytes:.0f}" for each in pair),
                    ]
                )
    print(f"APGD-10, batch {batch_size}, on {device}; each pair is the plain loop / ours\n")
    show(["Architecture", "Norm", "Faster", "Seconds a step", "Seconds an epoch", "Muon's share", "Peak MB"], rows)


if __name__ == "__main__":
    main()
