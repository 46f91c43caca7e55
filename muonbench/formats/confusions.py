"""Which class an attack turned into which."""

from collections import Counter
from typing import NamedTuple

from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import Record


class Confusion(NamedTuple):
    true: str
    predicted: str
    images: int
    share: float
    """Their share of the images of the true class."""


def confusions(record: Record, entry: Outcomes | None = None) -> list[Confusion]:
    """The commonest first: under one threat, or else under all at their largest sizes, with each image and pair once.

    An image counts for the counterexample that was kept, though it may also be turned into other classes. A record
    without labels, or from before version 4, has none.
    """
    labels = record.data.labels
    if not labels:
        return []
    entries = [entry] if entry else record.headline.values()
    found = {pair for each in entries for pair in each.predicted_by_sample.items()}
    counts = Counter((labels[sample], predicted) for sample, predicted in found)
    sizes = Counter(labels)
    name = record.data.class_name
    return [
        Confusion(name(true), name(predicted), images, images / sizes[true])
        for (true, predicted), images in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    ]
