"""The tuning trials of a study, as a table."""

from collections.abc import Mapping

from muonbench.formats.threat import label
from muonbench.formats.tuning import TuningResult
from muonbench.reporting.table import Table, percent


def trials_table(results: Mapping[str, TuningResult]) -> Table:
    """`results` are by the name of their cell of the grid."""
    rows = []
    notes = ["Validation accuracy in percent. “Tied”: within two standard errors of the chosen trial."]
    for name, result in results.items():
        tied = result.tied_with_the_best()
        for trial in result.trials:
            verdict = "chosen" if trial.options == result.chosen else "tied" if trial in tied else ""
            options = ", ".join(f"{option}={value}" for option, value in trial.options.items())
            score = "diverged" if trial.score is None else percent(trial.score)
            rows.append([name, options, label(result.metric), score, verdict])
        notes += [f"{warning}." for warning in result.warnings]
    return Table("Tuning trials", ["Cell", "Options", "Metric", "Score", "Choice"], rows, notes, kind="tuning")
