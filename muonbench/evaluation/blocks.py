"""One model and one set of images, worked through in blocks that are stored as they finish and shared among ranks."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from muonbench.arena.arena import Arena, Surrogate
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.interior import Interior
from muonbench.arena.ledger import Ledger
from muonbench.arena.verifier import Verifier
from muonbench.attacks.base import CannotRun, Stage
from muonbench.data.images import Images
from muonbench.data.masks import Masks
from muonbench.errors import Interrupted, MuonbenchError, located
from muonbench.evaluation.meter import Meter
from muonbench.evaluation.shards import Shard, ShardStore
from muonbench.formats.criterion import Criterion
from muonbench.formats.threat import Threat
from muonbench.runtime import ranks
from muonbench.runtime.device import return_free_memory
from muonbench.runtime.randomness import forked

POOLED_BATCHES = 4
"""More would fill the last passes better, but a kill loses the block that is under way."""

Work = Callable[[Tensor], tuple[Ledger, Tensor | None]]
"""Takes the ids of a block. Returns what it found, and the counterexamples if they are kept."""
_POOLED_VALUES = 5_000_000
"""The race keeps a point for each of an image's pairs, so it pools fewer batches of very large images."""


class TimeLimit:
    """It passes only once a block is done, so that a command that is run again and again always gets further."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end, self.progressed = time.monotonic() + seconds, False

    @property
    def passed(self) -> bool:
        return self.progressed and time.monotonic() >= self._end


@dataclass
class BlockRunner:
    model: AttackedModel
    images: Images
    store: ShardStore
    seed: int
    block: int
    """Samples in a block, unless its stage is pooled. No result depends on the number of ranks."""
    keep_points: bool = False
    surrogates: Sequence[Surrogate] = ()
    time_limit: TimeLimit = field(default_factory=TimeLimit)
    meter: Meter = field(default_factory=Meter)
    interior: Interior = field(default_factory=Interior)
    masks: Masks | None = None

    def load(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        device = self.model.runtime.device
        return self.images.take(ids).to(device), self.images.labels[ids].to(device)

    def mask(self, ids: Tensor) -> Tensor | None:
        return self.masks.take(ids).to(self.model.runtime.device) if self.masks else None

    def arena(self, threat: Threat, ids: Tensor) -> Arena:
        images, labels = self.load(ids)
        return Arena(self.model, threat, ids, images, labels, self.seed, self.surrogates, self.interior, self.mask(ids))

    def classify(self, title: str = "clean", criterion: Criterion | None = None) -> tuple[Tensor, list[Shard]]:
        """On which of the images the model makes no mistake that counts. In the shards, `fooled` marks the others."""
        criterion = criterion or self.model.criterion.on_clean_images

        def work(ids: Tensor) -> tuple[Ledger, None]:
            images, labels = self.load(ids)
            ledger, x = Ledger.blank(len(ids), labels.device), images.flatten(1)
            Verifier(self.model, Threat.parse("linf", 0), x, labels, ledger).classify(criterion)
            if ledger.errored.any():
                raise MuonbenchError(f"the model gives NaN or infinite logits on {title} images")
            return ledger, None

        shards = self.share(title, title, torch.arange(len(self.images)), work)
        correct = torch.zeros(len(self.images), dtype=torch.bool)
        for shard in shards:
            if shard.error:
                raise MuonbenchError(f"the model failed on {title} images: {shard.error}")
            correct[shard.ids] = ~shard.ledger.fooled
        return correct, shards

    def run(self, key: Any, title: str, stage: Stage, threat: Threat, ids: Tensor, known: Ledger) -> list[Shard]:
        """Run `stage` on the samples `ids`. `known` is the ledger of all samples, as the earlier stages left it."""
        return self.share(
            key, title, ids, partial(self._attack, stage, threat, known), stage.pooled and not self.model.eot
        )

    def _attack(self, stage: Stage, threat: Threat, known: Ledger, ids: Tensor) -> tuple[Ledger, Tensor | None]:
        arena = self.arena(threat, ids)
        arena.lowest_margin.copy_(known.lowest_margin[ids])
        with nullcontext() if stage.tolerates_bf16 else self.model.in_fp32():
            returned = stage.run(arena)
        for each in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(each, Tensor | np.ndarray) and each.shape in (arena.x.shape, (len(ids), *arena.shape)):
                arena.submit(arena.rows, torch.as_tensor(each))
        arena.finish()
        arena.ledger.tried.fill_(arena.proposed)
        return arena.ledger, arena.counterexamples[arena.fooled].cpu() if self.keep_points else None

    def _blocks(self, ids: Tensor, pooled: bool) -> Sequence[Tensor]:
        """Pooled blocks are of equal size, and so many that each rank gets the same number."""
        if not pooled:
            return ids.split(self.block)
        batches = min(POOLED_BATCHES, max(1, _POOLED_VALUES // (self.block * math.prod(self.images.shape))))
        rounds = math.ceil(len(ids) / (batches * self.block * ranks.count()))
        return ids.tensor_split(min(len(ids), rounds * ranks.count()))

    def share(self, key: Any, title: str, ids: Tensor, work: Work, pooled: bool = False) -> list[Shard]:
        """The shards of `ids`: those that are stored, and the rest from the ranks, which take blocks in turn."""
        stored = ranks.on_first(lambda: list(self.store.shards(key)))
        for shard in stored:
            ids = ids[~torch.isin(ids, shard.ids)]
        blocks = self._blocks(ids, pooled)[ranks.rank() :: ranks.count()] if len(ids) else ()
        self.meter.title, self.meter.blocks_done = title, 0.0
        fresh: list[Shard] = []
        for number, block in enumerate(blocks):
            if self.time_limit.passed:
                break
            if number and (pooled or number % POOLED_BATCHES == 0):
                return_free_memory()
            shard = self._run_block(work, block)
            self.meter.blocks_done = (len(fresh) + 1) / len(blocks)
            # A failure may not recur, so a resume tries it again.
            if not shard.error:
                self.store.put_shard(key, shard)
                self.time_limit.progressed = True
            fresh.append(replace(shard, points=None))
        done = [shard for own in ranks.gather(fresh) for shard in own]
        if sum(len(shard.ids) for shard in done) < len(ids):
            raise Interrupted("stopped at the time limit. Finished work is kept; the same command goes on")
        return sorted(stored + done, key=lambda shard: int(shard.ids[0]))

    def _run_block(self, work: Work, ids: Tensor) -> Shard:
        model, start = self.model, time.monotonic()
        forwards, backwards = model.forwards, model.backwards

        def attempt() -> tuple[Ledger, Tensor | None]:
            with forked(model.runtime.device, self.seed, "block", int(ids[0])):
                return work(ids)

        try:
            ledger, points = model.with_enough_memory(attempt)
        except MuonbenchError:
            raise
        except CannotRun as cause:
            return Shard(ids, Ledger.blank(len(ids)), 0, 0, time.monotonic() - start, error=str(cause), not_run=True)
        except Exception as error:  # A plug-in or a user's model may raise anything. No sample passes for it.
            ledger = Ledger.blank(len(ids))
            ledger.errored.fill_(True)
            return Shard(ids, ledger, 0, 0, time.monotonic() - start, error=located(error))
        seconds = time.monotonic() - start
        return Shard(ids, ledger.to("cpu"), model.forwards - forwards, model.backwards - backwards, seconds, points)
