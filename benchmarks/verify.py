"""A seeded simulation of `muonbench verify`: how often an honest record passes, and how often an inflated one fails."""

import numpy as np

from benchmarks.measure import show
from muonbench.audit.spot_check import FALSE_ALARMS, NOISE, TO_CATCH, UNION_NOISE, SpotCheck


def spot_checks(images: int, survivors: dict[str, int]) -> dict[str, SpotCheck]:
    """As `verify` plans them, by the name of each claim."""
    noises = {name: UNION_NOISE if name == "Union" else NOISE for name in survivors}
    return {
        name: SpotCheck(images, count, noises[name], FALSE_ALARMS / len(noises)) for name, count in survivors.items()
    }


def pass_rate(images: int, accuracy: float, norms: int, inflated: float, noise: float, trials: int) -> float:
    """In each norm, a share `noise` of all images survived by luck, and in the union 5/3 as many.

    The record also claims `inflated` of all images more, in its first norm and so in the union.
    """
    random, false = np.random.default_rng(0), round(inflated * images)
    survivors = round(accuracy * images) + false
    names = [*map(str, range(norms)), *["Union"] * (norms > 1)]
    plans = spot_checks(images, dict.fromkeys(names, survivors))
    passed = np.ones(trials, bool)
    for name, plan in plans.items():
        share = noise * (5 / 3 if name == "Union" else 1)
        falls = random.binomial(images, share, trials) + false * (name in ("0", "Union"))
        size = plan.default_size()
        passed &= random.hypergeometric(falls, survivors - falls, size) <= plan.allowed(size)
    return float(passed.mean())


def main(trials: int = 20_000) -> None:
    rows = []
    for images, accuracy in ((200, 0.4), (1000, 0.4), (2000, 0.25), (10_000, 0.4), (10_000, 0.9)):
        for norms in (1, 3):
            plans = spot_checks(images, dict.fromkeys(map(str, range(norms + (norms > 1))), round(accuracy * images)))
            honest = pass_rate(images, accuracy, norms, 0, NOISE, trials)
            caught = 1 - pass_rate(images, accuracy, norms, TO_CATCH, 0, trials)
            size = plans["0"].default_size()
            rows.append([f"{images:,}", f"{accuracy:.0%}", norms, size, f"{honest:.1%}", f"{caught:.1%}"])
    show(["Images", "Accuracy", "Norms", "Attacked in a norm", "Honest passes", "2 points too high is caught"], rows)


if __name__ == "__main__":
    main()
