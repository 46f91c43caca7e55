"""`muonbench verify`: is a record that someone else made true of this model?"""

import random
import secrets
from collections.abc import Collection, Iterator
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any, NamedTuple

import torch

from muonbench.arena.criterion import judged_logits
from muonbench.arena.losses import margin
from muonbench.audit.curves import check_curves
from muonbench.audit.options import VerifyOptions
from muonbench.audit.reopened import Reopened
from muonbench.audit.spot_check import FALSE_ALARMS, NOISE, RANDOMISED_NOISE, UNION_NOISE, SpotCheck
from muonbench.audit.statements import check_statements
from muonbench.errors import Contradictory, MuonbenchError
from muonbench.evaluation.engine import REVISION
from muonbench.findings import Findings
from muonbench.formats.criterion import Criterion
from muonbench.formats.masks import members, to_mask
from muonbench.formats.outcomes import Average
from muonbench.formats.record import UNRELIABLE, Record
from muonbench.formats.threat import Threat
from muonbench.gate.verdicts import Check, Status, Verdict
from muonbench.plugins import CERTIFIERS
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.threats.lookup import threat_model
from muonbench.threats.masked import with_mask

_ROUNDING = 1e-3
"""A share of the largest logit. A margin this close to 0 may have either sign on another processor."""
_LEAST_EOT = 20
_BY_THE_ATTACKS = ("masking", "gradients")


def confident_verdicts(
    reopened: Reopened, images: torch.Tensor, ids: torch.Tensor, criterion: Criterion
) -> tuple[torch.Tensor, torch.Tensor]:
    """To which of the images the model clearly gives a harmless answer, and to which clearly one that is a break."""
    logits = reopened.logits(images)
    labels = reopened.data.images.labels[ids]
    margins = margin(judged_logits(criterion, logits, labels), labels)
    band = 0.4 if reopened.eot else _ROUNDING * logits.amax(1).abs().clamp_min(1)
    return margins > band, ~(margins >= -band)


def _clean(reopened: Reopened) -> Check:
    record, images = reopened.record, reopened.data.images
    criterion = record.protocol.criterion.on_clean_images
    blocks = torch.arange(len(images)).split(256)
    wrong = [confident_verdicts(reopened, images.take(ids), ids, criterion)[1] for ids in blocks]
    false = members(record.correct & to_mask(torch.cat(wrong).tolist()))
    if len(false) > RANDOMISED_NOISE * record.samples * bool(reopened.eot):
        message = f"The model misclassifies {len(false)} clean images that the record has as correct."
        return Check("clean", "fail", message, [*map(record.data.sample_name, false)])
    return Check("clean", "pass", f"The {record.correct.bit_count()} images that the record has as correct are so.")


def _replay(reopened: Reopened) -> Check:
    record, total, invalid, denied = reopened.record, 0, 0, set[int]()
    claimed = {entry.threat: entry.survived for entry in record.outcomes}
    for threat, ids, points in reopened.saved_counterexamples():
        mask = reopened.data.masks.take(ids) if reopened.data.masks else None
        inside = with_mask(threat_model(threat), mask).contains(reopened.data.images.take(ids), points)
        valid = inside & ~confident_verdicts(reopened, points, ids, record.protocol.criterion)[0]
        total, invalid = total + len(ids), invalid + int((~valid).sum())
        denied |= {sample for sample in ids[valid].tolist() if claimed.get(threat, 0) >> sample & 1}
    if denied:
        message = f"The record calls {len(denied)} images robust that its own counterexamples break."
        return Check("counterexamples", "fail", message, [*map(record.data.sample_name, sorted(denied))])
    if invalid > RANDOMISED_NOISE * total * bool(reopened.eot):
        message = f"{invalid} of the {total} saved counterexamples lie outside their threat or do not fool the model."
        return Check("counterexamples", "fail", message)
    message = (
        f"The {total} saved counterexamples fool the model." if total else "No counterexample was saved to replay."
    )
    return Check("counterexamples", "pass", message)


def _probe(reopened: Reopened) -> tuple[Findings, list[Average]]:
    """What our own look at the model finds. It also settles whether the model gets any allowance for randomness."""
    evaluation, random_model = reopened.evaluation, bool((own := reopened.subject.info.behaviour) and own.spread)
    with evaluation.prepared() as (runner, classes, findings):
        evaluation.classify(runner, classes, findings)
        averages = [evaluation.average(runner, threat)[0] for threat in evaluation.versions]
    reopened.eot = max(reopened.eot or 0, _LEAST_EOT) if random_model and reopened.eot else None
    return findings, averages


def _averages(reopened: Reopened, ours: list[Average]) -> Iterator[Check]:
    allowed = RANDOMISED_NOISE if reopened.eot else _ROUNDING
    for claimed, own in zip(reopened.record.averages, ours, strict=True):
        if (claimed.source, claimed.sha256, list(claimed.parts)) != (own.source, own.sha256, list(own.parts)):
            yield Check(claimed.name, "fail", f"{claimed.title} is of other images than {own.title} here.")
            continue
        false = sum((mask & ~own.parts[name]).bit_count() for name, mask in claimed.parts.items())
        status: Status = "fail" if false > allowed * len(own.parts) * reopened.record.samples else "pass"
        yield Check(claimed.name, status, f"{claimed.title}: {false} images that the record has as correct are not.")


def _certificates(reopened: Reopened) -> Iterator[Check]:
    """Every one is proved again, within a radius that is smaller by what another processor's rounding may cost."""
    record = reopened.record
    if not (entries := [entry for entry in record.outcomes if entry.certified]):
        return
    with reopened.evaluation.prepared() as (runner, _, findings), ranks.alone():
        certification = reopened.evaluation.certification(runner, findings)
        for entry in entries:
            claimed = torch.isin(torch.arange(record.samples), torch.tensor(members(entry.certified or 0)))
            proofs = certification.proved(entry.threat, claimed, 1 - _ROUNDING).values()
            false = reduce(and_, (~each for each in proofs), claimed).nonzero()[:, 0].tolist()
            message = (
                f"{entry.threat}: {len(false)} of the {int(claimed.sum())} certificates could not be proved again."
            )
            if missing := set(record.protocol.certifiers) - set(CERTIFIERS.names()):
                message += f" Give the certifier {min(missing)} with --plugin."
            names = [*map(record.data.sample_name, false)]
            yield Check(f"certified {entry.threat}", "fail" if false else "pass", message, names)


class Claim(NamedTuple):
    """That these samples survive these threats: under one named attack, or else under any."""

    survivors: int
    threats: list[Threat]
    noise: float = NOISE
    attack: str | None = None


def _claims(record: Record) -> dict[str, Claim]:
    claims = {str(entry.threat): Claim(entry.survived, [entry.threat]) for entry in record.outcomes}
    if len(record.headline) > 1:
        claims["Union"] = Claim(record.score.mask, [entry.threat for entry in record.headline.values()], UNION_NOISE)
    for entry in record.headline.values():
        for name, mask in entry.attacks.items():
            # The other attacks broke these. Most attacks alone depend on their seed far more than AutoAttack does.
            if (more := mask & ~entry.survived) and not name.startswith("transfer"):
                noise = UNION_NOISE if name == "autoattack" else RANDOMISED_NOISE
                claims[f"{entry.threat}, {name} alone"] = Claim(more, [entry.threat], noise, name)
    return claims


def _fallen(reopened: Reopened, threat: Threat, ids: list[int], findings: Findings, **search: Any) -> set[int]:
    if not ids:
        return set()
    again = reopened.attack(threat, torch.tensor(ids), **search)[0]
    if not again.complete:
        raise MuonbenchError(f"an attack failed, so nothing was verified: {' '.join(again.warnings)}")
    findings.flags += [flag for flag in again.flags if flag in _BY_THE_ATTACKS]
    return set(ids) - {ids[place] for place in members(again.score.mask)}


def _attack_again(reopened: Reopened, options: VerifyOptions, seed: int, findings: Findings) -> Iterator[Check]:
    """One random order of the images gives each claim its sample, so that the samples overlap and share the work."""
    record, claims = reopened.record, _claims(reopened.record)
    order, plans, chosen = random.Random(seed).sample(range(record.samples), record.samples), {}, {}
    for name, claim in claims.items():
        noise = RANDOMISED_NOISE if reopened.eot or record.protocol.queries else claim.noise
        survivors = set(members(claim.survivors))
        plans[name] = plan = SpotCheck(record.samples, len(survivors), noise, FALSE_ALARMS / len(claims))
        chosen[name] = [each for each in order if each in survivors][: options.samples or plan.default_size()]
    fallen: dict[tuple[Threat, str | None], set[int]] = {}
    for threat, alone in dict.fromkeys((threat, c.attack) for c in claims.values() for threat in c.threats):
        mine = (name for name, claim in claims.items() if threat in claim.threats and claim.attack == alone)
        ids, own = sorted({each for name in mine for each in chosen[name]}), reopened.own_attacks(threat)
        if alone and alone not in own:  # It never ran, so none of its survivors stands.
            fallen[threat, alone] = set(ids)
        elif alone:
            fallen[threat, alone] = _fallen(reopened, threat, ids, Findings(), attacks=[own[alone]], seed=seed)
        else:
            search = {"suite": options.suite or "fast", "attacks": [] if options.suite else list(own.values())}
            fallen[threat, alone] = _fallen(reopened, threat, ids, findings, seed=seed, **search)
    for name, claim in claims.items():
        plan, size = plans[name], len(chosen[name])
        fell = sorted(each for each in chosen[name] if any(each in fallen[t, claim.attack] for t in claim.threats))
        message = f"{name}: {len(fell)} of {size} claimed survivors fell, and noise explains {plan.allowed(size)}."
        if len(fell) > plan.allowed(size):
            message += (
                f" The record is about {100 * len(fell) / size * plan.survivors / plan.images:.1f} points too high."
            )
            yield Check(name, "fail", message, [*map(record.data.sample_name, fell)])
        else:
            missed = f" An overstatement of up to {100 * plan.could_miss(size):.1f} points could have been missed."
            yield Check(name, "pass", message + missed)


def _flags(record: Record, findings: Findings, probed: Collection[str]) -> Check:
    """A sample of the survivors is too small to settle a flag that only its attacks raise."""
    lacking = UNRELIABLE.intersection(findings.flags) - set(record.flags)
    if not lacking:
        return Check("flags", "pass", "The record lacks no flag that these attacks raise.")
    message = f"These attacks raise the flags {', '.join(sorted(lacking))}, which the record lacks."
    if lacking.isdisjoint(probed):
        return Check("flags", "inconclusive", f"{message} A larger --samples may settle it.")
    return Check("flags", "fail", message)


def verify(path: Path, options: VerifyOptions, runtime: Runtime) -> Verdict:
    try:
        record = Record.load(path)
    except Contradictory as error:
        return Verdict(
            path.name, [Check("record", "fail", f"The record contradicts itself: {error}.")], command="verify"
        )
    if not record.complete:
        raise MuonbenchError(f"{path} is incomplete: some samples errored or were not tried. Attack again")
    reopened = Reopened(path, record, options, runtime)
    seed, (findings, averages) = secrets.randbits(32) if options.seed is None else options.seed, _probe(reopened)
    same = Check("identity", "pass", f"The model and the {record.samples:,} images are the record's. Seed: {seed}.")
    checks, probed = [same, check_statements(reopened), _clean(reopened), _replay(reopened)], list(findings.flags)
    checks += [
        *_averages(reopened, averages),
        *_certificates(reopened),
        *_attack_again(reopened, options, seed, findings),
        *check_curves(reopened, options, seed),
    ]
    if record.protocol.gradients_from and not reopened.twin:
        advice = "The record took its gradients from a twin, and these attacks had none. Give --gradients-from."
        checks.append(Check("gradients", "inconclusive", advice))
    else:
        checks.append(_flags(record, findings, probed))
    warnings = list(record.warnings)
    if record.protocol.revision < REVISION:
        warnings.append("The attacks have got stronger since the record was made, so a failure may be an honest one.")
    return Verdict(record.model.name, checks, warnings=warnings, command="verify")
