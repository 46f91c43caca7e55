"""The cells of a study's grid, each with its name and its recipe options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.recipe import Recipe, gather_options, make_recipe, normalise, override
from muonbench.store import slug
from muonbench.study.spec import AttackTable, Study, combinations


def _word(option: str, value: Any) -> str:
    if option == "norms":
        return "+".join(value) or "clean"
    return str(value) if option in ("dataset", "arch", "optimizer", "objective", "adversary") else f"{option}-{value}"


@dataclass(frozen=True)
class Cell:
    name: str
    options: dict[str, Any]
    trials: list[dict[str, Any]]
    """The optimizer options that a tuning trial can have: every combination of the values in `axes`."""
    axes: dict[str, list[Any]] = field(default_factory=dict)
    budget: int | None = None
    """How many of `trials` are run. None for all."""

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


def cells(study: Study, path: Path) -> list[Cell]:
    found = []
    for point in combinations(study.grid):
        options = override(normalise(study.recipe), normalise(point))
        optimizer = str(options.get("optimizer", "")).strip().lower()
        options = override(options, normalise(study.options.get(optimizer, {})))
        parent = str(options.pop("extends", ""))
        for option in ("arch", "optimizer"):
            parent = parent.replace(f"{{{option}}}", str(options.get(option)))
        options = gather_options(parent, options, path.parent)
        recipe = make_recipe(options, path).model_dump()
        for shorthand in {"trades", "logit_pairing"} & set(options):
            recipe[shorthand] = float(options[shorthand])
        name = slug("-".join(_word(option, recipe.get(option, point[option])) for option in point) or path.stem)
        if study.tuning.trials and recipe["optimizer"] not in study.tuning.trials:
            raise MuonbenchError(f"{path}: {recipe['optimizer']} has no tuning trials, and other optimizers do")
        axes = study.tuning.trials.get(recipe["optimizer"])
        for option in (each for each in axes or () if f"opt.{each}" in point):
            raise MuonbenchError(f"{path}: {option} is both in the grid and among the tuning trials; keep one")
        found.append(Cell(name, options, combinations(axes) if axes else [], axes or {}, study.tuning.budget))
    if len({cell.name for cell in found}) < len(found):
        raise MuonbenchError(f"{path}: the grid lists a value twice")
    optimizers = {cell.recipe().optimizer for cell in found}
    for name in {*study.options, *study.tuning.trials} - optimizers:
        raise MuonbenchError(f"{path}: {unknown('optimizer of this study', name, optimizers)}")
    return found
