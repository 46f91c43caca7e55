"""Accuracy by class. A mean can hide a class that has no robustness at all."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from muonbench.errors import MuonbenchError
from muonbench.formats.confusions import confusions
from muonbench.formats.masks import members
from muonbench.formats.metrics import Metric
from muonbench.formats.record import MAX_LISTED, Record
from muonbench.formats.threat import label
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.table import Number, Table, percent, whole

_MOST_CONFUSIONS = 10


class ClassAccuracy(NamedTuple):
    share: float
    images: int
    name: str


def _no_labels(record: Record) -> str:
    remedy = f"Only a record of at most {MAX_LISTED:,} images has them" if record.samples > MAX_LISTED else ""
    return f"The record of {record.model.name} has no labels, so it has no figures by class. " + (
        remedy or "Attack again with --overwrite"
    )


def by_class(record: Record, metric: Metric) -> dict[int, ClassAccuracy]:
    """The accuracy of each class. A class without images is left out."""
    if not (labels := record.data.labels):
        raise MuonbenchError(_no_labels(record))
    hits = Counter(labels[sample] for mask in metric.masks for sample in members(mask))
    return {
        number: ClassAccuracy(hits[number] / images / len(metric.masks), images, record.data.class_name(number))
        for number, images in sorted(Counter(labels).items())
    }


def balanced(record: Record, metric: Metric) -> float:
    """The mean of the classes' accuracies."""
    return fmean(each.share for each in by_class(record, metric).values())


def class_tables(board: Board) -> Iterator[Table]:
    columns = ["Class", "Images", *map(label, board.metrics)]
    for row in board.rows:
        title = f"By class, {row.flagged_name}: {board.title}"
        if not row.record.data.labels:
            yield Table(title, columns, [], [f"{_no_labels(row.record)}."])
            continue
        shares = {metric: by_class(row.record, row.record.metrics[metric]) for metric in board.metrics}
        rows = [
            [ranked.name, whole(ranked.images), *(percent(each[number].share) for each in shares.values())]
            for number, ranked in sorted(shares[board.score].items(), key=lambda item: item[1].share)
        ]
        yield Table(title, columns, rows, ["Accuracy in percent, with the least robust class first."])


def confusion_tables(board: Board) -> Iterator[Table]:
    columns = ["True class", "Taken for", "Images", "Share of the class (%)"]
    note = "An image counts for the counterexample that was kept, though it may also be turned into other classes."
    for row in board.rows:
        rows = [
            [each.true, each.predicted, whole(each.images), Number(f"{100 * each.share:.1f}", each.share)]
            for each in confusions(row.record)[:_MOST_CONFUSIONS]
        ]
        if rows:
            yield Table(f"Commonest mistakes under attack, {row.flagged_name}: {board.title}", columns, rows, [note])
