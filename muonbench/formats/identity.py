"""When two models, evaluations or runs are the same. Shards, resume, sweep, the gate and reports all ask here.

docs/design.md lists what identifies each. A question is the images, the threats and the protocol of an evaluation,
and a method is a run without its seed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from muonbench.formats.manifest import Manifest, RunInfo, Training
from muonbench.formats.recipe import Recipe
from muonbench.formats.threat import Threat
from muonbench.store import digest

if TYPE_CHECKING:
    from muonbench.formats.record import ModelInfo, Protocol, Record

RECIPE_DEFAULTS = {name: field.default for name, field in Recipe.model_fields.items() if not field.is_required()}
_HASHES = {
    "data_sha256": "other training images",
    "init_sha256": "other --init weights",
    "code_sha256": "other code for its --arch",
    "extra_sha256": "other --extra-data",
}


def same_model(one: "ModelInfo", other: "ModelInfo") -> bool:
    if one.identity and other.identity:
        return one.identity == other.identity
    return one.weights_sha256 == other.weights_sha256


def protocol_key(protocol: "Protocol") -> str:
    """Of the attacks with all their options, however they were labelled or ordered.

    The seed, the revision, the code of plug-ins, a curve and the source of the gradients are left out: they can change
    the answer, and not the question.
    """
    attacks = sorted(digest([name.split("#")[0].split(":")[0], options]) for name, options in protocol.attacks.items())
    return digest([protocol.suite, attacks, protocol.surrogates, *protocol.verdict_rule])


def question(images_sha256: str, threats: Iterable[Threat], protocol: "Protocol") -> dict[str, Any]:
    return {"samples": images_sha256, "threats": tuple(threats), "protocol": protocol_key(protocol)}


def declared_model_key(weights_sha256: str, manifest: Manifest | None) -> str:
    """Of the weights, and of all that a model folder says about how they are used."""
    parts = {"architecture", "architecture_options", "code", "preprocessing"}
    declared = manifest.model_dump(mode="json", include=parts) if manifest else None
    if declared and declared["code"] and not declared["code"]["arguments"]:
        del declared["code"]["arguments"]  # Version 1 had none, and its keys must stay as they were.
    return digest([weights_sha256, declared])


def request_key(model: str, images_sha256: str, surrogates: list[str], protocol: "Protocol", precision: str) -> str:
    """Of all that an evaluation was asked, except its threats. `model` and `surrogates` are declared model keys.

    It names stored records, so it must stay the same from one release to the next.
    """
    later = {name: value for name in ("curve", "gradients_from") if (value := getattr(protocol, name))}
    how = [protocol.sha256, protocol.seed, 1, precision, *later.items()]
    return digest([model, images_sha256, surrogates, how])[:20]


def evaluation_identity(request: str, threats: Iterable[Threat]) -> str:
    """What a record stores as its `identity`."""
    return digest([request, *map(str, threats)])


def shard_key(request: str, models: Iterable["ModelInfo"], protocol: "Protocol", demands_fp32: bool) -> str:
    """Shards are shared only when nothing that could change a verdict differs. Each shard adds its own threat."""
    how = [protocol.plugin_code, protocol.revision, demands_fp32]
    return digest([request, [model.identity for model in models], *how])[:20]


def evaluation_differences(
    stored: "Record", identity: str, model: "ModelInfo", protocol: "Protocol", demands_fp32: bool
) -> list[str]:
    """Why `stored` is not the finished result of the evaluation with this identity, model and protocol."""
    if stored.identity != identity:
        return ["other weights, data or settings"]
    if demands_fp32 and stored.environment.get("precision") == "bf16":
        return ["a search in bf16"]
    found = [] if same_model(stored.model, model) else ["a model that computed something else with these weights"]
    changed = stored.protocol.plugin_code not in (None, protocol.plugin_code)
    return found + ["an attack or a norm whose code has changed since"] * changed


def run_settings(run: RunInfo | Training) -> dict[str, Any]:
    """An option that a later release added is absent from an older run, and has its default there."""
    return RECIPE_DEFAULTS | run.recipe | run.model_dump(include=set(_HASHES))


def run_differences(stored: RunInfo | Training, wanted: RunInfo, ignored: Iterable[str] = ()) -> list[str]:
    """One phrase for each way in which `stored` is not the `wanted` run."""
    old, new, skipped = run_settings(stored), run_settings(wanted), set(ignored)
    if stored.init_sha256 is None:  # Older records do not hold it.
        skipped.add("init_sha256")
    return [
        _HASHES.get(name) or f"{name} {old.get(name)}, not {value}"
        for name, value in new.items()
        if old.get(name) != value and name not in skipped
    ]


def method_settings(run: RunInfo | Training) -> Mapping[str, Any]:
    return {name: value for name, value in run_settings(run).items() if name != "seed"}


def method_key(run: RunInfo | Training) -> str:
    return json.dumps(method_settings(run), sort_keys=True)


def run_folder_suffix(run: RunInfo) -> str:
    """Tells apart the default folders of runs with one name. It must stay the same from one release to the next."""
    fixed = {"format": run.FORMAT, "version": 1, "status": "running", "epoch": 0, "seconds": 0.0}
    parts = {
        "recipe",
        "data_sha256",
        "init_sha256",
        *(name for name in ("code_sha256", "extra_sha256") if getattr(run, name)),
    }
    return digest(fixed | run.model_dump(mode="json", include=parts))[:6]
