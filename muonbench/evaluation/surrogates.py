"""A surrogate's examples, made once and kept for every target that sees the same images."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.attacks.arena import Arena
from muonbench.attacks.target import Target
from muonbench.data.images import Images
from muonbench.errors import MuonbenchError
from muonbench.evaluation.bench import Bench
from muonbench.evaluation.probe import probe, probed_images, untouched
from muonbench.evaluation.shards import Shelf
from muonbench.specs.threat import Threat

_GROUP = 64
"""Examples are made and stored for fixed runs of sample ids, whichever of them a target needs."""


class SurrogateModel:
    def __init__(self, model: nn.Module, key: Any, like: Target, images: Images, shelf: Shelf, seed: int) -> None:
        """`key` identifies the model and the images."""
        self.key = key
        self.bench = Bench(Target(model, like.shape, like.runtime, like.batch_size), images, shelf, seed, _GROUP)

    def prepare(self, stack: ExitStack, classes: int) -> None:
        target, images = self.bench.target, self.bench.images
        stack.enter_context(untouched(target.model))
        first = probed_images(images, target.runtime.device)
        try:
            own, _ = target.with_enough_memory(lambda: probe(target, first))
        except MuonbenchError as error:
            raise MuonbenchError(f"a surrogate does not fit: {error}") from error
        if own != classes:
            raise MuonbenchError(f"a surrogate has {own} classes, and the model {classes}")

    def examples(self, ids: Tensor, threat: Threat, recipe: str, craft: Callable[[Arena], Tensor]) -> Tensor:
        key = [self.key, str(threat), recipe, self.bench.seed]
        groups = (ids // _GROUP).unique().tolist()
        return torch.cat([self._group(key, g, threat, craft)[ids[ids // _GROUP == g] % _GROUP] for g in groups])

    def _group(self, key: Any, group: int, threat: Threat, craft: Callable[[Arena], Tensor]) -> Tensor:
        bench = self.bench
        points = bench.shelf.get(key, str(group))
        if points is None:
            ids = torch.arange(group * _GROUP, min((group + 1) * _GROUP, len(bench.images)))
            points = bench.target.with_enough_memory(lambda: craft(bench.arena(threat, ids))).cpu()
            bench.shelf.put(key, str(group), points)
        return points
