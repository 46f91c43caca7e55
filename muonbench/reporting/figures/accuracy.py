"""Measured robust accuracy against clean accuracy, the radius, and the cost of training."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from muonbench.formats.identity import method_key
from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.reporting.figures.style import MAX_PANELS, Figures, Look, legend, looks, panels, set_title
from muonbench.reporting.leaderboard import Board, flagged
from muonbench.reporting.methods import compares_methods, grouped, method_labels, setting_label
from muonbench.reporting.report import Report
from muonbench.reporting.stats import wilson

_POINTS = 129


def _curve(record: Record, norm: str) -> tuple[np.ndarray, np.ndarray]:
    """Radii, and the robust samples at each: from the distances if the record has them, else from its threats."""
    entries = [entry for entry in record.outcomes if entry.norm == norm]
    if norm in record.distance:
        end, farthest = float(entries[-1].curve_end.radius), max(record.distance[norm])
        radii = np.linspace(0, min(end, 1.05 * farthest) or end, _POINTS, dtype=np.float32)
        return radii, record.samples - np.searchsorted(np.sort(record.distance[norm]), radii, side="right")
    counts = [mask.bit_count() for mask in (record.correct, *(entry.survived for entry in entries))]
    return np.array([0, *(float(entry.threat.radius) for entry in entries)]), np.array(counts)


def _series_names(board: Board) -> list[str]:
    """For each row: its method, which all its seeds share, or the name of a model that was not trained here."""
    runs = [row.record.training for row in board.rows if row.record.training]
    labels, settings = method_labels(runs), {setting_label(run.recipe) for run in runs}
    by_method = compares_methods(runs)
    names = [
        labels[method_key(run)] + f" ({setting_label(run.recipe)})" * (len(settings) > 1)
        if by_method and (run := row.record.training)
        else row.name
        for row in board.rows
    ]
    return [flagged(name, [row.record]) for name, row in zip(names, board.rows, strict=True)]


def _series(board: Board) -> dict[str, list[Record]]:
    pairs = grouped(zip(_series_names(board), board.rows, strict=True), lambda pair: pair[0])
    return {name: [row.record for _, row in own] for name, own in pairs.items()}


def _plot_curves(axes: Axes, records: list[Record], norm: str, look: Look) -> Any:
    """Of one method: its best checkpoints if it has any, at the radii that all of them have."""
    records = [record for record in records if record.model.checkpoint == "best"] or records
    curves = [_curve(record, norm) for record in records]
    # Beyond its last radius, a record says nothing of its survivors, so the line ends where the first such curve does.
    end = min((own[-1] for own, counts in curves if counts[-1]), default=max(own[-1] for own, _ in curves))
    radii = min((radii for radii, _ in curves), key=lambda own: (len(own), abs(own[-1] - end)))
    radii = radii[radii <= end * (1 + 1e-6)]
    # Between two attacked radii, the accuracy is known only to be at most that at the smaller one.
    shares = [counts[np.searchsorted(own, radii * (1 + 1e-6), "right") - 1] for own, counts in curves]
    percents = 100 * np.array(shares) / records[0].samples
    low, high = percents.min(0), percents.max(0)
    if len(records) == 1:
        low, high = 100 * np.array([wilson(count, records[0].samples) for count in shares[0]]).T
    axes.fill_between(radii, low, high, color=look.color, alpha=0.15, linewidth=0)
    return axes.plot(radii, percents.mean(0), markevery=1 + len(radii) // 9, **look._asdict())[0]


def _ticks_in_255ths(axes: Axes, radius: float) -> None:
    if 255 * radius >= 1:
        steps = MaxNLocator(4, steps=[1, 2, 4, 8, 10], integer=True).tick_values(0, 255 * radius)
        shown = [step for step in steps if 0 <= step <= 255.01 * radius]
        axes.set_xticks([step / 255 for step in shown], [f"{step:g}/255" if step else "0" for step in shown])


def against_radius(report: Report) -> Figures:
    wanted = []
    for board in report.boards:
        for threat in (each for each in board.rows[0].record.threats if each.is_ball):
            curved = {
                name: [record for record in own if len(_curve(record, threat.norm)[0]) > 2]
                for name, own in _series(board).items()
            }
            if series := {name: own for name, own in curved.items() if own}:
                wanted.append((board, threat, series))
    if not wanted:
        return
    palette = looks(name for *_, series in wanted for name in series)
    handles: dict[str, Any] = {}
    figure, boxes = panels(min(len(wanted), MAX_PANELS))
    for axes, (board, threat, series) in zip(boxes, wanted, strict=False):
        handles |= {name: _plot_curves(axes, own, threat.norm, palette[name]) for name, own in series.items()}
        axes.set(xlabel=f"{label(threat.norm)} radius", ylabel="Accuracy (%)", ylim=(0, None))
        set_title(axes, board.title)
        if threat.norm == "linf":
            _ticks_in_255ths(axes, axes.dataLim.xmax)
    legend(figure, handles, report.names)
    yield (
        "radius",
        "Accuracy against radius. A band is the range over seeds or, for one model, its 95% interval.",
        figure,
    )


def _scatter(report: Report, boards: list[Board], across: str, place: Callable[[Record], float | None]) -> Figure:
    """Robust accuracy against `place`, for the ranked records that have one."""
    palette, handles = looks(name for board in boards for name in _series(board)), {}
    figure, boxes = panels(min(len(boards), MAX_PANELS))
    for axes, board in zip(boxes, boards, strict=False):
        ranked = set(map(id, board.ranked))
        for name, records in _series(board).items():
            if own := [record for record in records if id(record) in ranked and place(record) is not None]:
                robust, look = [100 * record.metrics[board.score].share for record in own], palette[name]
                places = np.array([*map(place, own)])
                handles[name] = axes.scatter(places, robust, s=18, color=look.color, marker=look.marker, alpha=0.8)
        axes.set(xlabel=across, ylabel=f"{label(board.score)} accuracy (%)")
        set_title(axes, board.title)
    legend(figure, handles, report.names)
    return figure


def draw(report: Report) -> Figures:
    if boards := [board for board in report.boards if len(board.ranked) > 1]:
        figure = _scatter(report, boards, "Clean accuracy (%)", lambda record: 100 * record.clean_accuracy)
        yield "trade-off", "Robust against clean accuracy; a point is a checkpoint.", figure
    yield from against_radius(report)
    if boards := [board for board in report.boards if any(record.training for record in board.ranked)]:
        figure = _scatter(
            report, boards, "Training time (minutes)", lambda r: r.training.seconds / 60 if r.training else None
        )
        for axes in figure.axes:
            axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        yield "cost", "Robustness against the cost of training; a point is a checkpoint.", figure
