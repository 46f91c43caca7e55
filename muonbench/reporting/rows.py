"""A record as one row for each image."""

from collections.abc import Iterator, Sequence
from typing import Any

from muonbench.formats.record import Record
from muonbench.formats.threat import format_radius


def _columns(record: Record, labels: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
    data = record.data
    samples = range(record.samples)

    def bools(mask: int) -> list[bool]:
        return [bit == "1" for bit in reversed(f"{mask:0{record.samples}b}")]

    yield "sample", data.positions or samples
    if data.files:
        yield "file", data.files
    yield "label", labels
    if data.class_names:
        yield "class", [data.class_name(label) for label in labels]
    yield "correct", bools(record.correct)
    for entry in record.outcomes:
        is_largest = entry is record.headline[entry.norm]
        name = entry.norm if is_largest else f"{entry.norm}_{format_radius(entry.threat.radius)}"
        yield f"robust_{name}", bools(entry.survived)
        if entry.predicted is not None:
            yield f"predicted_{name}", list(map(entry.predicted_by_sample.get, samples))
        if entry.certified is not None:
            yield f"certified_{name}", bools(entry.certified)
        if entry.distance is not None:
            yield f"distance_{name}", entry.distance
    for metric in record.metrics.values():
        if metric.kind == "union":
            yield "robust_union", bools(metric.mask)
        elif metric.kind == "average":
            yield f"accuracy_{metric.name}", metric.scores()


def sample_rows(record: Record, labels: Sequence[int]) -> list[dict[str, Any]]:
    """A norm's columns are at its largest radius, and those of a smaller one end with it, as `robust_l2_0.25` does."""
    columns = dict(_columns(record, labels))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
