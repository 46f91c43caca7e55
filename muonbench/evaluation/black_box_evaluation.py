"""The evaluation of a model that gives only scores or labels, within a budget of queries for each image."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.black_box_probe import probe_black_box
from muonbench.arena.judged import judged_by
from muonbench.arena.probe import Probed
from muonbench.arena.twin import require_alike
from muonbench.errors import MuonbenchError
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.rations import RationedRunner, share_out
from muonbench.evaluation.shards import ShardStore
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.findings import Findings
from muonbench.models.black_box import black_box_in

CHECKS = {"scores": 120, "labels": 180}
"""The most queries that it takes to open, identify and probe a model. All images share them."""
_DIAGNOSIS = 550
"""The most queries that it takes to see whether the labels are in another order than the outputs."""
_BLOCK = 16
"""A kill loses the block that is under way, and one image may take thousands of calls."""
_TWIN_SLACK = 0.25
"""The black box judges every point at which the margin of the user's twin is under this."""


@dataclass
class BlackBoxEvaluation(Evaluation):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.queries = self.protocol.queries or 0
        searched = [each for each in self.threats if each not in self.versions and (each.radius or not each.is_ball)]
        # Under --errors, the images that are left out are classified too, and the others twice.
        clean = len(self.data.images) + len(self.question.given.images) * bool(self.protocol.errors)
        taken = math.ceil((CHECKS[self.protocol.access] + clean) / len(self.data.images))
        taken += sum(len(each.parts) for each in self.versions.values())
        self._rations = share_out(self.suite, searched, self.queries, taken)
        self._unspent_if_wrong = self.queries - taken
        self._guided: AttackedModel | None = None

    @property
    def searches_the_model_itself(self) -> bool:
        return False

    def _probe(self, stack: ExitStack, images: Tensor, batch_size: int) -> Probed:
        probed = probe_black_box(self.subject.model, images, self.runtime.device, batch_size, self.protocol.criterion)
        if self.protocol.access == "labels":
            probed.model.probabilities = False
            self._require_untargeted(probed.classes)
        probed.findings.warn(
            f"{self.protocol.access}-only",
            f"The attacks saw only the model's {self.protocol.access}, with at most {self.queries:,} queries for each"
            " image. An attacker with more queries, or with the model's gradients, may break more images, and far"
            " more if the model is quantised.",
        )
        if twin := self._probe_twin(stack, images, batch_size):
            self._follow(twin, probed, images)
        return probed

    def _require_untargeted(self, outputs: int) -> None:
        """A search by labels must start from a break, and random images seldom get one class of many."""
        box = black_box_in(self.subject.model)
        has_a_choice = outputs - bool(box and box.last_is_any_other) > 2
        if has_a_choice and not self.twin and any(wrong is not None for _, wrong in self.protocol.errors or ()):
            raise MuonbenchError(
                "there is no attack for a chosen wrong class on a model that gives only labels. Write --errors TRUE:*,"
                " have the model give scores, or give a twin to --gradients-from"
            )

    def _follow(self, twin: Probed, probed: Probed, images: Tensor) -> None:
        # A model that gives only labels may have a last class that stands for all that the data lacks.
        if self.protocol.access == "scores" and twin.classes != probed.classes:
            raise MuonbenchError(
                f"the model of --gradients-from has {twin.classes} classes, and the attacked one {probed.classes}"
            )
        require_alike(probed.model, twin.model, images.flatten(1))
        self._guided = judged_by(probed.model.model, replace(twin.model, criterion=probed.model.criterion), _TWIN_SLACK)
        probed.findings.note("The gradient attacks searched on another model. Every verdict is this model's.")
        probed.findings.adopt(twin.findings, "Of the model that gives the gradients: ")

    def _runner(self, model: AttackedModel, store: ShardStore, block: int) -> BlockRunner:
        plain = super()._runner(model, store, min(block, _BLOCK))
        return RationedRunner(**vars(plain), rations=self._rations, guided=self._guided)

    def _examine(self, runner: BlockRunner, x: Tensor, classes: int, findings: Findings) -> None:
        """There are no gradients to doubt."""

    def _diagnose(self, classes: int, accuracy: float) -> Findings:
        """The budgets of the misclassified images must pay for it, as no attack spends those."""
        unspent = (1 - accuracy) * len(self.data.images) * self._unspent_if_wrong
        is_paid_for = unspent >= _DIAGNOSIS and not self.protocol.errors
        box = black_box_in(self.subject.model)
        return super()._diagnose(classes - bool(box and box.last_is_any_other), accuracy if is_paid_for else 1.0)

    def _search(self, ledger: ThreatLedger, added: bool) -> None:
        ledger.inherit()
        for entry in () if ledger.is_empty else self.suite.entries_under(ledger.threat):
            if entry.added == added:
                ledger.attack(entry.name, entry.attack, alone=entry.alone, watched=False)

    def _take_second_opinion(self, runner: BlockRunner, ledgers: Sequence[ThreatLedger], findings: Findings) -> None:
        """The record is flagged as it is."""
