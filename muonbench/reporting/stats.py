"""Intervals and tests on per-sample outcomes. A set of samples is an integer mask, as in a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, sqrt
from statistics import NormalDist, fmean, variance

from muonbench.formats.metrics import Metric

ALPHA = 0.05
_NORMAL = NormalDist()


@lru_cache(4096)
def wilson(count: int, samples: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    from scipy.stats import binomtest

    low, high = binomtest(count, samples).proportion_ci(1 - ALPHA, "wilson")
    return float(low), float(high)


def interval(metric: Metric) -> tuple[float, float]:
    """The versions of one image are far from independent, so an average's interval counts each image once."""
    if len(metric.masks) == 1:
        return wilson(round(metric.count), metric.samples)
    if metric.samples < 2:
        return 0.0, 1.0
    from scipy.special import stdtrit

    half = float(stdtrit(metric.samples - 1, 1 - ALPHA / 2)) * sqrt(variance(metric.scores()) / metric.samples)
    return max(0.0, metric.share - half), min(1.0, metric.share + half)


@dataclass(frozen=True)
class Change:
    """The samples on which two evaluations of the same images disagree. The others say nothing of a difference."""

    lost: int
    gained: int

    @classmethod
    def between(cls, before: int, after: int) -> "Change":
        return cls((before & ~after).bit_count(), (after & ~before).bit_count())

    @classmethod
    def of(cls, before: Metric, after: Metric) -> "Change":
        """Under an average, an image is lost if fewer of its versions are right."""
        if len(before.masks) == 1:
            return cls.between(before.mask, after.mask)
        pairs = list(zip(before.scores(), after.scores(), strict=True))
        return cls(sum(old > new for old, new in pairs), sum(old < new for old, new in pairs))

    def reversed(self) -> "Change":
        return Change(self.gained, self.lost)

    @property
    def p_drop(self) -> float:
        """McNemar's exact test, one-sided: the chance of so few gains if gains and losses were equally likely."""
        from scipy.special import bdtr

        return float(bdtr(self.gained, self.lost + self.gained, 0.5)) if self.lost else 1.0

    @property
    def p_differ(self) -> float:
        return min(1.0, 2 * Change(max(self.lost, self.gained), min(self.lost, self.gained)).p_drop)

    def samples_to_settle(self, samples: int, alpha: float) -> int:
        """How many would confirm a drop of this size four times in five."""
        z = _NORMAL.inv_cdf(1 - alpha) + _NORMAL.inv_cdf(0.8)
        return max(
            samples + 1, ceil(samples * z * z * (self.lost + self.gained) / max(1, self.lost - self.gained) ** 2)
        )


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false difference in one table stays at the test's level."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for smaller, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, p_values[index] * (len(p_values) - smaller)))
    return adjusted


def against_the_best(p_values: Sequence[float]) -> list[float]:
    """From the one-sided p-value of each other row against the leader: each row's p-value for "it is not the best".

    The leader is picked from the same data, so any row could have been the leader. As in multiple comparisons with
    the best, each p-value is therefore multiplied by the number of rivals that its row has. Holm's correction then
    runs over all rows, the leader's too. So the chance that any truly best row is called behind stays under the level.
    """
    return holm([1.0, *(min(1.0, len(p_values) * p_value) for p_value in p_values)])[1:]


def _p_over_seeds(first: Sequence[float], second: Sequence[float]) -> float:
    """Welch's test on the runs' counts."""
    from scipy.stats import ttest_ind_from_stats

    if not (variance(first) or variance(second)):
        return float(first[0] == second[0])
    summaries = (value for counts in (first, second) for value in (fmean(counts), sqrt(variance(counts)), len(counts)))
    return float(ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def _p_over_samples(first: Sequence[int], second: Sequence[int]) -> float:
    """A paired z-test on each sample's outcome, averaged over the runs."""

    def product(left: Sequence[int], right: Sequence[int]) -> float:
        return fmean((a & b).bit_count() for a in left for b in right)

    gap = fmean(map(int.bit_count, first)) - fmean(map(int.bit_count, second))
    squares = product(first, first) - 2 * product(first, second) + product(second, second)
    return 2 * _NORMAL.cdf(-abs(gap) / sqrt(squares)) if squares > 1e-9 else 1.0


def p_methods_differ(first: Sequence[Metric], second: Sequence[Metric]) -> float:
    """From one metric a seed. A gap must stand out from both the choice of seeds and the choice of images."""
    if min(len(first), len(second)) < 2:
        return 1.0
    counts = ([run.count for run in runs] for runs in (first, second))
    masks = ([mask for run in runs for mask in run.masks] for runs in (first, second))
    return max(_p_over_seeds(*counts), _p_over_samples(*masks))


def p_method_behind(leader: Sequence[Metric], other: Sequence[Metric]) -> float:
    """One-sided, for an `other` whose mean is at most the leader's."""
    p_value = p_methods_differ(leader, other)
    return p_value / 2 if p_value < 1 else 1.0
