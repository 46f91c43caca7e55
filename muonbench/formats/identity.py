"""When two models, evaluations or runs are the same. Shards, resume, sweep, the gate and reports all ask here.

Each is described by one document of resolved values. It is hashed for names, and compared key by key for messages.
"""

import json
from collections.abc import Iterable, Mapping
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from muonbench.formats import migrate
from muonbench.formats.manifest import RunSettings
from muonbench.formats.threat import Threat
from muonbench.store import digest

if TYPE_CHECKING:
    from muonbench.formats.record import Behaviour, ModelInfo, Protocol

_ROUNDING = 1e-3
"""A share of a logit's size. Two devices differ by far less in true fp32."""
_SPREADS = 4
"""Two means of a randomised model's logits differ by less than this many of its standard deviations."""
ATTACKS, PLUGIN_CODE = "attacks", "plug-in code"
"""Keys of a question."""
_RUN_HASHES = {
    "data_sha256": "other training images",
    "files_sha256": "other training images in its files",
    "init_sha256": "other --init weights",
    "code_sha256": "other code for its --arch",
    "extra_sha256": "other --extra-data",
    "mask_sha256": "another --mask",
}


def same_behaviour(one: "Behaviour", other: "Behaviour") -> bool:
    least, most = sorted((one.spread, other.spread))
    if len(one.logits) != len(other.logits) or not one.logits:
        return False
    usual = median(map(abs, one.logits))
    close = (
        abs(a - b) <= _ROUNDING * (abs(a) + usual) + _SPREADS * most
        for a, b in zip(one.logits, other.logits, strict=True)
    )
    return all(close) and most <= 3 * least + _ROUNDING * usual


def same_model(one: "ModelInfo", other: "ModelInfo") -> bool:
    """Equal content and equal behaviour. Records before version 3 have a hash of the computation, or only weights."""
    if one.behaviour and other.behaviour:
        return one.content_sha256 == other.content_sha256 and same_behaviour(one.behaviour, other.behaviour)
    if one.identity and other.identity and not (one.behaviour or other.behaviour):
        return one.identity == other.identity
    return one.weights_sha256 == other.weights_sha256


class ImagesKey(NamedTuple):
    sha256: str
    input_size: tuple[int, int, int] | None
    versions: tuple[str, ...] | None
    """The hashes of the corrupted images, or of whatever else the averages are over."""


def question(images: ImagesKey, threats: Iterable[Threat], protocol: "Protocol") -> dict[str, Any]:
    """What makes two records comparable. The attacks count with all their options, however they were labelled."""
    attacks = sorted(digest([name.split("#")[0].split(":")[0], options]) for name, options in protocol.attacks.items())
    return {
        "images": images.sha256,
        "input size": images.input_size,
        "threats": tuple(map(str, threats)),
        "corrupted images": images.versions,
        "mask": protocol.mask.sha256 if protocol.mask else "",
        "errors that count": tuple(protocol.errors or ()),
        "access": (protocol.access, protocol.queries),
        ATTACKS: digest([protocol.suite, attacks, protocol.surrogates, *protocol.verdict_rule]),
        PLUGIN_CODE: protocol.plugin_code,
    }


def evaluation_settings(images: ImagesKey, threats: Iterable[Threat], protocol: "Protocol") -> dict[str, Any]:
    """The question, and all else but the model that can change the answer."""
    return question(images, threats, protocol) | {
        "seed": protocol.seed,
        "--curve": protocol.curve,
        "range of the curve": protocol.curve_radii,
        "--certify": protocol.certifiers,
        "--gradients-from": protocol.gradients_from or "",
        "surrogates": protocol.surrogate_identities,
    }


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ. None is a value that is not known, such as one that an older file lacks."""
    return [key for key, value in wanted.items() if None not in (value, stored[key]) and stored[key] != value]


def code_hashes(run: RunSettings) -> dict[str, str]:
    """The hashes of all the user's code in a run, by the part that it plays."""
    return (run.plugins or {}) | ({"network": run.code_sha256} if run.code_sha256 else {})


def run_settings(run: RunSettings) -> dict[str, Any]:
    plugins = {f"{part} code_sha256": sha for part, sha in (run.plugins or {}).items()}
    recipe = run.recipe | {"val_norms": migrate.val_norms(run.recipe)}
    return recipe | run.model_dump(include=set(_RUN_HASHES)) | plugins


def run_differences(stored: RunSettings, wanted: RunSettings, ignored: Iterable[str] = ()) -> list[str]:
    """One phrase for each way in which `stored` is not the `wanted` run."""
    old, new = run_settings(stored), run_settings(wanted)
    # The weights stand for the folder of --init, unless the run is so old that it lacks their hash.
    skipped = {*ignored, "init" if stored.init_sha256 else "init_sha256"}
    # The contents of the files are not known before version 4, nor while the files are not at hand.
    if not (stored.files_sha256 and wanted.files_sha256) or stored.data_sha256 != wanted.data_sha256:
        skipped.add("files_sha256")
    if stored.recipe.get("val_norms") is None:  # The run is older than that option, and keeps its own norms.
        skipped.add("val_norms")
    found = []
    for name in (name for name in new | old if old.get(name) != new.get(name) and name not in skipped):
        if not name.endswith(" code_sha256"):
            found.append(_RUN_HASHES.get(name) or f"{name} {old.get(name)}, not {new.get(name)}")
        elif stored.plugins is not None and name.split()[0] not in skipped:
            found.append(f"other code for its {name.removesuffix(' code_sha256')}")
    return found


def method_settings(run: RunSettings) -> Mapping[str, Any]:
    """A method is a run without its seed. The hash of its files' contents is left out too, as older runs lack it."""
    return {name: value for name, value in run_settings(run).items() if name not in ("seed", "files_sha256")}


def method_key(run: RunSettings) -> str:
    """6 and 6.0 are one value."""
    return json.dumps(json.loads(json.dumps(method_settings(run)), parse_int=float), sort_keys=True)
