"""Methods compared over their seeds: the only ground for a claim about an optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from muonbench.formats.identity import method_key
from muonbench.formats.manifest import RunInfo
from muonbench.formats.metrics import Metric
from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.reporting.leaderboard import Board, flagged, ranking_label
from muonbench.reporting.methods import Recipe, grouped, method_labels, norms_label, optimizer_label
from muonbench.reporting.stats import Gap
from muonbench.reporting.table import NONE, ColumnNote, Number, Table, duration, mean_and_spread, whole

SETTING = ("Architecture", "Training norms")
"""The columns that say what a method was tried on."""


@dataclass
class Method:
    label: str
    key: str
    recipe: Recipe
    records: dict[str, list[Record]] = field(default_factory=dict)
    """By checkpoint, the record of each seed."""
    seconds: dict[int, float] = field(default_factory=dict)
    """The training time of each seed."""
    competes: bool = True
    """Whether none of its records is unreliable."""
    short_label: str = ""
    """The label without its options, for a table that has columns for those."""

    def metrics(self, checkpoint: str, metric: str) -> list[Metric]:
        return [record.metrics[metric] for record in self.records.get(checkpoint, [])]

    def shares(self, checkpoint: str, metric: str) -> list[float]:
        return [each.share for each in self.metrics(checkpoint, metric)]

    def best_minus_last(self, metric: str) -> float | None:
        """What robust overfitting costs, over the seeds that have records of both checkpoints."""

        def by_seed(checkpoint: str) -> dict[int, float]:
            records = self.records.get(checkpoint, [])
            return {each.training.seed: each.metrics[metric].share for each in records if each.training}

        best = by_seed("best")
        last = by_seed("last")
        lost = [best[seed] - last[seed] for seed in best if seed in last]
        return fmean(lost) if lost else None


def methods(board: Board) -> list[Method]:
    """If a seed has two records of one checkpoint, the lower counts. A label shows the flags of all its rows."""
    trained = [(row, row.record.training) for row in board.rows if row.record.training]
    labels = method_labels(training for _, training in trained)
    found = []
    for key, runs in grouped(trained, lambda pair: method_key(pair[1])).items():
        records = [row.record for row, _ in runs]
        recipe = runs[0][1].recipe
        name = labels[key] if board.compares_methods else records[0].model.name
        method = Method(flagged(name, records), key, recipe)
        method.short_label = flagged(optimizer_label(recipe) if board.compares_methods else name, records)
        method.competes = all(row.competes for row, _ in runs)
        # Rows are in descending order, so the lower one comes later and stays.
        ranked = {(row.record.model.checkpoint, t.seed): (row.record, t) for row, t in runs if row.rank}
        for (checkpoint, seed), (record, training) in ranked.items():
            method.records.setdefault(checkpoint or "last", []).append(record)
            method.seconds[seed] = training.seconds
        if ranked:
            found.append(method)
    return found


def unranked_notes(board: Board) -> list[str]:
    """For a table of methods, which leaves those rows out."""
    return [f"Left out: {row.flagged_name}." for row in board.rows if row.record.training and not row.rank]


def _gap_cells(gap: Gap | None) -> list[str]:
    if gap is None:
        return [NONE, "one seed", NONE]
    low, high = gap.interval
    seeds = gap.seeds_to_settle()
    size = Number(f"{100 * gap.size:.1f} ({100 * low:.1f} to {100 * high:.1f})", gap.size)
    needed = "more images" if seeds is None else f"{seeds} seeds" if seeds <= 100 else "over 100 seeds"
    return [size, "behind", NONE] if gap.is_settled else [size, "tied", needed]


def _points(share: float | None) -> str:
    return NONE if share is None else Number(f"{100 * share:.2f}", share)


def seeds_table(board: Board, checkpoint: str, diverged: Iterable[RunInfo] = ()) -> Table | None:
    """None unless some method has two seeds."""
    rivals = [method for method in methods(board) if checkpoint in method.records]
    if all(len(method.records[checkpoint]) < 2 for method in rivals):
        return None
    rivals.sort(key=lambda method: -fmean(method.shares(checkpoint, board.score)))
    leader = rivals[0].metrics(checkpoint, board.score)
    gaps = [
        Gap.between(leader, other, len(rivals)) if min(len(other), len(leader)) > 1 else None
        for other in (method.metrics(checkpoint, board.score) for method in rivals[1:])
    ]
    tests = [[NONE, "leader" if len(leader) > 1 else "one seed", NONE], *map(_gap_cells, gaps)]
    lost = grouped(diverged, method_key)
    rows = []
    for method, test in zip(rivals, tests, strict=True):
        count = len(method.records[checkpoint])
        failed = len(lost.get(method.key, []))
        rows.append(
            [
                *(method.label, str(method.recipe.get("arch")), norms_label(method.recipe)),
                f"{count}; {failed} diverged" if failed else whole(count),
                *(mean_and_spread(method.shares(checkpoint, metric)) for metric in board.metrics),
                *test,
                _points(method.best_minus_last(board.score)) if checkpoint == "best" else NONE,
                duration(fmean(method.seconds.values())),
            ]
        )
    columns = ["Optimizer", *SETTING, "Seeds", *map(label, board.metrics)]
    columns += ["Gap", "Test", "To settle", "Best − last", "Training"]
    gap = (
        f"Gap: the points in {ranking_label(board)} behind the leader, with 95% intervals that hold for all rows at"
        " once and allow for both the seeds and the choice of images. “Behind”: the interval lies above 0."
    )
    notes = [
        "Mean ± standard deviation over seeds.",
        ColumnNote(gap, "Gap"),
        ColumnNote("To settle: the seeds that would confirm a gap of this size four times in five.", "To settle"),
        *unranked_notes(board),
    ]
    title = f"Over seeds, {checkpoint} checkpoint: {board.title}"
    competes = [method.competes for method in rivals]
    return Table(title, columns, rows, notes, competes, context=SETTING).without_blank_columns()
