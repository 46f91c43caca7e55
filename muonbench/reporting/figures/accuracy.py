"""Measured accuracy against the radius, and against the cost of training."""

from textwrap import fill

from muonbench.records import Record
from muonbench.reporting.figures.style import MAX_PANELS, Figures, colours, legend, panels
from muonbench.reporting.leaderboard import flagged
from muonbench.reporting.methods import grouped, optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.stats import wilson
from muonbench.specs.manifest import Training
from muonbench.specs.threat import label


def _against_radius(report: Report) -> Figures:
    curves = [
        (board.title, norm, row, entries)
        for board in report.boards
        for row in board.rows
        for norm, entries in grouped(row.record.outcomes, lambda entry: entry.norm).items()
        if len(entries) > 1
    ]
    if not curves:
        return
    groups, palette = grouped(curves, lambda curve: curve[:2]), colours(row.flagged_name for _, _, row, _ in curves)
    figure, boxes = panels(min(len(groups), MAX_PANELS))
    for axes, ((title, norm), own) in zip(boxes, groups.items(), strict=False):
        handles = {}
        for _, _, row, entries in own:
            radii, samples = [0.0, *(float(entry.threat.radius) for entry in entries)], row.record.samples
            counts = [mask.bit_count() for mask in (row.record.correct, *(entry.survived for entry in entries))]
            low, high = ([100 * wilson(count, samples)[side] for count in counts] for side in (0, 1))
            axes.fill_between(radii, low, high, color=palette[row.flagged_name], alpha=0.15, linewidth=0)
            (handles[row.flagged_name],) = axes.plot(
                radii, [100 * c / samples for c in counts], ".-", color=palette[row.flagged_name]
            )
        axes.set(title=fill(title, 50), xlabel=f"{label(norm)} radius", ylabel="Accuracy (%)", ylim=(0, None))
        legend(axes, handles)
    yield "radius", "Accuracy against radius, with 95% intervals.", figure


def _point_label(record: Record, training: Training) -> str:
    return flagged(optimizer_label(training.recipe), [record])


def _against_cost(report: Report) -> Figures:
    boards = {
        board.title: own for board in report.boards if (own := [(r, r.training) for r in board.ranked if r.training])
    }
    if not boards:
        return
    palette = colours(_point_label(*pair) for own in boards.values() for pair in own)
    figure, boxes = panels(min(len(boards), MAX_PANELS))
    for axes, (title, own) in zip(boxes, boards.items(), strict=False):
        handles = {}
        for name, same in sorted(grouped(own, lambda pair: _point_label(*pair)).items()):
            minutes = [training.seconds / 60 for _, training in same]
            unions = [100 * record.robust_accuracy["union"] for record, _ in same]
            handles[name] = axes.scatter(minutes, unions, s=18, color=palette[name], alpha=0.8)
        axes.set(title=fill(title, 50), xlabel="Training time (minutes)", ylabel="Union accuracy (%)")
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        legend(axes, handles)
    yield "cost", "Robustness against the cost of training; a point is a checkpoint.", figure


def draw(report: Report) -> Figures:
    yield from _against_radius(report)
    yield from _against_cost(report)
