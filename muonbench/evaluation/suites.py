"""Which attacks a suite runs, in what order, and when it escalates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from muonbench.attacks.apgd import APGD
from muonbench.attacks.autoattack import ReferenceSquare
from muonbench.attacks.base import Attack
from muonbench.attacks.sentinel import Sentinel
from muonbench.attacks.square import Square
from muonbench.attacks.transfer import TransferPGD
from muonbench.errors import MuonbenchError, unknown
from muonbench.evaluation.contest import Contest
from muonbench.plugins import ATTACKS
from muonbench.specs.documents import parse_pairs, validate

_PAPER_NORMS = ("linf", "l2")
_TRANSFERS = ("transfer-pgd", "transfer-cw")
SUITES: dict[str, dict[str, tuple[str, ...] | None]] = {
    "fast": {"race": None},
    "apgd": {"apgd": None},
    "autoattack": {"autoattack": None},
    "full": {"race": None, "apgd": None, "pgd": _PAPER_NORMS, "cw": _PAPER_NORMS, "autoattack": None},
}
"""The attacks of each suite, with the norms that they are limited to."""


@dataclass(frozen=True)
class Entry:
    name: str
    attack: Attack
    norms: tuple[str, ...] | None

    def applies(self, norm: str) -> bool:
        return self.norms is None or norm in self.norms


def _entries(spec: str | Attack, norms: tuple[str, ...] | None = None) -> list[Entry]:
    """From `pgd`, `pgd:steps=50,restarts=2` or an instance."""
    if isinstance(spec, Attack):
        named = (name for name in ATTACKS.names() if ATTACKS.get(name)[0] is type(spec))
        return [Entry(next(named, type(spec).__name__.lower()), spec, spec.norms)]
    name, colon, text = spec.strip().partition(":")
    if name.lower() == "transfer":
        return [entry for each in _TRANSFERS for entry in _entries(each + colon + text)]
    kind: Any = ATTACKS.get(name)[0]
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise MuonbenchError(f"the attack {name} must be a subclass of muonbench.Attack")
    options = parse_pairs(text.split(",")) if text else {}
    attack = validate(kind, options, f"the attack {name}")
    changed = ",".join(f"{key}={value}" for key, value in attack.model_dump(exclude_defaults=True).items())
    return [Entry(name.lower() + (f":{changed}" if changed else ""), attack, norms or attack.norms)]


@dataclass
class Suite:
    name: str
    entries: list[Entry] = field(default_factory=list)

    @classmethod
    def build(cls, name: str | None, attacks: Sequence[str | Attack], has_surrogates: bool) -> "Suite":
        """`attacks` run after the suite `name`, or alone without one. Surrogates add the transfer attacks."""
        suite = cls(name.strip().lower() if name else "custom" if attacks else "fast")
        if suite.name not in SUITES and (name or not attacks):
            raise unknown("suite", suite.name, SUITES)
        entries = [entry for spec, norms in SUITES.get(suite.name, {}).items() for entry in _entries(spec, norms)]
        entries += [entry for spec in attacks for entry in _entries(spec)]
        transfers = any(isinstance(entry.attack, TransferPGD) for entry in entries)
        if transfers and not has_surrogates:
            raise MuonbenchError("a transfer attack needs a --surrogate model")
        if has_surrogates and not transfers:
            entries += [entry for spec in _TRANSFERS for entry in _entries(spec, _PAPER_NORMS)]
        suite.entries = sorted({entry.name: entry for entry in entries}.values(), key=lambda e: e.attack.black_box)
        return suite

    def covers(self, norm: str) -> bool:
        return any(entry.applies(norm) for entry in self.entries)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {entry.name: entry.attack.model_dump(mode="json") for entry in self.entries}

    def play(self, contest: Contest, distrust_gradients: bool) -> None:
        for entry in self.entries:
            if entry.applies(contest.threat.norm):
                contest.attack(entry.name, entry.attack, alone=entry.name != "race" or self.name == "custom")
        if self.name == "fast":
            _consult_sentinel(contest)
        affected = contest.standing & (contest.blind | distrust_gradients)
        if affected.any():
            if not distrust_gradients:
                contest.findings.warn(
                    "gradients",
                    f"Under {contest.threat}, gradients were zero or not finite on {int(affected.sum())} surviving"
                    " samples. Gradient-free search was added for them.",
                )
            contest.top_up("square", Square(), affected)


def _consult_sentinel(contest: Contest) -> None:
    sentinel, standing = Sentinel(), contest.standing
    closest = torch.zeros_like(standing)
    closest[contest.closest.masked_fill(~standing, torch.inf).argsort(stable=True)[: sentinel.samples]] = True
    contest.attack("sentinel", sentinel, closest & standing)
    if not contest.masked.any():
        return
    leads, consulted = int(contest.masked.sum()), int((closest & standing).sum())
    # On a sound model too, random search now and then finds a better local optimum. The escalation settles it.
    by_chance = (leads, consulted) == (1, sentinel.samples)
    found = (
        f"random search beat the gradients on {leads} of the {consulted} closest samples. The search was escalated to"
        " APGD and Square"
    )
    if by_chance and not (contest.masked & contest.fooled).any():
        contest.findings.note(f"Under {contest.threat}, {found}.")
    else:
        contest.findings.warn(
            "masking", f"Gradient masking under {contest.threat}: {found}; the true robustness may still be lower."
        )
    for name, attack in (("apgd", APGD()), ("square", Square()), ("reference-square", ReferenceSquare())):
        contest.top_up(name, attack, standing)
