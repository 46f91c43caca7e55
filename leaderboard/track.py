"""What the page says about one study's records. Every comparison is of the runs' best checkpoints."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from muonbench.formats.threat import label
from muonbench.reporting.figures import draw_all
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.seeds import methods, seeds_table
from muonbench.reporting.sources import collect
from muonbench.reporting.stats import Gap
from muonbench.reporting.table import Number, Table, percent, whole

_LEFT_OUT = {"Training", "Architecture", "Training norms", "Extra data", "Best known", "To settle"}
"""The runs shared their machine, so their whole times mislead. The other columns say little here."""


def _shown(table: Table) -> Table:
    return table.with_columns([name for name in table.columns if name not in _LEFT_OUT])


class Track:
    def __init__(self, folder: Path) -> None:
        self.folder, self.report = folder, Report(collect([folder]))
        self.tuning = {optimizer_label(result.recipe): result for result in self.report.sources.tuning.values()}
        self.fast = self._board("fast")
        self.rivals = {method.label: method for method in sorted(methods(self.fast), key=lambda method: method.label)}

    def _board(self, suite: str) -> Board:
        """The one in all norms, which has no curves."""
        protocols = ((board, board.rows[0].record.protocol) for board in self.report.boards)
        return next(board for board, protocol in protocols if protocol.suite == suite and not protocol.curve)

    def _histories(self, name: str, column: str) -> list[list[float]]:
        """For each seed, the column's value in each epoch."""
        return [record.training.history[column] for record in self.rivals[name].records["best"]]

    def _unions(self, name: str) -> list[float]:
        """By epoch, the validation union's mean over seeds."""
        return [fmean(values) for values in zip(*self._histories(name, "val_union"), strict=True)]

    def _epoch_seconds(self, name: str) -> float:
        """The median, without validation."""
        runs = zip(self._histories(name, "seconds"), self._histories(name, "validation_seconds"), strict=True)
        return median(
            end - start - validating
            for clock, validations in runs
            for (start, end), validating in zip(pairwise([0, *clock]), validations, strict=True)
        )

    def over_seeds(self) -> Table:
        return _shown(seeds_table(self.fast, "best"))

    def gap(self, other: str, track: "Track | None" = None) -> str:
        """Muon's lead over an optimizer of this track, or of another with the same images, with its 95% interval."""
        pair = self.rivals["Muon"], (track or self).rivals[other]
        gap = Gap.between(*(method.metrics("best", self.fast.score) for method in pair))
        return "{:+.1f} points ({:.1f} to {:.1f})".format(*(100 * each for each in (gap.size, *gap.interval)))

    def chosen(self, option: str) -> str:
        return ", ".join(f"{result.chosen[option]:g} for {name}" for name, result in self.tuning.items())

    def spectra(self) -> Table:
        rows = [
            [name, self.conditions(name), percent(fmean(self.rivals[name].shares("best", self.fast.score)))]
            for name in self.rivals
        ]
        return Table("", ["Optimizer", "Mean condition number", label(self.fast.score)], rows)

    def passes(self, other: str) -> int:
        """The first epoch at which Muon's validation union is at least the other's highest."""
        return next(epoch for epoch, value in enumerate(self._unions("Muon"), 1) if value >= max(self._unions(other)))

    def conditions(self, name: str) -> str:
        values = [history[-1] for history in self._histories(name, "condition_mean")]
        return f"{fmean(values):.0f}" + f" ({min(values):.0f} to {max(values):.0f})" * (len(values) > 1)

    def at_equal_time(self) -> Table:
        """Each optimizer's best validation union by the time that Muon has finished."""
        seconds = {name: self._epoch_seconds(name) for name in self.rivals}
        rows = []
        for name, own in seconds.items():
            unions = self._unions(name)
            epochs = min(len(unions), round(len(unions) * seconds["Muon"] / own))
            rows.append([name, Number(f"{own:.0f}", own), whole(epochs), percent(max(unions[:epochs]))])
        return Table("", ["Optimizer", "Seconds an epoch", "Epochs in that time", "Validation union"], rows)

    def fast_against_autoattack(self) -> Table:
        """Both suites take the first test images, so the longer record's masks cover the shorter one's."""
        longer, rows = {record.model.weights_sha256: record for record in self.fast.ranked}, []
        for record in sorted(self._board("full").ranked, key=lambda record: record.model.name):
            for norm, outcomes in record.headline.items():
                ours = longer[record.model.weights_sha256].masks[norm] & (1 << record.samples) - 1
                theirs = outcomes.attacks["autoattack"]
                counts = (whole(mask.bit_count()) for mask in (ours, theirs, ours & ~theirs))
                rows.append([record.model.name, label(norm), *counts])
        return Table("", ["Run", "Norm", "Fast", "AutoAttack", "Broken only by AutoAttack"], rows)

    def draw(self, figures: Path) -> None:
        figures.mkdir(parents=True, exist_ok=True)
        for drawn in draw_all(self.report):
            if drawn.name in ("accuracy", "radius", "tuning"):
                (figures / f"{drawn.name}.png").write_bytes(drawn.content)
