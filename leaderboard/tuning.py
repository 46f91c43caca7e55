"""A study's tuning trials: what they chose, and how much each optimizer's result depends on its rate."""

from pathlib import Path

import matplotlib

from muonbench.formats.tuning import Trial, TuningResult
from muonbench.reporting.figures.style import STYLE, legend, looks, panels
from muonbench.reporting.methods import optimizer_label
from muonbench.reporting.table import Table


def load(folder: Path) -> dict[str, TuningResult]:
    """By optimizer."""
    results = map(TuningResult.load, sorted(folder.glob("tuning/*.json")))
    return {optimizer_label(result.recipe): result for result in results}


def trials_table(results: dict[str, TuningResult]) -> Table:
    def cell(result: TuningResult, trial: Trial) -> str:
        score = "diverged" if trial.score is None else f"{100 * trial.score:.1f}"
        values = ", ".join(f"{value:g}" for value in trial.options.values())
        return f"{values}: {score}" + " (chosen)" * (trial.options == result.chosen)

    columns = [[cell(result, trial) for trial in result.trials] for result in results.values()]
    rows = [[str(number), *row] for number, row in enumerate(zip(*columns, strict=True), 1)]
    return Table("", ["Trial", *results], rows)


def _by_rate(result: TuningResult) -> list[tuple[float, float]]:
    """Rates and scores in percent, at the first trial's other options, which is where a search varies the rate."""
    first = result.trials[0].options
    alike = (trial for trial in result.trials if trial.options | {"lr": first["lr"]} == first)
    return sorted((trial.options["lr"], 100 * (trial.score or 0)) for trial in alike)


def draw_rates(results: dict[str, TuningResult], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure, (axes,) = panels(1)
        lines = {
            name: axes.plot(*zip(*_by_rate(results[name]), strict=True), **look._asdict())[0]
            for name, look in looks(results).items()
        }
        axes.set(xscale="log", xlabel="Learning rate", ylabel="Union, validation (%)")
        axes.xaxis.set_major_formatter("{x:g}")  # The style turns off the mathematical text of the default labels.
        legend(figure, lines, {})
        figure.savefig(path, dpi=150, metadata={"Software": None})
