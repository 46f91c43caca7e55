"""The cells of a study's grid, each with its name and its recipe options."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.recipe import Recipe, gather_options, make_recipe, normalise, override
from muonbench.options import is_number
from muonbench.store import slug
from muonbench.study.axes import PARTS, Axis, tuned_axes
from muonbench.study.spec import DECAY, MAX_RUNS, AttackTable, Study, combinations

MAX_COMBINATIONS = 100_000


def _word(option: str, value: Any) -> str:
    if option == "norms":
        return "+".join(value) or "clean"
    return str(value) if option in ("dataset", "arch", "optimizer", "objective", "adversary") else f"{option}-{value}"


@dataclass(frozen=True)
class Cell:
    name: str
    options: dict[str, Any]
    words: list[str]
    """By which a table of tuning trials can name it: its values of the grid, and its optimizer and other parts."""
    tuned: dict[str, Axis]
    """By the names that the study gives them."""
    budget: int | None
    """How many of `trials` are run. None for all."""

    @property
    def axes(self) -> dict[str, list[Any]]:
        return {option: axis.values for option, axis in self.tuned.items()}

    @property
    def size(self) -> int:
        return prod(map(len, self.axes.values()))

    @cached_property
    def trials(self) -> list[dict[str, Any]]:
        """The values that a tuning trial can have: every combination of those in `axes`."""
        return combinations(self.axes) if self.tuned else []

    @property
    def decay(self) -> str | None:
        """The name under which it tunes the weight decay, if it does."""
        return next((option for option, axis in self.tuned.items() if axis.target == f"opt.{DECAY}"), None)

    def as_options(self, trial: dict[str, Any]) -> dict[str, Any]:
        """A trial's values as the recipe options that they set."""
        return {self.tuned[option].target: value for option, value in trial.items()}

    def with_options(self, *layers: dict[str, Any]) -> dict[str, Any]:
        options = self.options
        for layer in layers:
            options = override(options, normalise(layer))
        return options

    def recipe(self, *layers: dict[str, Any]) -> Recipe:
        return make_recipe(self.with_options(*layers), self.name)

    def wanted_by(self, table: AttackTable, seed: int) -> bool:
        own = self.recipe({"seed": seed})
        return all(
            any(self.recipe({"seed": seed}, {option: value}) == own for value in values)
            for option, values in table.only.items()
        )


def _axes(study: Study, point: dict[str, Any], owners: dict[str, str], recipe: Recipe) -> dict[str, Axis]:
    axes = tuned_axes(study.tuning.trials, owners, recipe)
    in_the_grid = {"lr" if option == "opt.lr" else option for option in point}
    for option, axis in axes.items():
        if axis.target in in_the_grid:
            raise MuonbenchError(f"{option} is both in the grid and among the tuning trials; keep one")
        if axis.target in normalise(study.tuning.recipe) and axis.target != "lr":
            raise MuonbenchError(f"{option} is both in the tuning recipe and among the tuning trials; keep one")
    return axes


def _cell(study: Study, path: Path, point: dict[str, Any]) -> Cell:
    options = override(normalise(study.recipe), normalise(point))
    optimizer = str(options.get("optimizer", "")).strip().lower()
    options = override(options, normalise(study.options.get(optimizer, {})))
    parent = str(options.pop("extends", ""))
    for option in ("arch", "optimizer"):
        parent = parent.replace(f"{{{option}}}", str(options.get(option)))
    options = gather_options(parent, options, path.parent)
    recipe = make_recipe(options, path)
    values = recipe.model_dump()
    for shorthand in {"trades", "logit_pairing"} & set(options):
        values[shorthand] = float(options[shorthand])
    words = {option: _word(option, values.get(option, point[option])) for option in point}
    owners = {word.lower(): option for option, word in words.items()}
    owners |= {values[part].lower(): part for part in reversed(PARTS)}
    try:
        axes = _axes(study, point, owners, recipe)
    except MuonbenchError as error:
        raise MuonbenchError(f"{path}: {error}") from None
    return Cell(slug("-".join(words.values()) or path.stem), options, list(owners), axes, study.tuning.budget)


def _require_equal_tuning(study: Study, found: list[Cell], path: Path) -> None:
    budget = study.tuning.budget
    for cell in found:
        if not cell.axes:
            raise MuonbenchError(f"{path}: {cell.name} has no tuning trials, and other cells of the grid do")
        if budget and cell.size < budget:
            raise MuonbenchError(
                f"{path}: the tuning budget is {budget} trials, but {cell.name} has values for only {cell.size}"
            )
        if cell.size > MAX_COMBINATIONS:
            raise MuonbenchError(
                f"{path}: {cell.name} has {cell.size:,} combinations to tune among, and the limit is"
                f" {MAX_COMBINATIONS:,}"
            )
        if study.tuning.scale_decay and not (cell.decay and all(map(is_number, cell.axes[cell.decay]))):
            raise MuonbenchError(f"{path}: scale_decay needs numbers for {DECAY} in the tuning trials of every cell")
    if not budget and len({cell.size for cell in found}) > 1:
        counts = ", ".join(f"{cell.name} has {cell.size}" for cell in found)
        raise MuonbenchError(f"{path}: every cell of the grid needs the same number of tuning trials, but {counts}")
    runs = len(found) * (len(study.seeds) + (budget or found[0].size))
    if runs > MAX_RUNS:
        raise MuonbenchError(f"{path}: it asks for {runs:,} runs, and the limit is {MAX_RUNS:,}")


def cells(study: Study, path: Path) -> list[Cell]:
    found = [_cell(study, path, point) for point in combinations(study.grid)]
    if len({cell.name for cell in found}) < len(found):
        raise MuonbenchError(f"{path}: the grid lists a value twice")
    optimizers = {cell.recipe().optimizer for cell in found}
    if strangers := sorted(set(study.options) - optimizers):
        raise MuonbenchError(f"{path}: {unknown('optimizer of this study', strangers[0], optimizers)}")
    known = {word for cell in found for word in cell.words}
    if strangers := sorted(set(study.tuning.trials) - known):
        raise MuonbenchError(f"{path}: {unknown('optimizer or grid value of this study', strangers[0], known)}")
    if study.tuning.trials:
        _require_equal_tuning(study, found, path)
    return found
