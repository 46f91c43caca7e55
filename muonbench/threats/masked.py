"""A mask around any threat: what the threat admits, as far as it changes only the pixels of the mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from muonbench.data.images import Images
from muonbench.data.masks import Masks
from muonbench.errors import MuonbenchError
from muonbench.formats.threat import Threat
from muonbench.runtime.randomness import generator
from muonbench.threats.base import ThreatModel
from muonbench.threats.lookup import threat_model
from muonbench.threats.sparse import SparseThreat

_TRIED = 8
"""So many images show whether a threat can keep to a mask."""


@dataclass(frozen=True)
class Masked:
    """It stands in for `threat` on one batch of images."""

    threat: ThreatModel
    mask: Tensor
    """(batch, 1, height, width): True where a pixel may change."""

    def admit(self, x: Tensor, proposal: Tensor) -> Tensor:
        if isinstance(self.threat, SparseThreat):
            return self.threat.admit(x, proposal, self.mask)
        return self.threat.admit(x.clone(), proposal.where(self.mask, x)).reshape(x.shape).where(self.mask, x)

    def vertex(self, x: Tensor, gradient: Tensor) -> Tensor:
        if isinstance(self.threat, SparseThreat):
            return self.threat.vertex(x, gradient, self.mask)
        return self.threat.vertex(x, gradient * self.mask).where(self.mask, x)

    def random_start(self, x: Tensor, uniform: Tensor) -> Tensor:
        if isinstance(self.threat, SparseThreat):
            return self.threat.random_start(x, uniform, self.mask)
        return self.threat.random_start(x, uniform.where(self.mask, x)).where(self.mask, x)

    def contains(self, x: Tensor, images: Tensor) -> Tensor:
        inside = self.threat.contains(x, images) & ((images == x) | self.mask).flatten(1).all(1)
        if isinstance(self.threat, SparseThreat):
            inside &= (self.admit(x, images) == images).flatten(1).all(1)
        return inside


def with_mask(threat: ThreatModel, mask: Tensor | None) -> ThreatModel | Masked:
    return threat if mask is None else Masked(threat, mask)


def _keeps_to_a_mask(model: ThreatModel, x: Tensor, mask: Tensor) -> bool:
    """Whether the part of an admissible change that lies in the mask is admissible too. A tint's is not."""
    noise = torch.rand(x.shape, generator=generator("mask")).to(x)
    proposals = (noise, torch.zeros_like(x), torch.ones_like(x))
    return all(bool(model.contains(x, Masked(model, mask).admit(x, each)).all()) for each in proposals)


def require_maskable(threat: Threat, images: Images, masks: Masks) -> None:
    """Refuses a threat to which a mask means nothing, and a mask that has no room for the threat."""
    model = threat_model(threat)
    first = torch.arange(min(_TRIED, len(images)))
    is_local = model.worst_case and model.takes_a_mask
    if not (is_local and _keeps_to_a_mask(model, images.take(first).cpu(), masks.take(first))):
        raise MuonbenchError(
            f"a mask means nothing to the threat {threat.name}, which changes the image as a whole. Attack under it in"
            " another command, without --mask"
        )
    if not isinstance(model, SparseThreat):
        return
    for ids in masks.distinct.split(64):
        mask = masks.take(ids)
        has_room = model.support_within(mask.float(), mask).flatten(1).any(1)
        if not has_room.all():
            sample = int(ids[~has_room][0])
            whose = f" of {images.names[sample] if images.names else f'sample {sample}'}" * (len(masks.distinct) > 1)
            raise MuonbenchError(f"{threat} fits nowhere inside the mask{whose}: give a smaller size or a larger mask")
