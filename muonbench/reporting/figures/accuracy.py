"""Measured robust accuracy against clean accuracy, the radius, and the cost of training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from muonbench.formats.identity import method_key
from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.reporting.figures.plots import Panel, Plot
from muonbench.reporting.figures.style import Look
from muonbench.reporting.leaderboard import Board, flagged
from muonbench.reporting.methods import compares_methods, grouped, method_labels, setting_among
from muonbench.reporting.report import Report
from muonbench.reporting.stats import wilson

_POINTS = 129


def _curve(record: Record, norm: str) -> tuple[np.ndarray, np.ndarray]:
    """Radii, and the robust samples at each: from the distances if the record has them, else from its threats."""
    entries = [entry for entry in record.outcomes if entry.norm == norm]
    if norm in record.distance:
        end = float(entries[-1].curve_end.radius)
        farthest = max(record.distance[norm])
        radii = np.linspace(0, min(end, 1.05 * farthest) or end, _POINTS, dtype=np.float32)
        return radii, record.samples - np.searchsorted(np.sort(record.distance[norm]), radii, side="right")
    counts = [mask.bit_count() for mask in (record.correct, *(entry.survived for entry in entries))]
    return np.array([0, *(float(entry.threat.radius) for entry in entries)]), np.array(counts)


def _series_names(board: Board) -> list[str]:
    """For each row: its method, which all its seeds share, or the name of a model that was not trained here."""
    runs = [row.record.training for row in board.rows if row.record.training]
    labels = method_labels(runs)
    by_method = compares_methods(runs)
    names = []
    for row in board.rows:
        name = row.name
        if by_method and (run := row.record.training):
            setting = setting_among(run.recipe, (other.recipe for other in runs))
            name = labels[method_key(run)] + (f" ({setting})" if setting else "")
        names.append(flagged(name, [row.record]))
    return names


def _series(board: Board) -> dict[str, list[Record]]:
    pairs = grouped(zip(_series_names(board), board.rows, strict=True), lambda pair: pair[0])
    return {name: [row.record for _, row in same] for name, same in pairs.items()}


def _plot_curves(records: list[Record], norm: str, axes: Axes, look: Look) -> Any:
    """Draws one method: its best checkpoints if it has any, at the radii that all of them have."""
    records = [record for record in records if record.model.checkpoint == "best"] or records
    curves = [_curve(record, norm) for record in records]
    # Beyond its last radius, a record says nothing of its survivors, so the line ends where the first such curve does.
    longest = max(known[-1] for known, _ in curves)
    end = min((known[-1] for known, counts in curves if counts[-1]), default=longest)
    radii = min((known for known, _ in curves), key=lambda known: (len(known), abs(known[-1] - end)))
    radii = radii[radii <= end * (1 + 1e-6)]
    # Between two attacked radii, the accuracy is known only to be at most that at the smaller one.
    shares = [counts[np.searchsorted(known, radii * (1 + 1e-6), "right") - 1] for known, counts in curves]
    percents = 100 * np.array(shares) / records[0].samples
    low = percents.min(0)
    high = percents.max(0)
    if len(records) == 1:
        low, high = 100 * np.array([wilson(count, records[0].samples) for count in shares[0]]).T
    axes.fill_between(radii, low, high, color=look.color, alpha=0.15, linewidth=0)
    return axes.plot(radii, percents.mean(0), markevery=1 + len(radii) // 9, **look._asdict())[0]


def _finish_curves(norm: str, axes: Axes) -> None:
    """An L∞ radius is shown in 255ths, unless it is less than one."""
    axes.set_ylim(0, None)
    levels = 255 * axes.dataLim.xmax
    if norm == "linf" and levels >= 1:
        steps = MaxNLocator(4, steps=[1, 2, 4, 8, 10], integer=True).tick_values(0, levels)
        shown = [step for step in steps if 0 <= step <= 1.0001 * levels]
        axes.set_xticks([step / 255 for step in shown], [f"{step:g}/255" if step else "0" for step in shown])


def _radius_panel(title: str, norm: str, series: Mapping[str, list[Record]]) -> Panel:
    lines = {name: partial(_plot_curves, records, norm) for name, records in series.items()}
    return Panel(title, f"{label(norm)} radius", "Accuracy (%)", lines, partial(_finish_curves, norm))


def curves_of(record: Record, norms: Iterable[str]) -> Plot:
    """One model's accuracy against the radius, with a panel for each norm."""
    series = {flagged(record.model.name, [record]): [record]}
    panels = [_radius_panel("", norm, series) for norm in norms]
    description = "Accuracy against radius. The band is its 95% interval."
    return Plot("radius", description, panels, always_legend=record.unreliable)


def _radius_panels(board: Board) -> Iterator[Panel]:
    """Only records with a curve, or with several radii, are drawn."""
    everything = _series(board)
    for norm in (threat.norm for threat in board.rows[0].record.threats if threat.is_ball):
        curved = {
            name: [record for record in records if len(_curve(record, norm)[0]) > 2]
            for name, records in everything.items()
        }
        if series := {name: records for name, records in curved.items() if records}:
            yield _radius_panel(board.title, norm, series)


def _plot_points(points: list[tuple[float, float]], axes: Axes, look: Look) -> Any:
    across, up = np.array(points).T
    return axes.scatter(across, up, s=18, color=look.color, marker=look.marker, alpha=0.8)


def _scatter_panel(board: Board, x_label: str, place: Callable[[Record], float | None]) -> Panel:
    """Robust accuracy against `place`, for the ranked records that have one."""
    ranked = set(map(id, board.ranked))
    series = {}
    for name, records in _series(board).items():
        points = [
            (across, 100 * record.metrics[board.score].share)
            for record in records
            if id(record) in ranked and (across := place(record)) is not None
        ]
        if points:
            series[name] = partial(_plot_points, points)
    return Panel(board.title, x_label, f"{label(board.score)} (accuracy, %)", series)


def _cost_panel(board: Board) -> Panel:
    def minutes(record: Record) -> float | None:
        return record.training.seconds / 60 if record.training else None

    panel = _scatter_panel(board, "Training (minutes)", minutes)
    panel.finish = lambda axes: axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    return panel


def plots(report: Report) -> Iterator[Plot]:
    trade_offs = [
        _scatter_panel(board, "Clean (accuracy, %)", lambda record: 100 * record.clean_accuracy)
        for board in report.boards
        if len(board.ranked) > 1
    ]
    yield Plot("trade-off", "Robust against clean accuracy. A point is a checkpoint.", trade_offs)
    curves = [panel for board in report.boards for panel in _radius_panels(board)]
    bands = "A band is the range over seeds or, for one model, its 95% interval."
    yield Plot("radius", f"Accuracy against radius. {bands}", curves)
    costs = [_cost_panel(board) for board in report.boards if any(record.training for record in board.ranked)]
    yield Plot("cost", "Robustness against the cost of training. A point is a checkpoint.", costs)
