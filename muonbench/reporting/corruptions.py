"""Accuracy by corruption and severity."""

from collections.abc import Iterator
from statistics import fmean

from muonbench.formats.corruptions import GENERATED, by_corruption, mean_corruption_error
from muonbench.formats.outcomes import Average
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.table import NONE, Table, percent


def corruption_tables(board: Board) -> Iterator[Table]:
    for row in board.rows:
        for average in row.record.averages:
            table = by_corruption(average, row.record.samples)
            levels = list(dict.fromkeys(level for shares in table.values() for level in shares))
            table["Mean"] = {level: fmean(each[level] for each in table.values() if level in each) for level in levels}
            rows = []
            for name, shares in table.items():
                cells = [percent(shares[level]) if level in shares else NONE for level in levels]
                rows.append([name, *cells, percent(fmean(shares.values()))])
            columns = ["Corruption", *(f"Severity {level}" if level else "Accuracy" for level in levels), "Mean"]
            notes = ["Accuracy in percent.", *average_notes(average, row.record.samples)]
            yield Table(f"{average.title}, {row.flagged_name}: {board.title}", columns, rows, notes)


def average_notes(average: Average, samples: int) -> list[str]:
    if average.source == GENERATED:
        return ["The corruptions were generated with ImageNet-C's constants, so they compare with no published figure."]
    error = mean_corruption_error(average, samples)
    return [] if error is None else [f"mCE, the error as a share of AlexNet's published one: {error:.2%}."]
