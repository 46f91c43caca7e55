"""A suite against the pyautoattack run that it replaces: time, peak memory and verdicts."""

import logging
import time
from functools import partial

import click
import torch
from pyautoattack import AutoAttack

from benchmarks import reference_models
from benchmarks.measure import show, side_by_side
from muonbench import Threat, evaluate
from muonbench.formats.threat import parse_threats
from muonbench.runtime.device import keep_freed_memory
from muonbench.threats.norm import get_norm


def theirs(name: str, threat: Threat, samples: int, device: str, apgd_only: bool) -> tuple[float, list[bool]]:
    logging.disable(logging.WARNING)
    model, (x, y) = reference_models.load(name).to(device), reference_models.images(name, samples)
    start = time.perf_counter()
    attack = AutoAttack(
        model, norm=get_norm(threat.norm).reference_name, eps=float(threat.radius), seed=0, device=device
    )
    if apgd_only:
        attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    predicted = attack.run_standard_evaluation(x, y)[1]
    return time.perf_counter() - start, (predicted.cpu() == y).tolist()


def ours(name: str, threat: Threat, samples: int, device: str, suite: str) -> tuple[float, list[bool]]:
    keep_freed_memory()  # As `muonbench attack` does.
    model, (x, y) = reference_models.load(name), reference_models.images(name, samples)
    start = time.perf_counter()
    robust = evaluate(model, x, y, {threat.norm: threat.radius}, suite, device=device).robust["union"]
    return time.perf_counter() - start, robust.tolist()


@click.command(help=__doc__)
@click.argument("model")
@click.option("--eps", default="linf=8/255,l2=0.5,l1=12", show_default=True)
@click.option("--suite", "suites", multiple=True, default=["fast"], type=click.Choice(["fast", "apgd", "autoattack"]))
@click.option("--samples", default=1000, show_default=True)
@click.option("--device", default="cpu")
@click.option("--repeats", default=3, show_default=True)
@click.option("--patience", default=30.0, show_default=True, help="Seconds after which a trial is not repeated.")
def main(model: str, eps: str, suites: list[str], samples: int, device: str, repeats: int, patience: float) -> None:
    rows = []
    for threat in parse_threats(eps):
        task = (model, threat, samples, device)
        rivals = {suite: "reference apgd" if suite == "apgd" else "reference" for suite in suites}
        trials = {rival: partial(theirs, *task, rival != "reference") for rival in rivals.values()}
        timings = side_by_side(trials | {suite: partial(ours, *task, suite) for suite in suites}, repeats, patience)
        for suite, rival in rivals.items():
            pair = other, own = timings[rival], timings[suite]
            missed = int((torch.tensor(own.result) & ~torch.tensor(other.result)).sum())
            rows.append(
                [
                    *(suite, threat, f"{other.seconds / own.seconds:.2f}×"),
                    " / ".join(f"{each.seconds:.1f} ({len(each.times)})" for each in pair),
                    *(" / ".join(str(sum(each.result)) for each in pair), missed),
                    " / ".join(f"{each.megabytes:.0f}" for each in pair),
                ]
            )
    print(f"{model}, {samples} images; each pair is pyautoattack / ours\n")
    show(["Suite", "Threat", "Faster", "Seconds (trials)", "Robust", "Broken only by theirs", "Peak MB"], rows)


if __name__ == "__main__":
    main()
