"""Choosing a cell's optimizer options from its trials, on the validation split alone."""

from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError
from muonbench.specs.study import Trial, TuningResult
from muonbench.study.grid import Cell
from muonbench.training.folder import Run


def _score(run: Run) -> float | None:
    info = run.info
    return max(row[f"val_{info.recipe['select']}"] for row in run.metrics) if info.status == "finished" else None


def _edges(cell: Cell, chosen: dict[str, Any]) -> list[str]:
    warnings = []
    for option, value in chosen.items():
        tried = [trial[option] for trial in cell.trials]
        if option.endswith("lr") and len(set(tried)) > 1 and value in (min(tried), max(tried)):
            side = "lowest" if value == min(tried) else "highest"
            warnings.append(f"{cell.name}: the best {option}, {value}, is the {side} tried; the optimum may lie beyond")
    return warnings


def conclude(cell: Cell, shared: dict[str, Any], runs: list[Run]) -> TuningResult:
    trials = [Trial(options=options, score=_score(run)) for options, run in zip(cell.trials, runs, strict=True)]
    result = TuningResult(recipe=shared, metric=runs[0].info.recipe["select"], trials=trials)
    chosen = result.chosen
    result.warnings = [f"{cell.name}: every trial diverged"] if chosen is None else _edges(cell, chosen)
    return result


def read_result(path: Path, cell: Cell, shared: dict[str, Any]) -> TuningResult:
    result = TuningResult.load(path)
    if result.recipe != shared or [trial.options for trial in result.trials] != cell.trials:
        raise MuonbenchError(f"{path} is from other tuning trials than the study now names; use another --out")
    return result
