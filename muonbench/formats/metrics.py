"""An accuracy of a record. Tables, the gate and `verify` read these, and need not know the threats behind them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Literal

from muonbench.formats.masks import members
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.threat import Threat

if TYPE_CHECKING:
    from muonbench.formats.record import Record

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
    threats: tuple[Threat, ...] = ()
    """What it was measured under."""

    @property
    def is_searched(self) -> bool:
        """Whether it depends on the strength of the attacks."""
        return self.kind in ("worst-case", "union")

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


Measure = Callable[["Record", Sequence[Outcomes]], Iterable[Metric]]
"""Takes a record, and the outcomes of some of its threats at one size each."""

MEASURES: list[Measure] = []
"""All that a record is measured by, in the order of a table. The gate holds whatever is here to the baseline."""


def measure(function: Measure) -> Measure:
    MEASURES.append(function)
    return function


def _in_all(name: str, kind: Kind, samples: int, masks: dict[Threat, int]) -> Metric:
    """The samples that count under every one of these threats."""
    title = f"{name.capitalize()} ({', '.join(map(str, masks))})"
    return Metric(name, title, kind, samples, (reduce(and_, masks.values()),), tuple(masks))


@measure
def _clean(record: "Record", entries: Sequence[Outcomes]) -> Iterator[Metric]:
    yield Metric("clean", "Clean", "clean", record.samples, (record.correct,))


@measure
def _worst_cases(record: "Record", entries: Sequence[Outcomes]) -> Iterator[Metric]:
    for entry in entries:
        yield Metric(entry.norm, str(entry.threat), "worst-case", record.samples, (entry.survived,), (entry.threat,))


@measure
def _union(record: "Record", entries: Sequence[Outcomes]) -> Iterator[Metric]:
    if entries:
        yield _in_all("union", "union", record.samples, {entry.threat: entry.survived for entry in entries})


@measure
def _certified(record: "Record", entries: Sequence[Outcomes]) -> Iterator[Metric]:
    proved = {entry.threat: entry.certified for entry in entries if entry.certified is not None}
    if proved:
        yield _in_all("certified", "certified", record.samples, proved)


@measure
def _averages(record: "Record", entries: Sequence[Outcomes]) -> Iterator[Metric]:
    for average in record.averages:
        masks = tuple(average.parts.values())
        yield Metric(average.name, average.title, "average", record.samples, masks, (average.threat,))
