"""Methods compared over their seeds: the only ground for a claim about an optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from muonbench.formats.identity import method_key
from muonbench.formats.manifest import RunInfo
from muonbench.formats.metrics import Metric
from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.reporting.leaderboard import Board, flagged, ranking_label, versus_leader
from muonbench.reporting.methods import Recipe, grouped, method_labels, norms_label
from muonbench.reporting.stats import against_the_best, p_method_behind
from muonbench.reporting.table import ColumnNote, Table, duration, mean_and_spread, whole


@dataclass
class Method:
    label: str
    key: str
    recipe: Recipe
    records: dict[str, list[Record]] = field(default_factory=dict)
    """By checkpoint, one a seed."""
    seconds: dict[int, float] = field(default_factory=dict)
    """Of training, by seed."""
    competes: bool = True
    """Whether none of its records is unreliable."""

    def metrics(self, checkpoint: str, metric: str) -> list[Metric]:
        return [record.metrics[metric] for record in self.records.get(checkpoint, [])]

    def shares(self, checkpoint: str, metric: str) -> list[float]:
        return [each.share for each in self.metrics(checkpoint, metric)]


def methods(board: Board) -> list[Method]:
    """Of two records of one seed and checkpoint, the lower counts. A method's label shows the flags of all its rows."""
    trained = [(row, row.record.training) for row in board.rows if row.record.training]
    labels, found = method_labels(training for _, training in trained), []
    for key, own in grouped(trained, lambda pair: method_key(pair[1])).items():
        method = Method(flagged(labels[key], (row.record for row, _ in own)), key, own[0][1].recipe)
        method.competes = all(row.competes for row, _ in own)
        # Rows are in descending order, so the lower one comes later and stays.
        ranked = {(row.record.model.checkpoint, t.seed): (row.record, t) for row, t in own if row.rank}
        for (checkpoint, seed), (record, training) in ranked.items():
            method.records.setdefault(checkpoint or "last", []).append(record)
            method.seconds[seed] = training.seconds
        if ranked:
            found.append(method)
    return found


def unranked_notes(board: Board) -> list[str]:
    """For a table of methods, which leaves those rows out."""
    return [f"Left out: {row.flagged_name}." for row in board.rows if row.record.training and not row.rank]


def seeds_table(board: Board, checkpoint: str, diverged: Iterable[RunInfo] = ()) -> Table | None:
    """None unless some method has two seeds."""
    rivals = [method for method in methods(board) if checkpoint in method.records]
    if all(len(method.records[checkpoint]) < 2 for method in rivals):
        return None
    rivals.sort(key=lambda method: -fmean(method.shares(checkpoint, board.score)))
    leader = rivals[0].metrics(checkpoint, board.score)
    p_values = against_the_best(
        [p_method_behind(leader, method.metrics(checkpoint, board.score)) for method in rivals[1:]]
    )
    lost = grouped(diverged, method_key)
    rows = []
    for method, verdict in zip(rivals, ["leader", *map(versus_leader, p_values)], strict=True):
        count, failed = len(method.records[checkpoint]), len(lost.get(method.key, []))
        rows.append(
            [
                *(method.label, str(method.recipe.get("arch")), norms_label(method.recipe)),
                f"{count}; {failed} diverged" if failed else whole(count),
                *(mean_and_spread(method.shares(checkpoint, metric)) for metric in board.metrics),
                verdict if min(count, len(leader)) > 1 else "one seed",
                duration(fmean(method.seconds.values())),
            ]
        )
    columns = ["Optimizer", "Architecture", "Training norms", "Seeds", *map(label, board.metrics), "Test", "Training"]
    behind = (
        f"“Behind”: the gap in {ranking_label(board)} to the leader stands out from both the seeds' spread and the"
        " choice of images."
    )
    notes = ["Mean ± standard deviation over seeds.", ColumnNote(behind, "Test"), *unranked_notes(board)]
    title = f"Over seeds, {checkpoint} checkpoint: {board.title}"
    return Table(title, columns, rows, notes, [method.competes for method in rivals])
