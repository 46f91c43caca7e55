"""How much a result depends on one option: over the tuning trials, and over a grid."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from matplotlib.figure import Figure

from muonbench.formats.threat import label
from muonbench.options import is_number
from muonbench.reporting.figures.style import MAX_PANELS, Figures, legend, looks, panels, set_title
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import flat_options, grouped, optimizer_label
from muonbench.reporting.report import Report
from muonbench.reporting.seeds import methods

Lines = Mapping[str, Mapping[float, list[float]]]
"""By name, the accuracies at each value of an option."""


def _plot(report: Report, wanted: list[tuple[str, str, str, Lines]]) -> Figure:
    """Each panel has a title, an option and a metric."""
    palette, handles = looks(name for *_, lines in wanted for name in lines), {}
    figure, boxes = panels(min(len(wanted), MAX_PANELS))
    for axes, (title, option, metric, lines) in zip(boxes, wanted, strict=False):
        for name, line in lines.items():
            values = sorted(line)
            low, mean, high = ([100 * pick(line[value]) for value in values] for pick in (min, fmean, max))
            axes.fill_between(values, low, high, color=palette[name].color, alpha=0.15, linewidth=0)
            (handles[name],) = axes.plot(values, mean, **palette[name]._asdict())
        if 0 < 10 * axes.dataLim.xmin <= axes.dataLim.xmax:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")  # The style turns off the mathematical text of the default labels.
            axes.xaxis.set_minor_formatter("")
        axes.set(xlabel=option, ylabel=f"{metric} (%)")
        set_title(axes, title)
    legend(figure, handles, report.names)
    return figure


def _trial_panels(report: Report) -> Iterator[tuple[str, str, str, Lines]]:
    results = report.sources.tuning
    shared = len({optimizer_label(result.recipe) for result in results.values()}) < len(results)
    for option in dict.fromkeys(name for result in results.values() for name in result.trials[0].options):
        lines = {}
        for cell, result in results.items():
            own = (each for each in result.trials if each.score is not None and is_number(each.options.get(option)))
            by_value = grouped(own, lambda trial, option=option: trial.options[option])  # type: ignore[misc]
            if len(by_value) > 1:
                best = {value: [max(trial.score or 0 for trial in same)] for value, same in by_value.items()}
                lines[cell if shared else optimizer_label(result.recipe)] = best
        if lines:
            yield "", option, f"{label(next(iter(results.values())).metric)}, validation", lines


def _grid_panels(board: Board) -> Iterator[tuple[str, str, str, Lines]]:
    """For the one numeric option, if there is just one, in which the methods of each optimizer differ."""
    lines: dict[str, dict[str, dict[float, list[float]]]] = {}
    for name, own in grouped(methods(board), lambda method: optimizer_label(method.recipe)).items():
        options = [flat_options(method.recipe) for method in own]
        varied = [key for key in options[0] if any(each.get(key) != options[0][key] for each in options)]
        if len(varied) == 1 and all(is_number(each.get(varied[0])) for each in options):
            lines.setdefault(varied[0], {})[name] = {
                each[varied[0]]: method.shares("best", board.score) or method.shares("last", board.score)
                for each, method in zip(options, own, strict=True)
            }
    for option, own_lines in lines.items():
        yield board.title, option, label(board.score), own_lines


def draw(report: Report) -> Figures:
    if wanted := list(_trial_panels(report)):
        yield (
            "tuning",
            "The best tuning trial at each value of an option. Those that diverged are left out.",
            _plot(report, wanted),
        )
    if wanted := [panel for board in report.boards for panel in _grid_panels(board)]:
        yield (
            "option",
            "Accuracy against one option. Lines are means over seeds and bands their range.",
            _plot(report, wanted),
        )
