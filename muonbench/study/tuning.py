"""Choosing a cell's tuned options from its trials, on the validation split alone."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError
from muonbench.formats.places import hidden
from muonbench.formats.tuning import Trial, TuningResult
from muonbench.options import is_number
from muonbench.study.grid import Cell
from muonbench.study.search import next_trial
from muonbench.training.folder import Run
from muonbench.training.progress import epoch_score

log = logging.getLogger(__name__)


def _score(run: Run) -> float | None:
    info = run.info
    return (
        max(0.0, *(epoch_score(row, info.recipe["select"]) for row in run.metrics))
        if info.status == "finished"
        else None
    )


def _edges(cell: Cell, trials: list[Trial], chosen: dict[str, Any]) -> list[str]:
    """Two values of an option other than a rate are alternatives, not a range. Nothing lies beyond 0."""
    warnings = []
    for option, value in chosen.items():
        values, tried = cell.axes[option], [trial.options[option] for trial in trials]
        is_range = all(map(is_number, values)) and len(set(values)) > (1 if option.endswith("lr") else 2)
        if is_range and value != 0 and value in (min(tried), max(tried)):
            side = "lowest" if value == min(tried) else "highest"
            warnings.append(f"{cell.name}: the best {option}, {value}, is the {side} tried; the optimum may lie beyond")
    return warnings


def _warnings(cell: Cell, result: TuningResult) -> list[str]:
    if result.chosen is None:
        return [f"{cell.name}: every trial diverged"]
    if len(tied := result.tied_with_the_best()) > 1 and len(tied) == len(result.trials):
        return [
            f"{cell.name}: the {len(tied)} tuning trials can't be told apart on {result.samples:,} validation images,"
            " so the choice among them is chance. Give them more epochs, more val_samples or a wider range"
        ]
    return _edges(cell, result.trials, result.chosen)


@dataclass
class Tuner:
    """One cell's trials. Those in its stored result are never run again, so a study's budget can be raised."""

    cell: Cell
    shared: dict[str, Any]
    """The recipe options of every trial."""
    path: Path
    """The path of the result."""
    runs: Path
    ended: Callable[[dict[str, Any], Run], bool]
    """Whether the run with these options has finished or diverged."""
    code: Callable[[dict[str, Any]], dict[str, str]]
    """The hashes of the user's code in a run with these options."""

    @property
    def count(self) -> int:
        return self.cell.budget or len(self.cell.trials)

    @property
    def _stored_recipe(self) -> dict[str, Any]:
        return {"val_norms": "none"} | self.shared

    def run(self, number: int) -> Run:
        return Run(self.runs / f"{self.cell.name}-{number}")

    def recipe(self, options: dict[str, Any]) -> dict[str, Any]:
        return self.cell.with_options(self.shared, self.cell.as_options(options))

    def _following(self, earlier: Sequence[Trial]) -> dict[str, Any]:
        return next_trial(self.cell.axes, earlier) if self.cell.budget else self.cell.trials[len(earlier)]

    def stored(self) -> list[Trial]:
        if not self.path.is_file():
            return []
        result = TuningResult.load(self.path)
        trials = result.trials
        as_planned = (trial.options == self._following(trials[:number]) for number, trial in enumerate(trials))
        wanted = hidden(self._stored_recipe)
        if "val_norms" not in result.recipe:  # It is older than that option.
            del wanted["val_norms"]
        if result.recipe != wanted or len(trials) > self.count or not all(as_planned):
            raise MuonbenchError(f"{self.path} is from other tuning trials than the study now names; use another --out")
        if result.code not in (None, self.code(self.recipe(trials[0].options))):
            raise MuonbenchError(f"{self.path} is from trials with other code for a plug-in; use another --out")
        return trials

    def _first_trials(self, count: int) -> list[Trial] | None:
        """None unless they have all ended."""
        trials = self.stored()[:count]
        for run in map(self.run, range(len(trials), count)):
            options = self._following(trials)
            if not self.ended(self.recipe(options), run):
                return None
            trials.append(Trial(options=options, score=_score(run)))
        return trials

    def trial_recipe(self, number: int) -> dict[str, Any] | None:
        """None while a search waits for the score of an earlier trial."""
        if not self.cell.budget:
            return self.recipe(self.cell.trials[number])
        earlier = self._first_trials(number)
        return None if earlier is None else self.recipe(self._following(earlier))

    def has_tried(self, number: int) -> bool:
        recipe = self.trial_recipe(number)
        return recipe is not None and self.ended(recipe, self.run(number))

    def conclude(self) -> None:
        recipe, trials = self.run(self.count - 1).info.recipe, self._first_trials(self.count) or []
        facts = {"metric": recipe["select"], "samples": recipe["val_samples"], "trials": trials}
        result = TuningResult(recipe=self._stored_recipe, code=self.code(self.recipe(trials[0].options)), **facts)
        result.warnings = _warnings(self.cell, result)
        for warning in result.warnings:  # Now, before the runs take their hours.
            log.warning("%s", warning)
        result.save(self.path)

    def result(self) -> TuningResult | None:
        """None until every trial is in it, and for a cell that has no trials."""
        return TuningResult.load(self.path) if self.count and len(self.stored()) == self.count else None
