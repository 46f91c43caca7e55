"""A seeded simulation of `muonbench check`: how often it fails a model that is no worse, and one that is."""

import numpy as np

from benchmarks.measure import show
from muonbench.formats.record import DataInfo, ModelInfo, Outcomes, Protocol, Record, to_mask
from muonbench.gate.check import judge
from muonbench.gate.thresholds import Thresholds

ACCURACIES = {"clean": 0.80, "l2": 0.64, "l1": 0.50, "linf": 0.42}
"""Each nested in the one before, so the union is L∞."""


def _record(name: str, masks: dict[str, int], samples: int) -> Record:
    clean = masks.pop("clean")
    return Record(
        model=ModelInfo(name=name, weights_sha256=name, architecture=""),
        data=DataInfo(name="", sha256="", samples=samples, classes=10),
        protocol=Protocol(suite="fast", attacks={}),
        correct=clean,
        outcomes=[Outcomes(norm=n, radius="0.1", survived=mask, fooled=clean & ~mask) for n, mask in masks.items()],
    )


def failure_rate(samples: int, churn: float, drop: float, trials: int, max_drop: float = 1) -> float:
    """An image counts under a metric while its difficulty, uniform in [0,1), is under that metric's accuracy.

    The new model redraws the difficulty of enough images that `churn` of all change their union verdict with no
    drop at all, as between two seeds. Then its L∞ accuracy, and with it the union, is lowered by `drop`.
    """
    random, failures, union = np.random.default_rng(0), 0, ACCURACIES["linf"]
    for _ in range(trials):
        old = random.random(samples)
        new = np.where(random.random(samples) < churn / (2 * union * (1 - union)), random.random(samples), old)
        before = {name: to_mask((old < share).tolist()) for name, share in ACCURACIES.items()}
        after = {name: to_mask((new < share).tolist()) for name, share in (ACCURACIES | {"linf": union - drop}).items()}
        verdict = judge(_record("new", after, samples), _record("old", before, samples), Thresholds(max_drop=max_drop))
        failures += verdict.status == "fail"
    return failures / trials


def main(trials: int = 2000) -> None:
    cases = {"False alarms": (0, 1), "False alarms, --max-drop 0": (0, 0), "Catches a 2-point drop": (0.02, 1)}
    rows = [
        [f"{samples:,}", f"{churn:.0%}"]
        + [f"{failure_rate(samples, churn, drop, trials, allowed):.1%}" for drop, allowed in cases.values()]
        for churn in (0.01, 0.05)
        for samples in (500, 1000, 2000, 10_000)
    ]
    show(["Images", "Churn", *cases], rows)


if __name__ == "__main__":
    main()
