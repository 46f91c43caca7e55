"""Intervals and tests on per-sample outcomes. A set of samples is an integer mask, as in a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, sqrt
from statistics import NormalDist, variance
from typing import Any

from muonbench.formats.metrics import Metric

ALPHA = 0.05
_MANY = 100
"""Degrees of freedom. More change nothing that matters."""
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


def among(rows: int, p_differ: float) -> float:
    """A pair's two-sided p-value, adjusted as in Tukey's test for being any of the pairs among so many rows.

    The leader is picked from the same data, so every pair counts. Among equally good rows, the chance that any is
    called behind is then the test's level.
    """
    if rows < 3 or not 0 < p_differ < 1:
        return p_differ
    import numpy as np
    from scipy.special import ndtr, ndtri

    lowest, step = np.linspace(-9, 9, 361, retstep=True)
    within = ndtr(lowest - sqrt(2) * ndtri(p_differ / 2)) - ndtr(lowest)
    density = np.exp(-(lowest**2) / 2) / sqrt(2 * np.pi)
    return min(1.0, max(p_differ, 1 - float(rows * step * (density * within ** (rows - 1)).sum())))


def _scores(metric: Metric) -> Any:
    """`Metric.scores`, as an array."""
    import numpy as np

    packed = (np.frombuffer(mask.to_bytes(metric.samples // 8 + 1, "little"), np.uint8) for mask in metric.masks)
    return np.mean([np.unpackbits(each, count=metric.samples, bitorder="little") for each in packed], 0)


@lru_cache(256)
def _critical(methods: int, freedom: float) -> float:
    """Half the width of an interval, in standard errors of a difference."""
    from scipy.stats import studentized_range

    return float(studentized_range.ppf(1 - ALPHA, methods, freedom)) / sqrt(2)


@dataclass(frozen=True)
class Gap:
    """How far one method's mean over seeds lies under another's, as a share of the images.

    Its interval is Games and Howell's, which holds for all pairs of `methods` at once and needs no equal variances.
    Its variance has a part from the seeds, and a part from the choice of images, which more seeds do not shrink.
    """

    size: float
    methods: int
    seeds: tuple[int, int]
    by_run: tuple[float, float]
    """The variance of one run of each method."""
    by_images: float

    @classmethod
    def between(cls, leader: Sequence[Metric], other: Sequence[Metric], methods: int = 2) -> "Gap":
        """Each side has one metric for each of its seeds, and at least two seeds."""
        import numpy as np

        runs = [np.array([*map(_scores, seeds)]) for seeds in (leader, other)]
        images = runs[0].shape[1]
        by_image = runs[0].mean(0) - runs[1].mean(0)
        # The runs of one method differ on single images too. That noise is in both parts, and counts only once.
        noise = sum((each - each.mean(1, keepdims=True)).var(0, ddof=1).mean() / len(each) for each in runs)
        first, second = (float(each.mean(1).var(ddof=1)) for each in runs)
        by_images = max(0.0, float(by_image.var() - noise)) / images
        return cls(float(by_image.mean()), methods, (len(leader), len(other)), (first, second), by_images)

    def _error(self, seeds: tuple[int, int]) -> tuple[float, float]:
        """The standard error, and its degrees of freedom by Welch and Satterthwaite."""
        parts = [spread / count for spread, count in zip(self.by_run, seeds, strict=True)]
        total = sum(parts) + self.by_images
        doubt = sum(part**2 / (count - 1) for part, count in zip(parts, seeds, strict=True))
        freedom = total**2 / doubt if doubt else _MANY
        return sqrt(total), freedom

    @property
    def interval(self) -> tuple[float, float]:
        error, freedom = self._error(self.seeds)
        half = _critical(self.methods, freedom) * error
        return self.size - half, self.size + half

    @property
    def is_settled(self) -> bool:
        """Whether the interval lies above 0. A tail probability costs a tenth of the time of a critical value."""
        from scipy.stats import studentized_range

        error, freedom = self._error(self.seeds)
        if self.size <= _NORMAL.inv_cdf(1 - ALPHA / 2) * error:
            return False
        return not error or bool(studentized_range.sf(sqrt(2) * self.size / error, self.methods, freedom) < ALPHA)

    def seeds_to_settle(self) -> int | None:
        """The seeds of each method that would confirm this gap four times in five. None if it takes more images."""
        least = _critical(self.methods, _MANY) + _NORMAL.inv_cdf(0.8)
        room = (self.size / least) ** 2 - self.by_images
        # Few seeds estimate their own spread badly, which costs about two more.
        return max(min(self.seeds) + 1, ceil(sum(self.by_run) / room) + 2) if room > 0 else None
