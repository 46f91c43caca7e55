"""How much a result depends on one option: over the tuning trials, and over a grid."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes

from muonbench.formats.threat import label
from muonbench.formats.tuning import TuningResult
from muonbench.options import is_number
from muonbench.reporting.figures.plots import Panel, Plot
from muonbench.reporting.figures.style import Look
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import flat_options, grouped, optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.seeds import methods

Line = Mapping[float, list[float]]
"""The accuracies at each value of an option."""


def _plot_line(line: Line, axes: Axes, look: Look) -> Any:
    values = sorted(line)
    low, mean, high = ([100 * pick(line[value]) for value in values] for pick in (min, fmean, max))
    axes.fill_between(values, low, high, color=look.color, alpha=0.15, linewidth=0)
    return axes.plot(values, mean, **look._asdict())[0]


def _choose_scale(axes: Axes) -> None:
    if 0 < 10 * axes.dataLim.xmin <= axes.dataLim.xmax:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # The style turns off the mathematical text of the default labels.
        axes.xaxis.set_minor_formatter("")


def _panel(title: str, option: str, y_label: str, lines: Mapping[str, Line]) -> Panel:
    series = {name: partial(_plot_line, line) for name, line in lines.items()}
    return Panel(title, option, y_label, series, _choose_scale)


def _best_trials(result: TuningResult, option: str) -> Line:
    scores = defaultdict(list)
    for trial in result.trials:
        if trial.score is not None and is_number(trial.options.get(option)):
            scores[trial.options[option]].append(trial.score)
    return {value: [max(found)] for value, found in scores.items()}


def _trial_panels(results: Mapping[str, TuningResult]) -> Iterator[Panel]:
    """`results` are by the name of their cell of the grid, which is shown only if an optimizer has several."""
    names = {cell: optimizer_label(result.recipe) for cell, result in results.items()}
    if len(set(names.values())) < len(names):
        names = {cell: f"{name} ({cell})" for cell, name in names.items()}
    for option in dict.fromkeys(name for result in results.values() for name in result.trials[0].options):
        lines = {names[cell]: _best_trials(result, option) for cell, result in results.items()}
        if varied := {name: line for name, line in lines.items() if len(line) > 1}:
            metric = next(iter(results.values())).metric
            yield _panel("", option, f"{label(metric)} (validation, %)", varied)


def _grid_panels(board: Board) -> Iterator[Panel]:
    """For the one numeric option, if there is just one, in which the methods of each optimizer differ."""
    by_option = defaultdict[str, dict[str, Line]](dict)
    for name, variants in grouped(methods(board), lambda method: optimizer_label(method.recipe)).items():
        options = [flat_options(method.recipe) for method in variants]
        varied = [key for key in options[0] if any(each.get(key) != options[0][key] for each in options)]
        if len(varied) == 1 and all(is_number(each.get(varied[0])) for each in options):
            by_option[varied[0]][name] = {
                each[varied[0]]: method.shares("best", board.score) or method.shares("last", board.score)
                for each, method in zip(options, variants, strict=True)
            }
    for option, lines in by_option.items():
        yield _panel(board.title, option, f"{label(board.score)} (accuracy, %)", lines)


def plots(report: Report) -> Iterator[Plot]:
    description = "The best tuning trial at each value of an option. Those that diverged are left out."
    yield Plot("tuning", description, list(_trial_panels(report.sources.tuning)))
    description = "Accuracy against one option. Lines are means over seeds and bands their range."
    yield Plot("option", description, [panel for board in report.boards for panel in _grid_panels(board)])
