"""A second opinion on the survivors of a suite, from attacks that do not trust the model's scores.

A model that has shown no fault gets spot checks within a small budget, which leave the figures alone. Once there is
a sign that the gradients mislead, under any threat, the other attacks run under every threat for as long as they pay.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.gradient_checks import ADVICE
from muonbench.attacks.base import Attack
from muonbench.attacks.gradient_free import (
    flag_missing_gradients,
    gradient_free_attacks,
    search_without_gradients,
    usual_attacks,
)
from muonbench.attacks.inner_decisions import InnerDecisions, InnerGlance
from muonbench.attacks.labels_only.attack import LabelsOnly
from muonbench.attacks.unsigned_ascent import UnsignedAscent
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.findings import Findings

_SIGNS = frozenset({"jumps", "masking", "gradients", "saturated"})
"""The flags that say that the gradients may have misled the suite."""
_PASSES_A_SURVIVOR = 2
"""The budget grows to this in a large evaluation. The cheapest suite spends over ten times as much."""
_SPOT_STEPS = 5
_SPOT_QUERIES = 250
_QUERIES_A_PIXEL = 6
"""With the attack's default as a limit. A ray has few signs to flip on a small image."""
_FIRST_GROUP = 16
_CHANCE_SHARE = 0.02
"""On a sound model, another gradient attack may break one more image by chance, or just under this share of them."""
_WHAT_IT_IS = {
    "inner-decisions": "an attack on the scores and choices inside the model",
    "unsigned-ascent": "an attack that ignores the sign of the gradients",
    "labels-only": "an attack that sees only the predicted class",
}


class Budget(NamedTuple):
    """What the checks may spend on a sound model. With a trace of its interior, that is 2,500 or 600 passes."""

    jump_segments: int
    """Each takes about 13 passes, and at most 25."""
    fold_segments: int
    """Each takes about 37 passes, and at most 45."""
    passes: int
    """For the spot checks under all threats."""

    @classmethod
    def of(cls, shape: tuple[int, int, int], eot: int | None) -> "Budget":
        budget = cls(8, 2, 260) if shape[1] * shape[2] > 128**2 else cls(32, 6, 1250)
        return budget._replace(passes=budget.passes // (eot or 1))


def has_sign(findings: Findings) -> bool:
    return not _SIGNS.isdisjoint(findings.flags)


class _SpotCheck(NamedTuple):
    name: str
    attack: Attack
    ledger: ThreatLedger
    images: int


def _closest_first(ledger: ThreatLedger) -> Tensor:
    """The ids of the survivors, in the order of their lowest margins."""
    ids = (ledger.standing & ~ledger.samples.errored).nonzero()[:, 0]
    return ids[ledger.samples.lowest_margin[ids].argsort(stable=True)]


def _mask(ledger: ThreatLedger, ids: Tensor) -> Tensor:
    return torch.zeros_like(ledger.correct).index_fill_(0, ids, True)


def _spot(ledger: ThreatLedger, count: int) -> Tensor:
    """A mask of so many survivors, spread over the closer half, as the margins may be what misleads."""
    ids = _closest_first(ledger)
    return _mask(ledger, ids[:: max(1, len(ids) // (2 * count))][:count])


def _while_it_pays(ledger: ThreatLedger, name: str, attack: Attack) -> None:
    """Attack ever larger groups of survivors, until none of a group falls."""
    waiting = _closest_first(ledger)
    size = _FIRST_GROUP
    while len(waiting):
        group = _mask(ledger, waiting[:size])
        ledger.top_up(name, attack, group, watched=False)
        if ledger.standing[group].all():
            return
        waiting = waiting[size:]
        size *= 2


@dataclass
class SecondOpinion:
    runner: BlockRunner
    ledgers: Sequence[ThreatLedger]
    """Each norm's are in the order of their radii."""
    findings: Findings
    is_named_suite: bool
    """If not, the user wants the figure of single attacks, however weak they are."""
    checks: list[str] = field(default_factory=list)
    """The names of those that ran."""

    def run(self) -> None:
        for ledger in self.ledgers:
            flag_missing_gradients(ledger)
        if not has_sign(self.findings):
            for check in self._spot_checks():
                self._spot_check(check)
                if has_sign(self.findings):
                    break
        for ledger in self.ledgers:
            ledger.inherit()
            if has_sign(self.findings) and not ledger.is_empty:
                self._go_further(ledger)

    def _note_that_it_ran(self, name: str) -> None:
        if name not in self.checks:
            self.checks.append(name)

    def _in_doubt(self) -> list[ThreatLedger]:
        """For each threat that is searched by gradients, the ledger of its largest size that has survivors."""
        by_name = {}
        for ledger in self.ledgers:
            takes_gradients = not all(attack.black_box for attack in usual_attacks(ledger.threat).values())
            if takes_gradients and not ledger.is_empty and len(_closest_first(ledger)):
                by_name[ledger.threat.name] = ledger
        return list(by_name.values())

    def _spot_checks(self) -> Iterator[_SpotCheck]:
        """The gradient attacks share a third of the budget each among the threats. Labels get the rest, under one."""
        ledgers = self._in_doubt()
        if not ledgers:
            return
        model = self.runner.model
        survivors = sum(int(ledger.standing.sum()) for ledger in ledgers)
        left = max(Budget.of(model.shape, model.eot).passes, _PASSES_A_SURVIVOR * survivors)
        share = left // (3 * len(ledgers))
        ascent = UnsignedAscent(steps=_SPOT_STEPS)
        costs: list[tuple[str, Attack, int]] = [("unsigned-ascent", ascent, ascent.passes)]
        if self.runner.interior:
            costs.insert(0, ("inner-decisions", InnerGlance(), InnerGlance().passes(self.runner.interior)))
        for name, attack, cost in costs:
            for ledger in ledgers:
                images = min(max(1, share // cost), left // cost, int(ledger.standing.sum()))
                left -= images * cost
                yield _SpotCheck(name, attack, ledger, images)
        if queries := min(_SPOT_QUERIES, math.prod(model.shape), left):
            yield _SpotCheck("labels-only", LabelsOnly(queries=queries), ledgers[0], left // queries)

    def _spot_check(self, check: _SpotCheck) -> None:
        name, attack, ledger, images = check
        if not (images and len(_closest_first(ledger))):
            return
        self._note_that_it_ran(name)
        fallen = ledger.trial(name, attack, _spot(ledger, images))
        if not fallen.any():
            return
        unexplained = fallen.clone()
        for usual_name, usual in usual_attacks(ledger.threat).items():
            unexplained &= ~ledger.trial(usual_name, usual, unexplained & ~ledger.has_had(usual))
        if unexplained.any() or self.is_named_suite:
            ledger.attack(name, attack, fallen, watched=False)
        if unexplained.any():
            self._follow_up(check, int(unexplained.sum()))
        elif not self.is_named_suite:
            self.findings.note(
                f"Under {ledger.threat}, the suite fast breaks some images that the chosen attacks left standing."
                " The figure is that of the chosen attacks alone, so it is too high."
            )

    def _follow_up(self, check: _SpotCheck, breaks: int) -> None:
        """A spot check has broken images that the usual gradient attacks leave. Unless that is chance, it is a sign."""
        name, _, ledger, _ = check
        is_proof = check.attack.black_box and not self.runner.model.eot  # A randomised model may lose a vote by luck.
        if not check.attack.black_box:
            self._top_up_usual(ledger)
            before = int(ledger.standing.sum())
            ledger.top_up(name, self._in_full()[name], ~ledger.samples.errored, watched=False)
            breaks += before - int(ledger.standing.sum())
        if is_proof or breaks >= max(2, _CHANCE_SHARE * len(ledger.correct)):
            self.findings.warn(
                "masking",
                f"Gradient masking under {ledger.threat}: {_WHAT_IT_IS[name]} broke images that the gradient attacks"
                " had left standing, so the model's scores mislead them. More attacks were added, but the true"
                f" robustness may be lower. {ADVICE}",
            )

    def _in_full(self) -> dict[str, Attack]:
        """The gradient attacks that do not trust the scores, if the model gives them anything to work on."""
        attacks: dict[str, Attack] = {}
        if self.runner.interior:
            attacks["inner-decisions"] = InnerDecisions()
        if self.runner.model.usable_gradients:
            attacks["unsigned-ascent"] = UnsignedAscent()
        return attacks

    def _top_up_usual(self, ledger: ThreatLedger) -> None:
        for name, attack in usual_attacks(ledger.threat).items():
            ledger.top_up(name, attack, ~ledger.samples.errored, watched=False)

    def _go_further(self, ledger: ThreatLedger) -> None:
        """The cheap attacks get every survivor, and the costly ones go on while they pay."""
        if self.runner.model.usable_gradients:
            self._top_up_usual(ledger)
        usual = usual_attacks(ledger.threat)
        if all(attack.black_box for attack in usual.values()):
            return
        for name, attack in self._in_full().items():
            self._note_that_it_ran(name)
            ledger.top_up(name, attack, ~ledger.samples.errored, watched=False)
        search_without_gradients(ledger)
        queries = min(LabelsOnly().queries, _QUERIES_A_PIXEL * math.prod(self.runner.model.shape))
        costly = gradient_free_attacks(ledger.threat) | {"labels-only": LabelsOnly(queries=queries)}
        for name, attack in costly.items():
            _while_it_pays(ledger, name, attack)
        self._note_that_it_ran("labels-only")
