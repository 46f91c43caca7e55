"""Suites as data: the attacks of each, and its rule for going further."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from muonbench.attacks.base import EVERY_THREAT, Attack
from muonbench.attacks.fast.widening import search_without_gradients, widen
from muonbench.attacks.transfer import TransferPGD
from muonbench.errors import MuonbenchError, unknown
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.formats.documents import parse_pairs, validate
from muonbench.formats.threat import Threat
from muonbench.plugins import ATTACKS
from muonbench.threats.lookup import threat_model

_PAPER_NORMS = ("linf", "l2")
_TRANSFERS = ("transfer-pgd", "transfer-cw")


@dataclass(frozen=True)
class Entry:
    """One attack of a suite."""

    name: str
    attack: Attack
    norms: tuple[str, ...] | None
    """The threats that it runs under; None for every ball."""
    alone: bool = True
    """Whether it gets every correctly classified sample, so that the record has an accuracy for it alone."""

    def applies(self, threat: Threat) -> bool:
        return threat.is_ball if self.norms is None else self.norms == EVERY_THREAT or threat.name in self.norms


def _entry(spec: str | Attack, norms: tuple[str, ...] | None = None, alone: bool = True) -> Entry:
    """From `pgd`, `pgd:steps=50,restarts=2` or an instance."""
    if isinstance(spec, Attack):
        named = (name for name in ATTACKS.names() if ATTACKS.get(name)[0] is type(spec))
        return Entry(next(named, type(spec).__name__.lower()), spec, spec.norms)
    if not isinstance(spec, str):
        raise MuonbenchError(f"an attack is a name or an instance of a subclass of muonbench.Attack, not {spec!r}")
    name, _, text = spec.strip().partition(":")
    kind: Any = ATTACKS.get(name)[0]
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise MuonbenchError(f"the attack {name} must be a subclass of muonbench.Attack")
    attack = validate(kind, parse_pairs(text.split(",")) if text else {}, f"the attack {name}")
    return Entry(_with_options(name.lower(), attack), attack, norms or attack.norms, alone)


def _with_options(name: str, attack: Attack) -> str:
    changed = ",".join(f"{key}={value}" for key, value in attack.model_dump(exclude_defaults=True).items())
    return name.partition(":")[0] + (f":{changed}" if changed else "")


def _distinct(entries: list[Entry]) -> list[Entry]:
    """Equal attacks run once. Unequal ones all run, and where they share a name, their options or a number is added."""
    kept: list[Entry] = []
    for entry in entries:
        names = [each.name for each in kept]
        twin = next((place for place, each in enumerate(kept) if each.attack == entry.attack), None)
        if twin is not None:
            both = kept[twin].norms, entry.norms
            merged = EVERY_THREAT if EVERY_THREAT in both else both[0] and both[1] and both[0] + both[1]
            kept[twin] = replace(kept[twin], norms=merged)
            continue
        full = _with_options(entry.name, entry.attack)
        choices = (entry.name, full, *(f"{full}#{number}" for number in range(2, len(names) + 2)))
        kept.append(replace(entry, name=next(name for name in choices if name not in names)))
    return kept


def _spelt_out(spec: str | Attack) -> list[str | Attack]:
    """`transfer` stands for both transfer attacks."""
    name, colon, options = spec.strip().partition(":") if isinstance(spec, str) else ("", "", "")
    return [each + colon + options for each in _TRANSFERS] if name.lower() == "transfer" else [spec]


@dataclass(frozen=True)
class Suite:
    name: str
    entries: Sequence[Entry] = ()
    further: Sequence[Callable[[ThreatLedger], None]] = (search_without_gradients,)
    """Rules that run after the entries, in a ball. Each may attack some of the survivors again."""
    beyond_balls: bool = False
    """Whether it takes on the attacks that any other threat names as its own."""

    def covers(self, threat: Threat) -> bool:
        return any(entry.applies(threat) for entry in self.entries)

    def attacks_under(self, threat: Threat) -> list[tuple[str, Attack]]:
        return [(entry.name, entry.attack) for entry in self.entries if entry.applies(threat)]

    def describe(self) -> dict[str, dict[str, Any]]:
        return {entry.name: entry.attack.model_dump(mode="json") for entry in self.entries}

    def run(self, ledger: ThreatLedger) -> None:
        for entry in self.entries:
            if entry.applies(ledger.threat):
                ledger.attack(entry.name, entry.attack, alone=entry.alone)
        for rule in self.further if ledger.threat.is_ball else ():
            rule(ledger)


_RACE, _APGD, _AUTOATTACK = _entry("race", alone=False), _entry("apgd"), _entry("autoattack")
SUITES = {
    suite.name: suite
    for suite in (
        Suite("fast", [_RACE], further=[widen, search_without_gradients], beyond_balls=True),
        Suite("apgd", [_APGD]),
        Suite("autoattack", [_AUTOATTACK]),
        Suite(
            "full",
            [_RACE, _APGD, _entry("pgd", _PAPER_NORMS), _entry("cw", _PAPER_NORMS), _AUTOATTACK],
            beyond_balls=True,
        ),
    )
}


def build_suite(options: AttackOptions, has_surrogates: bool, threats: Iterable[Threat] = ()) -> Suite:
    """Single attacks run after the named suite, or alone without one. Surrogates add the transfer attacks."""
    name, attacks = options.suite, options.attacks
    if name and name not in SUITES:
        raise unknown("suite", name, SUITES)
    suite = SUITES[name] if name else Suite("custom") if attacks else SUITES["fast"]
    entries = [*suite.entries, *(_entry(each) for spec in attacks for each in _spelt_out(spec))]
    for threat in threats if suite.beyond_balls else ():
        if not threat.is_ball and (model := threat_model(threat)).worst_case:
            entries += [_entry(spec, (threat.name,), alone=False) for spec in model.attacks]
    transfers = any(isinstance(entry.attack, TransferPGD) for entry in entries)
    if transfers and not has_surrogates:
        raise MuonbenchError("a transfer attack needs a --surrogate model")
    if has_surrogates and not transfers:
        entries += [_entry(spec, _PAPER_NORMS) for spec in _TRANSFERS]
    return replace(suite, entries=sorted(_distinct(entries), key=lambda entry: entry.attack.black_box))
