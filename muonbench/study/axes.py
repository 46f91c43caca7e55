"""Which options a cell of the grid tunes, and where in a recipe each of them goes."""

from collections.abc import Collection
from inspect import signature
from typing import Any, NamedTuple

from muonbench.errors import MuonbenchError
from muonbench.formats.recipe import Recipe, RecipeOptions
from muonbench.optimizers.build import find_optimizer, optimizer_options
from muonbench.plugins import ADVERSARIES, ARCHITECTURES, OBJECTIVES

PARTS = {"optimizer": "opt", "objective": "objective_opt", "adversary": "adversary_opt", "arch": "arch_opt"}
"""The parts of a run that have options of their own, each with the table of a recipe that holds those."""
_REGISTRIES = {"objective": OBJECTIVES, "adversary": ADVERSARIES, "arch": ARCHITECTURES}
_DEFINE_THE_SCORE = {
    "dataset",
    "columns",
    "norms",
    "eps",
    "select",
    "val_norms",
    "val_samples",
    "val_steps",
    "balance",
    "seed",
}


class Axis(NamedTuple):
    target: str
    """A recipe option, such as `ema`, or an entry of one of its tables, such as `objective_opt.beta`."""
    values: list[Any]


def _options_of(part: str, recipe: Recipe) -> Collection[str]:
    name = getattr(recipe, part)
    if part == "optimizer":  # One that wraps another, as SAM does, also takes that one's options.
        return {*signature(find_optimizer(name)).parameters, *optimizer_options(name, recipe.opt)}
    found = _REGISTRIES[part].find(name)
    return set(signature(found[0]).parameters) - {"label_smoothing"} if found else ()


def target_of(option: str, owner: str, recipe: Recipe) -> str:
    """`option` is listed under a value of the recipe's option `owner`.

    A bare name is first that part's own option, then the recipe's, and then the optimizer's.
    """
    if "." in option or option == "lr":
        return "lr" if option == "opt.lr" else option
    if owner in PARTS and option in _options_of(owner, recipe):
        return f"{PARTS[owner]}.{option}"
    if option in RecipeOptions.model_fields:
        return option
    if owner not in PARTS or option in _options_of("optimizer", recipe):
        return f"opt.{option}"
    return f"{PARTS[owner]}.{option}"  # The part refuses it by name, unless it takes any keyword.


def tuned_axes(trials: dict[str, dict[str, list[Any]]], owners: dict[str, str], recipe: Recipe) -> dict[str, Axis]:
    """From all tables of `trials` that name the cell. `owners` has, for each of its names, the option that it is of."""
    axes: dict[str, Axis] = {}
    for name in (name for name in trials if name in owners):
        for option, values in trials[name].items():
            target = target_of(option, owners[name], recipe)
            if target.partition(".")[0] in _DEFINE_THE_SCORE:
                raise MuonbenchError(f"{option} can't be tuned, as the trials' scores would not measure the same thing")
            if target in (axis.target for axis in axes.values()):
                raise MuonbenchError(f"{option} is tuned twice, the second time under {name}; keep one")
            axes[target if option in axes else option] = Axis(target, values)
    return axes
