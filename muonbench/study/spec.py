"""A study: a grid of recipes, an equal tuning budget for each of its cells, and the attacks that judge the runs."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from muonbench.evaluation.options import AttackOptions
from muonbench.formats.documents import read_toml, validate
from muonbench.formats.recipe import normalise
from muonbench.formats.threat import format_radius, parse_norms, parse_threats
from muonbench.options import Options, is_number, listed, lower_keys

MAX_RUNS = 10_000
DECAY = "weight_decay"


Values = Annotated[list[Any], BeforeValidator(listed), Field(min_length=1)]


def _dotted(axes: Any) -> Any:
    """TOML reads opt.momentum = [...] without quotes as a table."""
    if not isinstance(axes, dict):
        return axes
    flat: dict[str, Any] = {}
    for name, own in lower_keys(axes).items():
        nested = isinstance(own, dict) and own and all(isinstance(values, list) for values in own.values())
        flat |= (
            {f"{name}.{key}": values for key, values in lower_keys(own).items()}
            if nested and name.endswith("opt")
            else {name: own}
        )
    return flat


Axes = Annotated[dict[str, Values], BeforeValidator(_dotted)]


def combinations(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


class Tuning(Options):
    recipe: dict[str, Any] = {}
    """What makes a trial shorter than a run."""
    trials: dict[str, Axes] = {}
    """For an optimizer or another value of the grid, the values of the options to try in every combination."""
    budget: int | None = Field(None, ge=1)
    """So many of the combinations are tried, each chosen by the scores of the earlier ones."""
    scale_decay: bool = False
    """Whether a run takes the chosen weight decay times the share of its epochs that a trial had."""

    @model_validator(mode="after")
    def _decay_can_be_scaled(self) -> Self:
        if not self.scale_decay:
            return self
        if not self.trials:
            raise ValueError(f"scale_decay needs numbers for {DECAY} in the tuning trials of every cell")
        if others := sorted({"train_samples", "batch_size"} & set(normalise(self.recipe))):
            raise ValueError(f"scale_decay goes by epochs, so a trial must have the run's {' and '.join(others)}")
        return self


class AttackTable(AttackOptions):
    """An `[[attack]]` table: the options of `muonbench attack`, and which models get that attack."""

    checkpoints: list[Literal["best", "last"]] = ["best", "last"]
    only: Axes = {}
    """Values of grid options, or of `seed`, that a run must have to be attacked."""

    @model_validator(mode="before")
    @classmethod
    def _named_as_flags(cls, content: Any) -> Any:
        plural = {"attack": "attacks", "surrogate": "surrogates", "threat": "threats"}
        return {plural.get(k, k): v for k, v in lower_keys(content).items()} if isinstance(content, dict) else content

    @model_validator(mode="after")
    def _resolved(self) -> Self:
        if self.overwrite:
            raise ValueError("a study never overwrites its records: delete those that it should make again")
        self.suite = self.suite or (None if self.attacks else "fast")
        self.norms = None if self.norms is None else parse_norms(self.norms)
        self.eps = [f"{threat.norm}={format_radius(threat.radius)}" for threat in parse_threats(self.eps)]
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """All that tells its records from those of another table."""
        return self.model_dump(mode="json", exclude={"checkpoints", "only"}, exclude_defaults=True)


class Study(Options):
    seeds: list[Annotated[int, Field(ge=0)]] = Field([0], min_length=1)
    recipe: dict[str, Any] = {}
    grid: Axes = {}
    options: dict[str, dict[str, Any]] = {}
    """Recipe options for one optimizer's runs alone."""
    tuning: Tuning = Tuning()
    attack: Annotated[list[AttackTable], BeforeValidator(listed)] = [AttackTable()]
    surrogate: dict[str, Any] | None = None
    """Recipe options of a normally trained model, for the transfer attacks of the suite `full`."""

    @model_validator(mode="after")
    def _fair_and_bounded(self) -> Self:
        self.options = {name.lower(): options for name, options in self.options.items()}
        self.tuning.trials = {name.lower(): axes for name, axes in self.tuning.trials.items()}
        size = prod(map(len, self.grid.values())) * len(self.seeds)
        if size > MAX_RUNS:
            raise ValueError(f"it asks for {size:,} runs, and the limit is {MAX_RUNS:,}")
        if self.tuning.budget:
            self._check_search()
        if "seed" in self.grid or "seed" in normalise(self.recipe) or len(set(self.seeds)) < len(self.seeds):
            raise ValueError("list each seed once, under `seeds` at the top")
        return self

    def _check_search(self) -> None:
        if not self.tuning.trials:
            raise ValueError("a tuning budget needs lists of values under [tuning.trials]")
        for name, axes in self.tuning.trials.items():
            for option, values in axes.items():
                if any(values.count(value) > 1 for value in values):
                    raise ValueError(f"the tuning trials of {name} list a value of {option} twice")
                if all(map(is_number, values)):
                    values.sort()  # The search takes neighbours in a list for similar values.

    @classmethod
    def load(cls, path: Path) -> Self:
        return validate(cls, read_toml(path), path)
