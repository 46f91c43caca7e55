"""The statistics of `muonbench verify`: how many claimed survivors to attack again, and how many of them may fall."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from scipy.stats import binom, hypergeom

FALSE_ALARMS = 0.01
"""The chance that an honest record fails."""
TO_CATCH = 0.02
"""The overstatement, as a share of all images, that the default sample is chosen to catch."""
POWER = 0.95
"""The chance that it is caught."""
NOISE = 0.003
"""The share of all images that one seed of a suite may leave standing and another break, under one threat."""
UNION_NOISE = 0.005
RANDOMISED_NOISE = 0.02


@dataclass(frozen=True)
class SpotCheck:
    """The test of one claim: that `survivors` of `images` are robust."""

    images: int
    survivors: int
    noise: float
    alpha: float

    def allowed(self, size: int) -> int:
        """The most images that may fall by noise alone, among `size` survivors."""
        rate = min(0.5, self.noise * self.images / max(self.survivors, 1))
        return int(binom.ppf(1 - self.alpha, size, rate))

    def _power(self, size: int, false_claims: int) -> float:
        return float(hypergeom.sf(self.allowed(size), self.survivors, false_claims, size))

    def default_size(self) -> int:
        """About the smallest sample that has the power, or all the survivors if none has."""
        false_claims = min(self.survivors, math.ceil(TO_CATCH * self.images - 1e-9))
        size = 20
        while size < self.survivors and self._power(size, false_claims) < POWER + 0.01:
            size += max(1, size // 20)
        return min(size, self.survivors)

    def could_miss(self, size: int) -> float:
        """The largest overstatement, as a share of all images, that is caught less often than 95 times in 100."""
        false_claims = range(1, self.survivors + 1)
        missed = bisect_left(false_claims, POWER, key=lambda count: self._power(size, count))
        return missed / self.images
