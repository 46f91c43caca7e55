"""A model's identity: a hash of its content, and its logits on a few fixed images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.checkpoint import module_digest
from muonbench.formats.manifest import Manifest
from muonbench.formats.record import Behaviour, ModelInfo
from muonbench.models.adapter import Function, adapt, materialise
from muonbench.models.behaviour import behaviour, fixed_images
from muonbench.models.black_box import BlackBox
from muonbench.models.classifier import Classifier
from muonbench.models.modes import untouched
from muonbench.plugins import ARCHITECTURES
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.randomness import all_forked
from muonbench.source_files import source_digest
from muonbench.store import digest

_LEVELS = 64


def _rounded(seen: Behaviour) -> list[float]:
    """So coarsely that two devices nearly always agree."""
    logits = torch.tensor(seen.logits, dtype=torch.float64)
    unit = 2 ** logits.abs().median().clamp_min(1e-30).log2().round()
    return [] if seen.spread else [float(unit), *(_LEVELS * (logits / unit).asinh()).round().long().tolist()]


def _code_behind(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield type(module)
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        yield from filter(callable, (*vars(module).values(), *hooks))


def content_digest(model: nn.Module, weights_sha256: str, manifest: Manifest | None) -> str:
    """A hash of the weights, and of what the manifest declares or else of the user's files that define the model."""
    if manifest is None:
        return digest([weights_sha256, source_digest(_code_behind(model), installed_too=False)])
    declared = manifest.model_dump(
        mode="json", include={"architecture", "architecture_options", "code", "preprocessing"}
    )
    # Later keys count only when they are set, as `migrate.is_older_record_of` needs the hash that older records hold.
    later_keys = [("preprocessing", key) for key in ("crop_rounds_down", "bgr", "network_size")]
    for part, key in (("code", "arguments"), *later_keys):
        if declared[part] and not declared[part][key]:
            del declared[part][key]
    plugin = "" if manifest.code else ARCHITECTURES.code(manifest.architecture)
    return digest([weights_sha256, declared, *filter(None, [plugin])])


@dataclass(frozen=True)
class Subject:
    """A model that takes part in an evaluation, with what is known about it."""

    model: nn.Module
    manifest: Manifest | None
    info: ModelInfo

    @classmethod
    def identify(cls, model: nn.Module, image: Tensor, name: str | None = None) -> "Subject":
        """`image` is a batch of one that the model takes, on the model's device."""
        shape = (image.shape[1], image.shape[2], image.shape[3])
        materialise(model, shape, image.device)
        with untouched(model):
            with all_forked(image.device, "adapt"), true_fp32(image.device):
                adapter = adapt(model, image).model
            seen = behaviour(adapter, fixed_images(shape).to(image.device))
            weights = "" if isinstance(model, Function | BlackBox) else module_digest(model)
        manifest, folder = (model.manifest, model.folder) if isinstance(model, Classifier) else (None, None)
        if manifest and folder and model.loaded_sha256 != weights:  # The caller has changed it since.
            stale = dict.fromkeys(("training", "checkpoint", "citation", "clean_accuracy"))
            manifest, folder = manifest.model_copy(update=stale), None
        content, kind = content_digest(model, weights, manifest), type(model).__name__
        info = ModelInfo(
            name=name or (manifest.name if manifest else kind),
            weights_sha256=weights,
            content_sha256=content,
            behaviour=seen,
            identity=digest([content, _rounded(seen)]),
            architecture=manifest.architecture if manifest else kind,
            checkpoint=manifest.checkpoint if manifest else None,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            extra_data=bool(manifest and manifest.extra_data),
            citation=manifest.citation if manifest else None,
            source=folder and folder.as_posix(),
        )
        return cls(model, manifest, info)
