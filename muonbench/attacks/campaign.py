"""What a rule that sends attacks at the survivors may know and do. The engine provides it."""

from typing import Protocol

from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.ledger import Ledger
from muonbench.attacks.base import Attack
from muonbench.findings import Findings
from muonbench.formats.threat import Threat


class Campaign(Protocol):
    """All the attacks on one model under one threat. Every mask has an entry for each sample of the evaluation."""

    threat: Threat
    correct: Tensor
    samples: Ledger
    findings: Findings

    @property
    def model(self) -> AttackedModel: ...

    @property
    def standing(self) -> Tensor:
        """The samples that are classified correctly and have no counterexample so far."""

    def attack(
        self, name: str, attack: Attack, among: Tensor | None = None, alone: bool = False, watched: bool = True
    ) -> None:
        """Attack the samples that stand, or those in the mask `among`."""

    def top_up(self, name: str, attack: Attack, among: Tensor, watched: bool = True) -> None:
        """Attack those of `among` that stand and have not had this attack yet."""
