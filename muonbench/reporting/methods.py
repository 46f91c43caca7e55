"""Names for methods. A method is a run without its seed, so runs of one method repeat one experiment."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from muonbench.formats.identity import method_key, method_settings
from muonbench.formats.manifest import Training
from muonbench.formats.recipe import RECIPE_DEFAULTS
from muonbench.formats.threat import label

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Recipe = Mapping[str, Any]

_OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW", "muon": "Muon", "sam": "SAM", "soap": "SOAP", "normuon": "NorMuon"}
_OPTIMIZERS |= {name.lower(): name for name in ("Shampoo", "Scion", "Schedule-Free")}
_SHOWN_APART = ("dataset", "arch", "norms", "optimizer")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def optimizer_label(recipe: Recipe) -> str:
    name = str(recipe.get("optimizer", ""))
    return _OPTIMIZERS.get(name, name)


def norms_label(recipe: Recipe) -> str:
    return "+".join(map(label, recipe.get("norms", []))) or "none"


def _setting(recipe: Recipe) -> tuple[str, str, str]:
    dataset = PurePosixPath(str(recipe.get("dataset", ""))).name
    return dataset, str(recipe.get("arch")), f"{norms_label(recipe) if recipe.get('norms') else 'normal'} training"


def setting_label(recipe: Recipe) -> str:
    return ", ".join(_setting(recipe))


def setting_among(recipe: Recipe, others: Iterable[Recipe]) -> str:
    """Only those parts of its setting in which some of the others differ from it."""
    parts = zip(_setting(recipe), *map(_setting, others), strict=True)
    return ", ".join(values[0] for values in parts if len(set(values)) > 1)


def flat_options(settings: Recipe) -> dict[str, Any]:
    """Without the seed, and with the entries of tables under names such as `opt.momentum`."""
    tables = {f"{k}.{name}": v for k, table in settings.items() if isinstance(table, dict) for name, v in table.items()}
    return {name: value for name, value in settings.items() if not isinstance(value, dict) and name != "seed"} | tables


def _flat(settings: Recipe) -> dict[str, str]:
    plain = flat_options(settings)
    hashes = {name: str(value)[:8] for name, value in plain.items() if name.endswith("_sha256")}
    flat = (plain | hashes).items()
    return {re.sub(r"^(objective_|adversary_)?opt\.", "", name).replace("_sha256", " hash"): str(v) for name, v in flat}


def _shown(method: Mapping[str, str], name: str) -> str:
    return method.get(name, "None").removesuffix(".0")


def _varied(runs: Iterable[Training]) -> tuple[dict[str, dict[str, str]], dict[str, list[str]]]:
    """By `method_key`: its options, and the names of those that tell it from others of its optimizer and setting."""
    methods = {method_key(run): _flat(method_settings(run)) for run in runs}
    varied: dict[str, list[str]] = {}
    for keys in grouped(methods, lambda key: tuple(methods[key].get(name) for name in _SHOWN_APART)).values():
        names = sorted({name for key in keys for name in methods[key]})
        differing = [name for name in names if len({methods[key].get(name) for key in keys}) > 1]
        plain = [name for name in differing if not name.endswith("code hash")]
        # A hash of a plug-in's code is shown only where nothing else tells two methods apart.
        for alike in grouped(keys, partial(_values, methods, plain)).values():
            varied |= dict.fromkeys(alike, differing if len(alike) > 1 else plain)
    return methods, varied


def _values(methods: Mapping[str, Mapping[str, str]], names: list[str], key: str) -> tuple[str, ...]:
    return tuple(_shown(methods[key], name) for name in names)


def method_labels(runs: Iterable[Training]) -> dict[str, str]:
    """By `method_key`: the optimizer, and the options that tell it from its other methods in the same setting.

    An option at its default is not shown.
    """
    defaults = _flat(RECIPE_DEFAULTS)
    methods, varied = _varied(runs)
    labels = {}
    for key, method in methods.items():
        shown = [name for name in varied[key] if _shown(method, name) != _shown(defaults, name)]
        options = ", ".join(f"{name}={_shown(method, name)}" for name in shown)
        labels[key] = optimizer_label(method) + (f" ({options})" if options else "")
    return labels


def varied_options(runs: Iterable[Training]) -> dict[str, dict[str, str]]:
    """By the name of each option that tells methods apart: its value in each method that has it, by `method_key`."""
    methods, varied = _varied(runs)
    return {
        name: {key: _shown(method, name) for key, method in methods.items() if method.get(name, "None") != "None"}
        for name in sorted({name for names in varied.values() for name in names})
    }


def compares_methods(runs: Iterable[Training]) -> bool:
    """Whether these runs are a study of optimizers, options or seeds, rather than a few models of one's own."""
    runs = list(runs)
    starts = {(run.init_sha256, run.data_sha256) for run in runs}
    varied = len({(method_key(run), run.seed) for run in runs}) > 1
    has_seeds = any(len({run.seed for run in same}) > 1 for same in grouped(runs, method_key).values())
    return has_seeds or len({run.optimizer for run in runs}) > 1 or (varied and len(starts) == 1)
