"""A seeded simulation of `muonbench check`: how often it fails a model that is no worse, and one that is."""

from itertools import permutations, product
from pathlib import Path

import numpy as np

from benchmarks.measure import show
from muonbench.formats.masks import to_mask
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import DataInfo, ModelInfo, Protocol, Record
from muonbench.gate.check import judge
from muonbench.gate.comparison import compare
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


def _difficulties(random: np.random.Generator, samples: int, churn: float) -> tuple[np.ndarray, np.ndarray]:
    """For two equally good models, between which `churn` of all images change their union verdict."""
    union = ACCURACIES["linf"]
    old = random.random(samples)
    redrawn = random.random(samples) < churn / (2 * union * (1 - union))
    return old, np.where(redrawn, random.random(samples), old)


def failure_rate(
    samples: int, churn: float, drop: float, trials: int, max_drop: float = 1, strict: bool = True
) -> float:
    """An image counts under a metric while its difficulty, uniform in [0,1), is under that metric's accuracy.

    The new model redraws the difficulty of enough images that `churn` of all change their union verdict with no
    drop at all, as between two seeds. Then its L∞ accuracy, and with it the union, is lowered by `drop`.
    """
    random, failures, union = np.random.default_rng(0), 0, ACCURACIES["linf"]
    for _ in range(trials):
        old, new = _difficulties(random, samples, churn)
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


def _curve(name: str, distances: np.ndarray) -> Record:
    """At a radius that no image survives, as is usual for a model that was trained normally."""
    record = _record(name, {"clean": to_mask((distances > 0).tolist()), "l2": 0}, len(distances))
    record.outcomes[0].distance = distances.tolist()
    return record


def curve_failure_rate(samples: int, churn: float, shrink: float, trials: int) -> float:
    """How often the distances fail. They fall linearly with the difficulty, and the new model's lose `shrink`."""
    random = np.random.default_rng(0)
    failures = 0
    for _ in range(trials):
        old, new = ((ACCURACIES["clean"] - each).clip(0) / 10 for each in _difficulties(random, samples, churn))
        *_, distances = compare(_curve("new", (1 - shrink) * new), _curve("old", old), Thresholds())
        failures += distances.status != "pass"
    return failures / trials


def retrained_failures(folder: Path) -> dict[str, float]:
    """Of the committed curves, each against every other seed of its method: how often each figure fails."""
    records = [record for record in map(Record.load, folder.glob("*-fast-*.json")) if record.distance]
    pairs = [
        compare(new, old, Thresholds())
        for new, old in permutations(records, 2)
        if new.training and old.training and new.training.optimizer == old.training.optimizer
    ]
    return {
        column[0].name: sum(each.status != "pass" for each in column) / len(pairs)
        for column in zip(*pairs, strict=True)
    }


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
    rows = []
    for churn, samples in product((0.01, 0.05), (500, 1000, 2000)):
        rates = [curve_failure_rate(samples, churn, shrink, trials) for shrink in (0, 0.15)]
        rows.append([f"{samples:,}", f"{churn:.0%}", *(f"{rate:.1%}" for rate in rates)])
    show(["Images", "Churn", "False alarms of a curve", "Catches distances 15% shorter"], rows)
    retrained = retrained_failures(Path("leaderboard/cpu-track"))
    show(["Figure", "Fails against another seed"], [[name, f"{rate:.0%}"] for name, rate in retrained.items()])


if __name__ == "__main__":
    main()
