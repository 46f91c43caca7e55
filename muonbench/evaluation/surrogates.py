"""A surrogate's examples, made once and kept for every target that sees the same images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.arena.arena import Arena
from muonbench.arena.probe import probe, probed_images
from muonbench.errors import MuonbenchError
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.shards import ShardStore
from muonbench.formats.threat import Threat
from muonbench.models.black_box import black_box_in

_GROUP = 64
"""Examples are made and stored for fixed runs of sample ids, whichever of them a target needs."""


class SurrogateModel:
    def __init__(self, model: nn.Module, key: Any, like: BlockRunner, classes: int, store: ShardStore) -> None:
        """`key` identifies the model and the images. `like` runs the attacked model, which has `classes` classes."""
        runtime = replace(like.model.runtime, precision="fp32")  # Stored examples serve evaluations of any precision.
        try:
            probed = probe(model, probed_images(like.images, runtime.device), runtime, like.model.batch_size)
        except MuonbenchError as error:
            raise MuonbenchError(f"a surrogate does not fit: {error}") from error
        box = black_box_in(like.model.model)
        may_have_others = box is not None and box.last_is_any_other and probed.classes >= classes - 1
        if probed.classes != classes and not may_have_others:
            raise MuonbenchError(f"a surrogate has {probed.classes} classes, and the model {classes}")
        self.key = key
        searched = replace(probed.model, criterion=like.model.criterion)
        self.runner = BlockRunner(searched, like.images, store, like.seed, _GROUP, masks=like.masks)

    def examples(self, ids: Tensor, threat: Threat, recipe: str, craft: Callable[[Arena], Tensor]) -> Tensor:
        key = [self.key, str(threat), recipe, self.runner.seed]
        groups = (ids // _GROUP).unique().tolist()
        return torch.cat([self._group(key, g, threat, craft)[ids[ids // _GROUP == g] % _GROUP] for g in groups])

    def _group(self, key: Any, group: int, threat: Threat, craft: Callable[[Arena], Tensor]) -> Tensor:
        runner = self.runner
        points = runner.store.get(key, str(group))
        if points is None:
            ids = torch.arange(group * _GROUP, min((group + 1) * _GROUP, len(runner.images)))
            points = runner.model.with_enough_memory(lambda: craft(runner.arena(threat, ids))).cpu()
            runner.store.put(key, str(group), points)
        return points
