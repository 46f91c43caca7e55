"""A model that takes part in an evaluation, with what is known about it."""

from dataclasses import dataclass

from torch import nn

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.probe import probed_images
from muonbench.checkpoint import module_digest
from muonbench.data.images import Images
from muonbench.formats import identity
from muonbench.formats.manifest import Manifest
from muonbench.formats.record import ModelInfo
from muonbench.models.adapter import adapt, materialise, untouched
from muonbench.models.computation import computation_digest
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.randomness import forked
from muonbench.store import digest


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    manifest: Manifest | None
    info: ModelInfo
    key: str
    """From the weights and the manifest alone."""

    @classmethod
    def identify(
        cls, model: nn.Module, images: Images, runtime: Runtime, manifest: Manifest | None, name: str | None = None
    ) -> "Subject":
        """Runs `model`, which is on the runtime's device, to learn what it computes on images like these."""
        kind, first = type(model).__name__, probed_images(images, runtime.device)
        materialise(model, images.shape, runtime.device)
        with untouched(model), forked(runtime.device, "identity"), true_fp32(runtime.device):
            adapter = adapt(model, first[:1]).model
            computation = computation_digest(adapter, images.shape, runtime.device)
            weights = declared = module_digest(model)
            if not model.state_dict():  # A function shows no weights, so its logits stand for them.
                plain = AttackedModel(adapter, images.shape, runtime, len(first))
                weights = digest(plain.with_enough_memory(lambda: plain.true_logits(first)).tolist())
        info = ModelInfo(
            name=name or (manifest.name if manifest else kind),
            weights_sha256=weights,
            identity=digest([computation, images.resizing]),
            architecture=manifest.architecture if manifest else kind,
            checkpoint=manifest.checkpoint if manifest else None,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            extra_data=bool(manifest and manifest.extra_data),
            citation=manifest.citation if manifest else None,
        )
        return cls(model, manifest, info, identity.declared_model_key(declared, manifest))
