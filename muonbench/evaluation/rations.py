"""How an image's budget of queries is shared among threats and attacks, and the runner that holds them to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.ledger import Ledger
from muonbench.arena.rationed import RationedArena
from muonbench.attacks.base import Stage
from muonbench.attacks.transfer import TransferPGD
from muonbench.errors import MuonbenchError
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.shards import Shard
from muonbench.evaluation.suites import Entry, Suite
from muonbench.formats.threat import Threat

_RESERVED_SHARE = 0.02
_LEAST_RESERVE = 6
"""For transfer, a twin's attacks and added attacks. It is set aside without them too, so that they cost the rest of
the suite nothing."""
_LEAST_RATION = 2

Rations = Mapping[tuple[Threat, Stage], int]


def _is_main(entry: Entry) -> bool:
    return entry.attack.black_box and not entry.added and not isinstance(entry.attack, TransferPGD)


def _shares(entries: Sequence[Entry], queries: int) -> dict[Stage, int]:
    """One query of each stage is for the image's own scores."""
    stages = [stage for entry in entries for stage in entry.attack.stages()]
    return {stage: queries // len(stages) - 1 for stage in stages}


def share_out(suite: Suite, threats: Sequence[Threat], queries: int, taken: int) -> Rations:
    """Each threat gets an equal part of an image's `queries`, of which so many are `taken` by other work."""
    rations: dict[tuple[Threat, Stage], int] = {}
    part = (queries - taken) // max(1, len(threats))
    reserve = max(_LEAST_RESERVE, math.ceil(_RESERVED_SHARE * part))
    for threat in threats:
        entries = suite.entries_under(threat)
        main = _shares([entry for entry in entries if _is_main(entry)], part - reserve)
        others = _shares([entry for entry in entries if not _is_main(entry)], reserve if main else part)
        rations |= {(threat, stage): ration for stage, ration in (others | main).items()}
    if queries < taken or min(rations.values(), default=_LEAST_RATION) < _LEAST_RATION:
        raise MuonbenchError(
            f"{queries:,} queries for each image are too few: {taken:,} go to the checks on the model and to the images"
            f" as they are, and the rest is shared among {len(rations)} searches. Raise --queries (queries= in Python)"
        )
    return rations


@dataclass
class RationedRunner(BlockRunner):
    rations: Rations = field(default_factory=dict)
    guided: AttackedModel | None = None
    """For the stages that take gradients: the user's twin, with the verdicts of the black box."""
    ration: int = 100
    """The ration of the stage that is under way. Outside any, as when a page rounds a counterexample, it is this."""

    def arena(self, threat: Threat, ids: Tensor) -> Arena:
        return RationedArena(super().arena(threat, ids), self.ration, searches_a_twin=self.model is self.guided)

    def run(self, key: Any, title: str, stage: Stage, threat: Threat, ids: Tensor, known: Ledger) -> list[Shard]:
        model = self.model if stage.black_box or self.guided is None else self.guided
        runner = replace(self, model=model, ration=self.rations[threat, stage])
        return BlockRunner.run(runner, key, title, stage, threat, ids, known)
