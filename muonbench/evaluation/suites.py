"""Suites as data: the attacks of each, and their order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from muonbench.attacks.base import EVERY_THREAT, Attack, attack_from_spec
from muonbench.attacks.campaign import Campaign
from muonbench.attacks.grid import Grid
from muonbench.attacks.labels_only.attack import LabelsOnly
from muonbench.attacks.surprise import flag_surprise
from muonbench.attacks.transfer import TransferPGD
from muonbench.errors import MuonbenchError, unknown
from muonbench.evaluation.options import AttackOptions
from muonbench.formats.threat import Threat
from muonbench.plugins import ATTACKS, NORMS
from muonbench.threats.lookup import threat_model

_PAPER_NORMS = ("linf", "l2")
_TRANSFERS = ("transfer-pgd", "transfer-cw")
_LABEL_NORMS = ("linf", "l2")
"""No attack on labels is known to come near the truth under a sparse threat."""


class Sight(NamedTuple):
    """What the attacks can see of the model."""

    access: Literal["gradients", "scores", "labels"] = "gradients"
    queries: int | None = None
    has_twin: bool = False


WHITE_BOX = Sight()


@dataclass(frozen=True)
class Entry:
    """One attack of a suite."""

    name: str
    attack: Attack
    norms: tuple[str, ...] | None
    """The threats that it runs under; None for every ball."""
    alone: bool = True
    """Whether it gets every correctly classified sample, so that the record has an accuracy for it alone."""
    added: bool = False
    """Whether it waits until the rest of the suite is done under every threat.

    The rest then finds just what it finds without this attack.
    """

    def applies(self, threat: Threat) -> bool:
        return threat.is_ball if self.norms is None else self.norms == EVERY_THREAT or threat.name in self.norms


def _entry(spec: str | Attack, norms: tuple[str, ...] | None = None, alone: bool = True) -> Entry:
    """From `pgd`, `pgd:steps=50,restarts=2` or an instance."""
    if isinstance(spec, Attack):
        named = (name for name in ATTACKS.names() if ATTACKS.get(name)[0] is type(spec))
        return Entry(next(named, type(spec).__name__.lower()), spec, spec.norms)
    if not isinstance(spec, str):
        raise MuonbenchError(f"an attack is a name or an instance of a subclass of muonbench.Attack, not {spec!r}")
    attack = attack_from_spec(spec)
    return Entry(_with_options(spec.strip().lower(), attack), attack, norms or attack.norms, alone)


def _added(entries: Iterable[Entry]) -> list[Entry]:
    return [replace(entry, added=True) for entry in entries]


def _with_options(name: str, attack: Attack) -> str:
    changed = ",".join(f"{key}={value}" for key, value in attack.model_dump(exclude_defaults=True).items())
    return name.partition(":")[0] + (f":{changed}" if changed else "")


def _under_both(first: Entry, second: Entry) -> Entry:
    both = first.norms, second.norms
    if EVERY_THREAT in both:
        return replace(first, norms=EVERY_THREAT)
    return replace(first, norms=first.norms and second.norms and first.norms + second.norms)


def _free_name(entry: Entry, others: list[Entry]) -> str:
    """Equal attacks share a name. Where unequal ones would, their options or a number is added."""
    for other in others:
        if other.attack == entry.attack:
            return other.name
    taken = {other.name for other in others}
    full = _with_options(entry.name, entry.attack)
    choices = (entry.name, full, *(f"{full}#{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in choices if name not in taken)


def _distinct(entries: list[Entry]) -> list[Entry]:
    """Equal attacks are merged, unless only one of them is `added`. Those that need no gradients come last."""
    kept: dict[tuple[str, bool], Entry] = {}
    for entry in entries:
        named = replace(entry, name=_free_name(entry, list(kept.values())))
        key = named.name, named.added
        kept[key] = _under_both(kept[key], named) if key in kept else named
    return sorted(kept.values(), key=lambda entry: (entry.added, entry.attack.black_box))


def _spelt_out(spec: str | Attack) -> list[str | Attack]:
    """`transfer` stands for both transfer attacks."""
    name, colon, options = spec.strip().partition(":") if isinstance(spec, str) else ("", "", "")
    return [each + colon + options for each in _TRANSFERS] if name.lower() == "transfer" else [spec]


@dataclass(frozen=True)
class Suite:
    name: str
    entries: Sequence[Entry] = ()
    beyond_balls: bool = False
    """Whether it takes on the attacks that any other threat names as its own."""
    adapts: bool = False
    """Whether its effort follows the model. Only then can it be expected to leave little to the added attacks."""

    def covers(self, threat: Threat) -> bool:
        return any(entry.applies(threat) for entry in self.entries)

    def entries_under(self, threat: Threat) -> list[Entry]:
        """In the order in which they run, and each attack once."""
        by_name: dict[str, Entry] = {}
        for entry in self.entries:
            if entry.applies(threat):
                by_name.setdefault(entry.name, entry)
        return list(by_name.values())

    def attacks_under(self, threat: Threat, added: bool | None = None) -> list[tuple[str, Attack]]:
        """All of them, or only those that are `added`, or only the others."""
        return [(entry.name, entry.attack) for entry in self.entries_under(threat) if added in (None, entry.added)]

    def describe(self) -> dict[str, dict[str, Any]]:
        return {entry.name: entry.attack.model_dump(mode="json") for entry in self.entries}

    def run(self, campaign: Campaign, added: bool) -> None:
        """Run the attacks that are `added`, or the others."""
        before = campaign.standing
        for entry in self.entries_under(campaign.threat):
            if entry.added == added:
                campaign.attack(entry.name, entry.attack, alone=entry.alone)
        if self.adapts:
            flag_surprise(campaign, before & ~campaign.standing if added else campaign.samples.unforeseen)


_APGD = _entry("apgd")
_AUTOATTACK = _entry("autoattack")
_FAST = Suite("fast", [_entry("race", alone=False)], beyond_balls=True, adapts=True)
_BEYOND_FAST = _added([_APGD, _entry("pgd", _PAPER_NORMS), _entry("cw", _PAPER_NORMS), _AUTOATTACK])
SUITES = {
    suite.name: suite
    for suite in (
        _FAST,
        Suite("apgd", [_APGD]),
        Suite("autoattack", [_AUTOATTACK]),
        replace(_FAST, name="full", entries=[*_FAST.entries, *_BEYOND_FAST]),
    )
}


def _threats_own_entries(threats: Iterable[Threat]) -> list[Entry]:
    entries = []
    for threat in threats:
        if not threat.is_ball and (model := threat_model(threat)).worst_case:
            entries += [_entry(spec, (threat.name,), alone=False) for spec in model.attacks]
    return entries


def _by_queries(access: str, queries: int, threats: Iterable[Threat]) -> list[Entry]:
    """The attack for a black box, under the threats for which it is strong. Some threats need no gradients anyway."""
    if access == "labels":
        norms: tuple[str, ...] = _LABEL_NORMS
    else:
        searched = (each for each in threats if threat_model(each).worst_case)
        others = (each.name for each in searched if not all(e.attack.black_box for e in _threats_own_entries([each])))
        norms = (*NORMS.names(), *others)
    return [Entry(f"{access}-only", attack_from_spec(f"{access}-only:queries={queries}"), norms, False)]


def _require_usable(entries: Iterable[Entry], sight: Sight) -> None:
    for entry in entries:
        reads_only_labels = isinstance(entry.attack, LabelsOnly | TransferPGD | Grid)
        is_usable = (sight.access == "scores" or reads_only_labels) if entry.attack.black_box else sight.has_twin
        if not is_usable:
            raise MuonbenchError(
                f"the attack {entry.name} needs {'scores' if entry.attack.black_box else 'gradients'}, and the model"
                f" gives only {sight.access}. Leave out --suite and --attack"
            )


def _for_a_black_box(suite: Suite, sight: Sight, threats: Sequence[Threat]) -> Suite:
    """`fast` keeps those of its attacks that can run, and gets one that spends the queries."""
    if suite.name not in ("fast", "custom"):
        raise MuonbenchError(
            f"the suite {suite.name} needs gradients, and the model gives only {sight.access}. Leave out --suite"
        )
    entries = [entry for entry in suite.entries if entry.attack.black_box or sight.has_twin]
    if suite.name == "fast":
        entries += _by_queries(sight.access, sight.queries or 1, threats)
    return replace(suite, entries=entries, adapts=False)


def build_suite(
    options: AttackOptions, has_surrogates: bool, threats: Sequence[Threat] = (), sight: Sight = WHITE_BOX
) -> Suite:
    """Single attacks run after the named suite, or alone without one. Surrogates add the transfer attacks."""
    name = options.suite
    if name and name not in SUITES:
        raise unknown("suite", name, SUITES)
    suite = SUITES[name] if name else Suite("custom") if options.attacks else SUITES["fast"]
    singles = [_entry(each) for spec in options.attacks for each in _spelt_out(spec)]
    if suite.beyond_balls:
        suite = replace(suite, entries=[*suite.entries, *_threats_own_entries(threats)])
    if sight.access != "gradients":
        _require_usable(singles, sight)
        suite = _for_a_black_box(suite, sight, threats)
    entries = [*suite.entries, *(_added(singles) if name else singles)]
    transfers = any(isinstance(entry.attack, TransferPGD) for entry in entries)
    if transfers and not has_surrogates:
        raise MuonbenchError("a transfer attack needs a --surrogate model")
    if has_surrogates and not transfers:
        entries += _added(_entry(spec, _PAPER_NORMS) for spec in _TRANSFERS)
    return replace(suite, entries=_distinct(entries))
