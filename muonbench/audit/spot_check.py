"""The statistics of `muonbench verify`: how many claimed survivors to attack again, and how many of them may fall."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom, hypergeom

FALSE_ALARMS, POWER, TO_CATCH = 0.01, 0.95, 0.02
"""An honest record fails at most once in 100, and one that is 2 points too high is caught 95 times in 100."""
NOISE, UNION_NOISE, RANDOMISED_NOISE = 0.003, 0.005, 0.02
"""The share of all images that one seed of a suite may leave standing and another break."""


@dataclass(frozen=True)
class SpotCheck:
    """The test of one claim: that `survivors` of `images` are robust."""

    images: int
    survivors: int
    noise: float
    alpha: float

    def allowed(self, size: int) -> int:
        """The most that noise explains, among `size` survivors."""
        rate = min(0.5, self.noise * self.images / max(self.survivors, 1))
        return int(binom.ppf(1 - self.alpha, size, rate))

    def _power(self, size: int, false_claims: np.ndarray | int) -> np.ndarray:
        return hypergeom.sf(self.allowed(size), self.survivors, false_claims, size)

    def default_size(self) -> int:
        """About the smallest that has the power; all the survivors if none has."""
        false_claims, size = min(self.survivors, math.ceil(TO_CATCH * self.images - 1e-9)), 20
        while size < self.survivors and self._power(size, false_claims) < POWER + 0.01:
            size += max(1, size // 20)
        return min(size, self.survivors)

    def could_miss(self, size: int) -> float:
        """The largest overstatement, as a share of all images, that is caught less often than 95 times in 100."""
        low, high = 0, self.survivors + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._power(size, middle) >= POWER else (middle, high)
        return low / self.images
