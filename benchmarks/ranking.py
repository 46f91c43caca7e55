"""A seeded simulation of a table's tests: their false alarms among equally good rows, and their power."""

import numpy as np

from benchmarks.measure import show
from muonbench.formats.masks import to_mask
from muonbench.formats.metrics import Metric
from muonbench.reporting.stats import ALPHA, Change, Gap, among

SAMPLES, ACCURACY = 2000, 0.4
CHURN = 0.1
"""The share of the images whose difficulty is a method's own, and again a run's own. On the others, all agree."""
SEED_SPREAD = 0.005


def _redrawn(random: np.random.Generator, difficulty: np.ndarray) -> np.ndarray:
    return np.where(random.random(SAMPLES) < CHURN, random.random(SAMPLES), difficulty)


def _method(random: np.random.Generator, common: np.ndarray, accuracy: float, seeds: int) -> list[Metric]:
    own, shifts = _redrawn(random, common), random.normal(0, SEED_SPREAD * (seeds > 1), seeds)
    masks = (to_mask((_redrawn(random, own) < accuracy + shift).tolist()) for shift in shifts)
    return [Metric("union", "", "union", SAMPLES, (mask,)) for mask in masks]


def behind_rate(rows: int, trials: int, seeds: int = 1, gap: float = 0) -> float:
    """The share of tables with any row behind. With a `gap`, one row's accuracy is truly lower by that much."""
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        common, accuracies = random.random(SAMPLES), [ACCURACY] * (rows - 1) + [ACCURACY - gap]
        table = [_method(random, common, accuracy, seeds) for accuracy in accuracies]
        leader, *others = sorted(table, key=lambda runs: -sum(run.count for run in runs))
        count += any(
            Gap.between(leader, runs, rows).is_settled
            if seeds > 1
            else among(rows, Change.of(*leader, *runs).p_differ) < ALPHA
            for runs in others
        )
    return count / trials


def main(trials: int = 1000) -> None:
    cases = {"Checkpoints": (1, 0), "3 seeds": (3, 0), "5 seeds": (5, 0), "5 seeds, one 3 points lower": (5, 0.03)}
    rows = [[rows, *(f"{behind_rate(rows, trials, *case):.1%}" for case in cases.values())] for rows in (2, 5, 8)]
    show(["Rows", *cases], rows)


if __name__ == "__main__":
    main()
