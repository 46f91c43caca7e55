"""An accuracy of a record. Tables, the gate and `verify` read these, and need not know the threats behind them."""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Literal

from muonbench.formats.masks import members

Kind = Literal["clean", "worst-case", "union", "average", "certified"]


@dataclass(frozen=True)
class Metric:
    name: str
    """As `check --min` takes it."""
    title: str
    """With the size of its threat, such as `L∞ 8/255`."""
    kind: Kind
    samples: int
    masks: tuple[int, ...]
    """The samples that count. An average has one mask for each version of the images."""

    @property
    def mask(self) -> int:
        """The samples that count in every version."""
        return reduce(and_, self.masks)

    @property
    def count(self) -> float:
        return sum(mask.bit_count() for mask in self.masks) / len(self.masks)

    @property
    def share(self) -> float:
        return self.count / self.samples

    def scores(self) -> list[float]:
        """For each sample, the share of its versions that count."""
        counts = [0] * self.samples
        for mask in self.masks:
            for sample in members(mask):
                counts[sample] += 1
        return [count / len(self.masks) for count in counts]
