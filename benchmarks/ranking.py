"""A seeded simulation of a table's test: how often it calls any of several equally good rows behind the leader."""

import numpy as np

from benchmarks.measure import show
from muonbench.formats.masks import to_mask
from muonbench.formats.metrics import Metric
from muonbench.reporting.stats import ALPHA, Change, against_the_best, p_method_behind

SAMPLES, ACCURACY = 1000, 0.4
CHURN = 0.2
"""The share of the images whose difficulty is a model's own. On the others, all models agree."""
SEEDS, SEED_SPREAD = 3, 0.005


def _runs(masks: list[int]) -> list[Metric]:
    return [Metric("union", "", "union", 0, (mask,)) for mask in masks]


def _survivors(random: np.random.Generator, common: np.ndarray, accuracy: float) -> int:
    difficulty = np.where(random.random(SAMPLES) < CHURN, random.random(SAMPLES), common)
    return to_mask((difficulty < accuracy).tolist())


def behind_rate(rows: int, trials: int, over_seeds: bool = False, gap: float = 0) -> float:
    """The share of tables with any row behind. With a `gap`, one row's accuracy is truly lower by that much."""
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        common, accuracies = random.random(SAMPLES), [ACCURACY] * (rows - 1) + [ACCURACY - gap]
        shifts = random.normal(0, SEED_SPREAD, (rows, SEEDS)) if over_seeds else np.zeros((rows, 1))
        table = [[_survivors(random, common, a + s) for s in own] for a, own in zip(accuracies, shifts, strict=True)]
        leader, *others = sorted(table, key=lambda masks: -sum(map(int.bit_count, masks)))
        p_values = [
            p_method_behind(_runs(leader), _runs(o)) if over_seeds else Change.between(*leader, *o).p_drop
            for o in others
        ]
        count += min(against_the_best(p_values)) < ALPHA
    return count / trials


def main(trials: int = 2000) -> None:
    cases = {"Checkpoints": (False, 0), "Methods, 3 seeds": (True, 0), "Checkpoints, one 5 points lower": (False, 0.05)}
    rows = [[rows, *(f"{behind_rate(rows, trials, *case):.1%}" for case in cases.values())] for rows in (2, 4, 8, 24)]
    show(["Rows", *cases], rows)


if __name__ == "__main__":
    main()
