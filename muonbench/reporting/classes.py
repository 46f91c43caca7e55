"""Accuracy by class. A mean can hide a class that has no robustness at all."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from muonbench.errors import MuonbenchError
from muonbench.formats.record import MAX_LISTED, Record, members
from muonbench.formats.threat import label
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.table import Table, percent, whole


class ClassAccuracy(NamedTuple):
    share: float
    images: int
    name: str


def _no_labels(record: Record) -> str:
    remedy = f"Only a record of at most {MAX_LISTED:,} images has them" if record.samples > MAX_LISTED else ""
    return f"The record of {record.model.name} has no labels, so it has no figures by class. " + (
        remedy or "Attack again with --overwrite"
    )


def by_class(record: Record, mask: int) -> dict[int, ClassAccuracy]:
    """The share of each class that is in `mask`. A class without images is left out."""
    if not (labels := record.data.labels):
        raise MuonbenchError(_no_labels(record))
    hits = Counter(labels[sample] for sample in members(mask))
    return {
        own: ClassAccuracy(hits[own] / images, images, record.data.class_name(own))
        for own, images in sorted(Counter(labels).items())
    }


def class_tables(board: Board) -> Iterator[Table]:
    for row in board.rows:
        title, columns = f"By class, {row.flagged_name}: {board.title}", ["Class", "Images", *map(label, board.metrics)]
        if not row.record.data.labels:
            yield Table(title, columns, [], [f"{_no_labels(row.record)}."])
            continue
        shares = [by_class(row.record, row.record.masks[metric]) for metric in board.metrics]
        rows = [
            [own.name, whole(own.images), *(percent(each[number].share) for each in shares)]
            for number, own in sorted(shares[-1].items(), key=lambda item: item[1].share)
        ]
        yield Table(title, columns, rows, ["Accuracy in percent, with the least robust class first."])
