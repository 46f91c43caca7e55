"""Measured accuracy against the radius, and against the cost of training."""

from textwrap import fill

import numpy as np

from muonbench.records import Record
from muonbench.reporting.figures.style import MAX_PANELS, Figures, colours, legend, panels
from muonbench.reporting.leaderboard import flagged
from muonbench.reporting.methods import grouped, optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.stats import wilson
from muonbench.specs.manifest import Training
from muonbench.specs.threat import label

_POINTS = 129


def _curve(record: Record, norm: str) -> tuple[np.ndarray, np.ndarray]:
    """Radii, and the robust samples at each: from the distances if the record has them, else from its threats."""
    entries = [entry for entry in record.outcomes if entry.norm == norm]
    if norm in record.distance:
        radii = np.linspace(0, float(entries[-1].threat.radius), _POINTS, dtype=np.float32)
        return radii, record.samples - np.searchsorted(np.sort(record.distance[norm]), radii, side="right")
    counts = [mask.bit_count() for mask in (record.correct, *(entry.survived for entry in entries))]
    return np.array([0, *(float(entry.threat.radius) for entry in entries)]), np.array(counts)


def _against_radius(report: Report) -> Figures:
    curves = [
        (board.title, norm, row)
        for board in report.boards
        for row in board.rows
        for norm in row.record.headline
        if len(_curve(row.record, norm)[0]) > 2
    ]
    if not curves:
        return
    groups, palette = grouped(curves, lambda curve: curve[:2]), colours(row.flagged_name for *_, row in curves)
    figure, boxes = panels(min(len(groups), MAX_PANELS))
    for axes, ((title, norm), own) in zip(boxes, groups.items(), strict=False):
        handles = {}
        for *_, row in own:
            (radii, counts), samples, name = _curve(row.record, norm), row.record.samples, row.flagged_name
            low, high = ([100 * wilson(count, samples)[side] for count in counts] for side in (0, 1))
            axes.fill_between(radii, low, high, color=palette[name], alpha=0.15, linewidth=0)
            (handles[name],) = axes.plot(radii, 100 * counts / samples, color=palette[name])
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
