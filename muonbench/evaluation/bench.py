"""One model and one set of images, worked through in blocks that are stored as they finish and shared among ranks."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from muonbench.attacks.arena import Arena, Surrogate
from muonbench.attacks.base import CannotRun, Step
from muonbench.attacks.target import Target
from muonbench.data.images import Images
from muonbench.errors import MuonbenchError, brief
from muonbench.evaluation.probe import checked
from muonbench.evaluation.shards import Shard, Shelf
from muonbench.runtime import ranks
from muonbench.runtime.randomness import forked
from muonbench.specs.threat import Threat

log = logging.getLogger(__name__)


@dataclass
class Bench:
    target: Target
    images: Images
    shelf: Shelf
    seed: int
    block: int
    """Samples in a block. It does not depend on the number of ranks, so neither does any result."""
    keep_points: bool = False
    surrogates: Sequence[Surrogate] = ()

    def arena(self, threat: Threat, ids: Tensor) -> Arena:
        device = self.target.runtime.device
        images, labels = self.images.take(ids).to(device), self.images.labels[ids].to(device)
        return Arena(self.target, threat, ids, images, labels, self.seed, self.surrogates)

    def classify(self) -> list[Shard]:
        """The clean pass. In its shards, `fooled` means misclassified."""

        def classify(arena: Arena) -> None:
            arena.fooled = checked(self.target.true_logits(arena.x)).argmax(1) != arena.labels

        everyone, unmoved = torch.arange(len(self.images)), Threat.parse("linf", 0)
        shards = self._share("clean", "clean", everyone, lambda ids: self._play(classify, unmoved, ids, None, False))
        for shard in shards:
            if shard.error:
                raise MuonbenchError(f"the model failed on clean images: {shard.error}")
        return shards

    def run(self, key: Any, title: str, step: Step, threat: Threat, ids: Tensor, closest: Tensor) -> list[Shard]:
        return self._share(
            key, title, ids, lambda block: self._play(step.run, threat, block, closest, self.keep_points)
        )

    def _share(self, key: Any, title: str, ids: Tensor, play: Callable[[Tensor], Shard]) -> list[Shard]:
        stored = ranks.on_first(lambda: list(self.shelf.shards(key)))
        for shard in stored:
            ids = ids[~torch.isin(ids, shard.ids)]
        blocks = ids.split(self.block)[ranks.rank() :: ranks.count()] if len(ids) else ()
        hidden = True if ranks.rank() or not log.isEnabledFor(logging.INFO) else None
        fresh = []
        for block in tqdm(blocks, desc=title, unit="block", disable=hidden, leave=False):
            shard = play(block)
            # A failure may not recur, so a resume tries it again.
            if not shard.error:
                self.shelf.put_shard(key, shard)
            fresh.append(replace(shard, points=None))
        return sorted(stored + [shard for own in ranks.gather(fresh) for shard in own], key=lambda s: int(s.ids[0]))

    def _play(
        self, run: Callable[[Arena], object], threat: Threat, ids: Tensor, closest: Tensor | None, keep: bool
    ) -> Shard:
        target, start = self.target, time.monotonic()
        forwards, backwards = target.forwards, target.backwards

        def attempt() -> Arena:
            arena = self.arena(threat, ids)
            if closest is not None:
                arena.closest = closest[ids].to(arena.closest)
            with forked(target.runtime.device, self.seed, "block", int(ids[0])):
                run(arena)
            return arena

        try:
            arena = target.with_enough_memory(attempt)
        except MuonbenchError:
            raise
        except Exception as error:  # A plug-in or a user's model may raise anything. No sample passes for it.
            none, not_run = torch.zeros(len(ids), dtype=torch.bool), isinstance(error, CannotRun)
            outcomes = (none, none if not_run else ~none, none, none, torch.full((len(ids),), torch.inf))
            cause = str(error) if not_run else brief(error)
            return Shard(ids, *outcomes, 0, 0, time.monotonic() - start, error=cause, not_run=not_run)
        return Shard(
            ids,
            **{name: getattr(arena, name).cpu() for name in ("fooled", "errored", "blind", "masked", "closest")},
            forwards=target.forwards - forwards,
            backwards=target.backwards - backwards,
            seconds=time.monotonic() - start,
            points=arena.counterexamples[arena.fooled].cpu() if keep else None,
        )
