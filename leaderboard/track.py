"""What the page says about one study's records. Comparisons are of the runs' best checkpoints."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from muonbench.formats.metrics import Metric
from muonbench.formats.threat import norm_name
from muonbench.reporting.figures import draw_all
from muonbench.reporting.grids import accuracy_grids
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import norms_label, optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.seeds import Method, methods, seeds_table
from muonbench.reporting.sources import collect
from muonbench.reporting.stats import Gap
from muonbench.reporting.table import Table

_LEFT_OUT = {"Training", "Architecture", "Training norms", "Extra data", "Best known", "To settle"}
"""The runs shared their machine, so their whole times mislead. The other columns say little here."""


def _shown(table: Table) -> Table:
    return table.with_columns([name for name in table.columns if name not in _LEFT_OUT])


def _rivals(board: Board) -> dict[str, Method]:
    return {method.label: method for method in sorted(methods(board), key=lambda method: method.label)}


class Track:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report = Report(collect([folder]))
        self.tuning = {optimizer_label(result.recipe): result for result in self.report.sources.tuning.values()}
        under_fast = (board for board in self.report.boards if board.rows[0].record.protocol.suite == "fast")
        self.fast = max(under_fast, key=lambda board: board.rows[0].record.samples)
        """The study's main test, which has the most images."""
        self.rivals = _rivals(self.fast)

    @property
    def unseen(self) -> Board:
        """The test under the threats that no run trains against."""
        return next(board for board in self.report.boards if "patch" in board.metrics)

    def _histories(self, name: str, column: str) -> list[list[float]]:
        """For each seed, the column's value in each epoch."""
        return [record.training.history[column] for record in self.rivals[name].records["best"]]

    def seconds_an_epoch(self, name: str) -> float:
        """The fastest, without validation, as the runs shared their machine."""
        runs = zip(self._histories(name, "seconds"), self._histories(name, "validation_seconds"), strict=True)
        return min(
            end - start - (validating or 0)
            for clock, validations in runs
            for (start, end), validating in zip(pairwise([0, *clock]), validations, strict=True)
        )

    def over_seeds(self) -> Table:
        return _shown(seeds_table(self.fast, "best"))

    def unseen_threats(self) -> Table:
        """In the order of the main table."""
        table = seeds_table(self.unseen, "best")
        table = replace(table, rows=sorted(table.rows, key=lambda row: -self.union(row[0])))
        return table.with_columns(["Optimizer", "Clean", "L0", "Patch", "Spatial", "Corruptions"])

    def best_and_last(self) -> Table:
        (table,) = accuracy_grids(self.fast)
        return table

    def run(self, name: str, norms: str) -> Method:
        """In a study with several sets of training norms."""
        return next(each for each in methods(self.fast) if (each.label, norms_label(each.recipe)) == (name, norms))

    def union(self, name: str) -> float:
        """In percent, as the mean over seeds."""
        return 100 * fmean(self.rivals[name].shares("best", "union"))

    def overfitting(self, name: str, norms: str = "L∞+L1") -> float:
        """Best minus last in points, in the norm that the run trains against, or in the union if there are several."""
        return 100 * self.run(name, norms).best_minus_last("union" if "+" in norms else norm_name(norms))

    def _scores(self, name: str, threat: str | None) -> list[Metric]:
        rivals = _rivals(self.unseen) if threat else self.rivals
        return rivals[name].metrics("best", threat or self.fast.score)

    def lead(self, other: str, track: "Track | None" = None, threat: str | None = None) -> Gap:
        """Muon's, over an optimizer of this track or of another with the same images.

        It is in the main test's score, unless `threat` names one of the unseen threats.
        """
        return Gap.between(self._scores("Muon", threat), (track or self)._scores(other, threat))

    def gap(self, other: str, track: "Track | None" = None, threat: str | None = None) -> str:
        lead = self.lead(other, track, threat)
        points = (100 * each for each in (lead.size, *lead.interval))
        return "{:+.1f} ({:.1f} to {:.1f})".format(*points).replace("-", "−")

    def chosen(self, option: str) -> str:
        return ", ".join(f"{result.chosen[option]:g} for {name}" for name, result in self.tuning.items())

    def condition(self, name: str) -> float:
        """The mean condition number of the weight matrices at the end of a run, with the first and the last layer."""
        return fmean(history[-1] for history in self._histories(name, "condition_mean"))

    def epoch_seconds(self) -> str:
        return ", ".join(f"{self.seconds_an_epoch(name):.0f} s with {name}" for name in self.rivals)

    def draw(self, figures: Path) -> None:
        figures.mkdir(parents=True, exist_ok=True)
        for drawn in draw_all(self.report):
            if drawn.name in ("accuracy", "radius", "tuning"):
                (figures / f"{drawn.name}.png").write_bytes(drawn.content)
