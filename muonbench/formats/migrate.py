"""Every migration: what an older stored file means, in the terms of the present version.

A key that an older version lacks and that can't be worked out stays absent, and reads as None: not known.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from muonbench.store import digest

ADDED_TO_RECIPES: dict[str, Any] = {
    "adversary": "apgd",
    "adversary_opt": {},
    "apgd_epochs": 0,
    "objective": "cross-entropy",
    "objective_opt": {},
    "gradient_projection": 0.0,
    "decay_vectors": True,
    "crop_padding": 4,
    "extra_data": None,
    "extra_share": 0.7,
    "columns": {},
    "flip": True,
    "clip_norm": None,
    "radius_warmup": 0.0,
    "balance": False,
    "crop_area": 0.08,
    "val_every": 1,
    "collapse_guard": True,
    "val_norms": None,
    "mask": None,
    "strength": 1.0,
    "batch_norm_lr": None,
    "anchor": 0.0,
    "smooth_stem": 0.0,
    "fit_head": False,
}
"""Each option that version 1 lacked, with the value that its absence stands for. These never follow a new default."""


def with_objective(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """`trades` and `logit_pairing` as the objective that they are short for."""
    rest = {name: value for name, value in recipe.items() if name not in ("trades", "logit_pairing")}
    beta, weight = recipe.get("trades") or 0.0, recipe.get("logit_pairing")
    if weight:
        return rest | {"objective": "logit-pairing", "objective_opt": {"weight": weight, "trades": beta}}
    return rest | {"objective": "trades", "objective_opt": {"beta": beta}} if beta else rest


def val_norms(recipe: Mapping[str, Any]) -> list[str]:
    """Before this option, a run that validated under attack did so in every norm that had a radius.

    Its recipe keeps None, by which the command that began it still finds it.
    """
    if recipe.get("val_norms") is not None:
        return recipe["val_norms"]
    trained = recipe.get("norms") or []
    if recipe.get("select") == "certified" or (recipe.get("select") == "clean" and not trained):
        return []
    return sorted(set(recipe.get("eps") or ()) - set(trained))


def _run(run: Any) -> Any:
    if not (isinstance(run, dict) and isinstance(run.get("recipe"), dict)):
        return run
    recipe = with_objective(ADDED_TO_RECIPES | run["recipe"])
    if isinstance(recipe.get("opt"), dict) and recipe["opt"].get("polar") == "polar-express":
        recipe["opt"] = recipe["opt"] | {"polar": "express"}
    return run | {"recipe": recipe}


def _record_before_4(record: dict[str, Any]) -> dict[str, Any]:
    """Only the record of a model that was trained here shows the model's own threats, as the radii of its recipe."""
    with suppress(KeyError, TypeError):
        record["model"] = record["model"] | {"radii": record["training"]["recipe"]["eps"]}
    return record


def _record_before_3(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 hashed bytecode, which nothing can be compared with, and named a file that it had skipped."""
    if isinstance(protocol := record.get("protocol"), dict) and protocol.get("plugin_code"):
        record["protocol"] = protocol | {"plugin_code": None}
    if isinstance(notes := record.get("notes"), list):
        record["notes"] = [re.sub(r"^(Files skipped.*?), such as .*", r"\1.", str(note)) for note in notes]
    return record


def document(content: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates a document of any format. Damaged content passes through, for validation to name."""
    content = dict(content)
    if content["format"] == "muonbench.run":
        return _run(content)
    if "training" in content:
        content["training"] = _run(content["training"])
    if content["format"] == "muonbench.record" and content["version"] < 3:
        content = _record_before_3(content)
    if content["format"] == "muonbench.record" and content["version"] < 4:
        content = _record_before_4(content)
    return content


def is_older_record_of(record: Any, model_content: str, surrogate_contents: list[str]) -> bool:
    """Whether a record before version 3 is of models with this content. It holds that only inside its one hash."""
    protocol, threats = record.protocol, [str(entry.threat) for entry in record.outcomes]
    later = [(name, value) for name in ("curve", "gradients_from") if (value := getattr(protocol, name))]
    asked = ([protocol.sha256, protocol.seed, 1, precision, *later] for precision in ("fp32", "bf16"))
    requests = (digest([model_content, record.data.sha256, surrogate_contents, how])[:20] for how in asked)
    return any(digest([request, *threats]) == record.identity for request in requests)


def muon_state(state: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, Muon counted AdamW's steps as a plain number, and had a second name for one method."""
    groups = [group | {"polar": group["polar"].removeprefix("polar-")} for group in state["param_groups"]]
    entries = {key: dict(own) for key, own in state["state"].items()}
    for own in (own for own in entries.values() if "count" in own):
        own["step"] = own["exp_avg"].float().cpu().new_tensor(own.pop("count"))
    return state | {"state": entries, "param_groups": groups}


def training_state(state: dict[str, Any], metric: str | None) -> dict[str, Any]:
    """Version 1 has no `scores` apart from its rows. Neither it nor version 2 names its validation attack."""
    scores = state["scores"] if "scores" in state else [row[f"val_{metric}"] for row in state["rows"]]
    return {"scores": scores, "projection": {}, "validation": None} | state
