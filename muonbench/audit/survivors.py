"""`verify`'s test of the claimed survivors: a random sample of them is attacked again."""

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from muonbench.audit.options import VerifyOptions
from muonbench.audit.reopened import Reopened
from muonbench.audit.spot_check import FALSE_ALARMS, NOISE, RANDOMISED_NOISE, UNION_NOISE, SpotCheck
from muonbench.findings import Findings
from muonbench.formats.masks import members
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.gate.verdicts import Check

_FLAGS_OF_ATTACKS = ("masking", "gradients")


class _Claim(NamedTuple):
    """The claim that these samples survive these threats: under one named attack, or else under any."""

    survivors: int
    threats: list[Threat]
    noise: float = NOISE
    attack: str | None = None


def _claims(record: Record) -> dict[str, _Claim]:
    claims = {str(entry.threat): _Claim(entry.survived, [entry.threat]) for entry in record.outcomes}
    if len(record.headline) > 1:
        claims["Union"] = _Claim(record.score.mask, [entry.threat for entry in record.headline.values()], UNION_NOISE)
    for entry in record.headline.values():
        for name, survivors in entry.attacks.items():
            broken_by_others = survivors & ~entry.survived
            if broken_by_others and not name.startswith("transfer"):
                # Most attacks alone depend on their seed far more than AutoAttack does.
                noise = UNION_NOISE if name == "autoattack" else RANDOMISED_NOISE
                claims[f"{entry.threat}, {name} alone"] = _Claim(broken_by_others, [entry.threat], noise, name)
    return claims


def _fallen(
    reopened: Reopened, threat: Threat, alone: str | None, ids: list[int], options: VerifyOptions, findings: Findings
) -> set[int]:
    """Those of `ids` that fall to the attack `alone`, or without one to the whole search."""
    if not ids:
        return set()
    attacks = reopened.recorded_attacks(threat)
    if alone is None:
        search = reopened.whole_search(threat, options.suite)
    elif alone in attacks:
        search = {"attacks": [attacks[alone]]}
    else:
        return set(ids)  # An attack that never ran has no survivors.
    again = reopened.attack_to_the_end(threat, torch.tensor(ids), seed=options.seed, **search)
    if alone is None:
        findings.flags += [flag for flag in again.flags if flag in _FLAGS_OF_ATTACKS]
    return set(ids) - {ids[place] for place in members(again.score.mask)}


def _judged(record: Record, name: str, plan: SpotCheck, size: int, fell: list[int]) -> Check:
    message = f"{name}: {len(fell)} of {size} claimed survivors fell, and noise explains {plan.allowed(size)}."
    if len(fell) > plan.allowed(size):
        points = 100 * len(fell) / size * plan.survivors / plan.images
        message += f" The record is about {points:.1f} points too high."
        return Check(name, "fail", message, [*map(record.data.sample_name, fell)])
    message += f" An overstatement of up to {100 * plan.could_miss(size):.1f} points could have been missed."
    return Check(name, "pass", message)


def check_survivors(reopened: Reopened, options: VerifyOptions, findings: Findings) -> Iterator[Check]:
    """One random order of the images gives each claim its sample, so that the samples overlap and share the work.

    The flags that the attacks raise are added to `findings`.
    """
    record = reopened.record
    claims = _claims(record)
    order = random.Random(options.seed).sample(range(record.samples), record.samples)
    plans = {}
    chosen = {}
    wanted: dict[tuple[Threat, str | None], set[int]] = defaultdict(set)
    for name, claim in claims.items():
        noise = RANDOMISED_NOISE if reopened.eot or record.protocol.queries else claim.noise
        survivors = set(members(claim.survivors))
        plans[name] = SpotCheck(record.samples, len(survivors), noise, FALSE_ALARMS / len(claims))
        chosen[name] = [each for each in order if each in survivors][: options.samples or plans[name].default_size()]
        for threat in claim.threats:
            wanted[threat, claim.attack].update(chosen[name])
    fallen = {
        (threat, alone): _fallen(reopened, threat, alone, sorted(ids), options, findings)
        for (threat, alone), ids in wanted.items()
    }
    for name, claim in claims.items():
        fell = set().union(*(fallen[threat, claim.attack] for threat in claim.threats)).intersection(chosen[name])
        yield _judged(record, name, plans[name], len(chosen[name]), sorted(fell))
