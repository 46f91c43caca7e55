"""Tables about one record or one run."""

import math
from collections.abc import Iterator, Mapping

from muonbench.formats.manifest import RunInfo
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat, format_radius, label
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import optimizer_label, setting_label
from muonbench.reporting.table import NONE, Number, Table, percent, whole

_NEARLY_NONE = 0.05


def is_told_by_distance(record: Record) -> bool:
    """Whether it has a curve, and an accuracy too near 0% to tell it from other models."""
    return bool(record.distance) and record.score.share < _NEARLY_NONE


def stage_table(record: Record) -> Table:
    rows = [
        [
            str(entry.threat),
            " ".join(dict.fromkeys((stage.attack, stage.name)))
            + ("" if stage.status == "ran" else f" ({stage.status})"),
            *map(whole, (stage.attacked, stage.new_breaks, stage.forwards, stage.backwards)),
            Number(f"{stage.seconds:.1f}", stage.seconds),
        ]
        for entry in record.outcomes
        for stage in entry.stages
    ]
    return Table("Stages", ["Threat", "Stage", "Attacked", "New breaks", "Forwards", "Backwards", "Seconds"], rows)


def radius_tables(board: Board) -> Iterator[Table]:
    curves = [row for row in board.rows if len(row.record.outcomes) > len(row.record.headline)]
    threats = list(dict.fromkeys(entry.threat for row in curves for entry in row.record.outcomes))
    threats.sort(key=lambda threat: (board.metrics.index(threat.norm), threat.radius))
    rows = []
    for row in curves:
        shares = {e.threat: percent(e.survived.bit_count() / row.record.samples) for e in row.record.outcomes}
        rows.append([row.flagged_name, *(shares.get(threat, NONE) for threat in threats)])
    if rows:
        yield Table(
            f"Accuracy against radius: {board.title}",
            ["Method", *map(str, threats)],
            rows,
            [],
            [row.competes for row in curves],
        )


def distance_text(distance: float, threat: Threat) -> Number:
    """An infinite distance is one beyond the radius of `threat`."""
    if distance == math.inf:
        return Number(f"over {format_radius(threat.radius)}", float(threat.radius))
    return Number(f"{distance:.4g}" + (f" ({255 * distance:.3g}/255)" if threat.norm == "linf" else ""), distance)


def median_text(record: Record, norm: str) -> Number:
    return distance_text(record.median_distance[norm], record.headline[norm].curve_end)


def distance_tables(board: Board) -> Iterator[Table]:
    threats = [threat for threat in board.rows[0].record.threats if threat.is_ball]
    curves = [row for row in board.rows if row.record.distance]
    curves.sort(key=lambda row: [*row.record.median_distance.values()], reverse=True)
    rows = [[row.flagged_name, *(median_text(row.record, each.norm) for each in threats)] for row in curves]
    if rows:
        note = "The radius at which accuracy falls to 50%. A misclassified image has the distance 0."
        yield Table(
            f"Median distance: {board.title}", ["Method", *(label(each.norm) for each in threats)], rows, [note]
        )


def diverged_table(runs: Mapping[str, RunInfo]) -> Table:
    rows = [
        [name, setting_label(run.recipe), optimizer_label(run.recipe), str(run.recipe.get("lr")), whole(run.epoch + 1)]
        for name, run in runs.items()
    ]
    return Table("Runs that diverged", ["Run", "Setting", "Optimizer", "Learning rate", "In epoch"], rows)
