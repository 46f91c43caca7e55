"""`muonbench verify`: is a record that someone else made true of this model?"""

import random
import secrets
from collections.abc import Iterator
from pathlib import Path

import torch

from muonbench.arena.losses import margin
from muonbench.audit.options import VerifyOptions
from muonbench.audit.reopened import Reopened
from muonbench.audit.spot_check import RANDOMISED_NOISE, spot_checks
from muonbench.errors import Contradictory, MuonbenchError
from muonbench.evaluation.engine import REVISION
from muonbench.formats.record import UNRELIABLE, Record, members, to_mask
from muonbench.formats.threat import Threat
from muonbench.gate.check import Check, Verdict
from muonbench.runtime.device import Runtime
from muonbench.threats.norm import get_norm

_ROUNDING = 1e-3
"""Of the largest logit: a margin this close to 0 may have either sign on another processor."""


def confident_verdicts(
    reopened: Reopened, images: torch.Tensor, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of the images the model clearly gets right, and which clearly wrong."""
    logits = reopened.logits(images)
    margins = margin(logits, reopened.data.images.labels[ids])
    band = 0.4 if reopened.record.protocol.eot else _ROUNDING * logits.amax(1).abs().clamp_min(1)
    return margins > band, ~(margins >= -band)


def _clean(reopened: Reopened) -> Check:
    record, images = reopened.record, reopened.data.images
    wrong = [confident_verdicts(reopened, images.take(ids), ids)[1] for ids in torch.arange(len(images)).split(256)]
    false = members(record.correct & to_mask(torch.cat(wrong).tolist()))
    if len(false) > RANDOMISED_NOISE * record.samples * bool(record.protocol.eot):
        message = f"The model misclassifies {len(false)} clean images that the record has as correct."
        return Check("clean", "fail", message, [*map(record.data.sample_name, false)])
    return Check("clean", "pass", f"The {record.correct.bit_count()} images that the record has as correct are so.")


def _replay(reopened: Reopened) -> Check:
    record, total, invalid, denied = reopened.record, 0, 0, set[int]()
    claimed = {entry.threat: entry.survived for entry in record.outcomes}
    for threat, ids, points in reopened.saved_counterexamples():
        size = get_norm(threat.norm).size((points.double() - reopened.data.images.take(ids)).flatten(1))
        inside = (size <= float(threat.radius) + 1e-6) & (points == points.clamp(0, 1)).flatten(1).all(1)
        valid = inside & ~confident_verdicts(reopened, points, ids)[0]
        total, invalid = total + len(ids), invalid + int((~valid).sum())
        denied |= {sample for sample in ids[valid].tolist() if claimed.get(threat, 0) >> sample & 1}
    if denied:
        message = f"The record calls {len(denied)} images robust that its own counterexamples break."
        return Check("counterexamples", "fail", message, [*map(record.data.sample_name, sorted(denied))])
    if invalid > RANDOMISED_NOISE * total * bool(record.protocol.eot):
        message = f"{invalid} of the {total} saved counterexamples lie outside the ball or do not fool the model."
        return Check("counterexamples", "fail", message)
    message = (
        f"The {total} saved counterexamples fool the model." if total else "No counterexample was saved to replay."
    )
    return Check("counterexamples", "pass", message)


def _attack_again(reopened: Reopened, options: VerifyOptions, seed: int) -> Iterator[Check]:
    """One random order of the images gives each claim its sample, so that the samples overlap and share the work."""
    record, search = reopened.record, reopened.search_options(seed, options.suite)
    claims: dict[str, tuple[int, list[Threat]]] = {str(e.threat): (e.survived, [e.threat]) for e in record.outcomes}
    claims |= {"Union": (record.masks["union"], list(record.threats))} if len(record.threats) > 1 else {}
    counts = {name: mask.bit_count() for name, (mask, _) in claims.items()}
    plans, order = spot_checks(record.samples, counts, bool(record.protocol.eot)), list(range(record.samples))
    random.Random(seed).shuffle(order)
    chosen = {}
    for name, (mask, _) in claims.items():
        survivors = set(members(mask))
        chosen[name] = [each for each in order if each in survivors][: options.samples or plans[name].default_size()]

    fallen: dict[Threat, set[int]] = {}
    for threat in (entry.threat for entry in record.outcomes):
        ids = sorted({each for name, (_, threats) in claims.items() if threat in threats for each in chosen[name]})
        fallen[threat] = set(ids)
        if ids:
            again = reopened.attack(threat, torch.tensor(ids), search)[0]
            if not again.complete:
                raise MuonbenchError(f"an attack failed, so nothing was verified: {' '.join(again.warnings)}")
            fallen[threat] -= {ids[place] for place in members(again.masks["union"])}
            reopened.findings.flags += again.flags

    for name, (_, threats) in claims.items():
        plan, size = plans[name], len(chosen[name])
        fell = sorted(each for each in chosen[name] if any(each in fallen[threat] for threat in threats))
        message = f"{name}: {len(fell)} of {size} claimed survivors fell, and noise explains {plan.allowed(size)}."
        if len(fell) > plan.allowed(size):
            message += (
                f" The record is about {100 * len(fell) / size * plan.survivors / plan.images:.1f} points too high."
            )
            yield Check(name, "fail", message, [*map(record.data.sample_name, fell)])
        else:
            missed = f" An overstatement of up to {100 * plan.could_miss(size):.1f} points could have been missed."
            yield Check(name, "pass", message + missed)


def _flags(reopened: Reopened) -> Check:
    """A sample is too small to settle the flags that depend on how many images fall."""
    lacking = sorted(UNRELIABLE.intersection(reopened.findings.flags) - set(reopened.record.flags))
    if not lacking:
        return Check("flags", "pass", "The record lacks no flag that these attacks raise.")
    certain = set(lacking) - {"masking", "gradients"}
    message = f"These attacks raise the flags {', '.join(lacking)}, which the record lacks."
    return Check("flags", "fail" if certain else "inconclusive", message)


def verify(path: Path, options: VerifyOptions, runtime: Runtime) -> Verdict:
    try:
        record = Record.load(path)
    except Contradictory as error:
        return Verdict(str(path), [Check("record", "fail", f"The record contradicts itself: {error}.")], False)
    if not record.complete:
        raise MuonbenchError(f"{path} is incomplete: some samples errored or were not tried. Attack again")
    reopened, seed = (
        Reopened(path, record, options, runtime),
        secrets.randbits(32) if options.seed is None else options.seed,
    )
    identity = Check("identity", "pass", f"The model and the {record.samples:,} images are the record's. Seed: {seed}.")
    checks = [identity, _clean(reopened), _replay(reopened), *_attack_again(reopened, options, seed), _flags(reopened)]
    warnings = [*reopened.findings.notes, *record.warnings]
    if record.protocol.revision < REVISION:
        warnings.append("The attacks have got stronger since the record was made, so a failure may be an honest one.")
    if record.protocol.gradients_from and not reopened.twin:
        warnings.append(
            "The record took its gradients from a twin. Without --gradients-from, these attacks are weaker."
        )
    return Verdict(record.model.name, checks, False, warnings, command="verify")
