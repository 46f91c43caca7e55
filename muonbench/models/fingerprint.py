"""A model's identity: a hash of its content, and its logits on a few fixed images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muonbench.checkpoint import module_digest
from muonbench.formats.manifest import Manifest
from muonbench.formats.record import Behaviour, ModelInfo
from muonbench.models.adapter import Function, adapt, materialise, untouched
from muonbench.models.classifier import Classifier
from muonbench.plugins import ARCHITECTURES
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.randomness import all_forked, generator
from muonbench.source_files import source_digest
from muonbench.store import digest

_GRIDS = (None, None, 16, 8, 4, 2)
"""The cells along a side of each fixed image's random pattern. None is one for each pixel."""
_MOST_CLASSES, _RANDOM_PASSES, _LEVELS = 16, 8, 64


def fixed_images(shape: tuple[int, int, int]) -> Tensor:
    """From noise to broad patches of colour. They lie on the 8-bit grid, away from where a model's rounding flips."""
    channels, *size = shape
    grids = ([min(side, cells or side) for side in size] for cells in _GRIDS)
    random = generator("identity")
    patterns = (torch.randint(256, (1, channels, *grid), generator=random) / 255 for grid in grids)
    return torch.cat([F.interpolate(pattern, size) for pattern in patterns])


@torch.no_grad()
def behaviour(adapter: nn.Module, images: Tensor) -> Behaviour:
    """Each image goes through alone, so that no batch size enters the result."""

    def answers(seed: int) -> Tensor:
        with all_forked(images.device, "identity", seed), true_fp32(images.device):
            logits = torch.cat([adapter(image[None].clone()) for image in images]).cpu().double()
        logits = logits.nan_to_num().clamp(-1e30, 1e30)
        if (
            logits.shape[1] > _MOST_CLASSES
        ):  # Random sums of all classes, in which a masked one does not drown the rest.
            signs = torch.randint(2, (logits.shape[1], _MOST_CLASSES), generator=generator("classes")) * 2.0 - 1
            logits = logits.asinh() @ signs.double()
        return logits.flatten()

    passes = [answers(0), answers(1)]
    if (passes[0] - passes[1]).abs().max() <= 1e-5 * passes[0].abs().median():
        return Behaviour(logits=[float(f"{value:.6g}") for value in passes[0].tolist()])
    spread, mean = torch.std_mean(torch.stack([*passes, *map(answers, range(2, _RANDOM_PASSES))]), 0)
    return Behaviour(logits=[float(f"{value:.6g}") for value in mean.tolist()], spread=float(spread.max()))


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
    """Of the weights, and of what the manifest declares or else of the user's files that define the model."""
    if manifest is None:
        return digest([weights_sha256, source_digest(_code_behind(model), installed_too=False)])
    declared = manifest.model_dump(
        mode="json", include={"architecture", "architecture_options", "code", "preprocessing"}
    )
    if declared["code"] and not declared["code"]["arguments"]:
        del declared["code"]["arguments"]  # `migrate.is_older_record_of` needs the hash that older records hold.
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
            weights = "" if isinstance(model, Function) else module_digest(model)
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
