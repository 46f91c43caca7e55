"""A seeded simulation of `muonbench check`: how often it fails a model that is no worse, and one that is."""

from itertools import product

import numpy as np

from benchmarks.measure import show
from muonbench.formats.masks import to_mask
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import DataInfo, ModelInfo, Protocol, Record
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


def failure_rate(
    samples: int, churn: float, drop: float, trials: int, max_drop: float = 1, strict: bool = True
) -> float:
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
        verdict = judge(
            _record("new", after, samples),
            _record("old", before, samples),
            Thresholds(max_drop=max_drop, strict=strict),
        )
        failures += verdict.status == "fail"
    return failures / trials


def least_max_drop(samples: int, churn: float, trials: int) -> float:
    """The smallest allowance, in steps of a quarter of a point, at which at most 5% of equally good models fail."""
    return next(step / 4 for step in range(1, 400) if failure_rate(samples, churn, 0, trials, step / 4) <= 0.05)


def main(trials: int = 1000) -> None:
    rows = []
    for churn, samples in product((0.01, 0.05), (500, 1000, 2000, 10_000)):
        rates = [
            failure_rate(samples, churn, drop, trials, 1, strict) for strict in (True, False) for drop in (0, 0.02)
        ]
        rows.append(
            [f"{samples:,}", f"{churn:.0%}", *(f"{rate:.1%}" for rate in rates), least_max_drop(samples, churn, trials)]
        )
    columns = ["False alarms", "Catches a 2-point drop"]
    show(["Images", "Churn", *columns, *(f"{each}, --no-strict" for each in columns), "--max-drop for 5%"], rows)


if __name__ == "__main__":
    main()
