"""The claims of a record that `verify` can test one by one, without a search."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

import torch
from torch import Tensor

from muonbench.arena.criterion import judged_logits
from muonbench.arena.losses import margin
from muonbench.audit.reopened import Reopened
from muonbench.audit.spot_check import RANDOMISED_NOISE
from muonbench.formats.criterion import Criterion
from muonbench.formats.masks import members, to_mask
from muonbench.formats.outcomes import Average
from muonbench.formats.threat import Threat
from muonbench.gate.verdicts import Check, Status
from muonbench.plugins import CERTIFIERS
from muonbench.runtime import ranks
from muonbench.threats.lookup import threat_model
from muonbench.threats.masked import with_mask

_ROUNDING = 1e-3
"""A share of the largest logit. A margin this close to 0 may have either sign on another processor."""
_CLOSE_VOTE = 0.4
"""A share of the votes. A randomised model whose answer leads by less may give another one in the next vote."""


def _doubt(reopened: Reopened, logits: Tensor) -> Tensor | float:
    """The lead that an answer needs to be the same on every processor and in every vote."""
    return _CLOSE_VOTE if reopened.eot else _ROUNDING * logits.amax(1).abs().clamp_min(1)


def _margins(reopened: Reopened, logits: Tensor, ids: Tensor, criterion: Criterion) -> Tensor:
    labels = reopened.data.images.labels[ids]
    return margin(judged_logits(criterion, logits, labels), labels)


def _allowed(reopened: Reopened, claims: int) -> float:
    """How many of so many claims may be false by chance."""
    return RANDOMISED_NOISE * claims if reopened.eot else 0


def check_clean_images(reopened: Reopened) -> Check:
    record = reopened.record
    images = reopened.data.images
    is_wrong = []
    for ids in torch.arange(len(images)).split(256):
        logits = reopened.logits(images.take(ids))
        margins = _margins(reopened, logits, ids, record.protocol.criterion.on_clean_images)
        is_wrong += (~(margins >= -_doubt(reopened, logits))).tolist()  # A NaN is wrong too.
    false = members(record.correct & to_mask(is_wrong))
    if len(false) > _allowed(reopened, record.samples):
        message = f"The model misclassifies {len(false)} clean images that the record has as correct."
        return Check("clean", "fail", message, [*map(record.data.sample_name, false)])
    return Check("clean", "pass", f"The model gets the record's {record.correct.bit_count()} correct images right.")


@dataclass
class _Replay:
    """What the model makes of the saved counterexamples."""

    reopened: Reopened
    total: int = 0
    invalid: int = 0
    broken_survivors: set[int] = field(default_factory=set)
    with_class: int = 0
    """The counterexamples for which the record states the model's answer."""
    with_other_class: int = 0

    def __post_init__(self) -> None:
        outcomes = self.reopened.record.outcomes
        self._survivors = {entry.threat: entry.survived for entry in outcomes}
        self._classes = {entry.threat: entry.predicted_by_sample for entry in outcomes}

    def add(self, threat: Threat, ids: Tensor, points: Tensor) -> None:
        reopened = self.reopened
        mask = reopened.data.masks.take(ids) if reopened.data.masks else None
        is_inside = with_mask(threat_model(threat), mask).contains(reopened.data.images.take(ids), points)
        logits = reopened.logits(points)
        is_harmless = _margins(reopened, logits, ids, reopened.record.protocol.criterion) > _doubt(reopened, logits)
        is_valid = is_inside & ~is_harmless
        self.total += len(ids)
        self.invalid += int((~is_valid).sum())
        survivors = self._survivors.get(threat, 0)
        self.broken_survivors.update(sample for sample in ids[is_valid].tolist() if survivors >> sample & 1)
        self._add_classes(threat, ids, logits)

    def _add_classes(self, threat: Threat, ids: Tensor, logits: Tensor) -> None:
        stated = self._classes.get(threat, {})
        is_possible = logits >= (logits.amax(1) - _doubt(self.reopened, logits))[:, None]
        for sample, answers in zip(ids.tolist(), is_possible, strict=True):
            if sample in stated:
                self.with_class += 1
                self.with_other_class += stated[sample] not in answers.nonzero()[:, 0].tolist()

    def of_counterexamples(self) -> Check:
        name = "counterexamples"
        if broken := sorted(self.broken_survivors):
            message = f"The record calls {len(broken)} images robust that its own counterexamples break."
            return Check(name, "fail", message, [*map(self.reopened.record.data.sample_name, broken)])
        if self.invalid > _allowed(self.reopened, self.total):
            saved = f"{self.invalid} of the {self.total} saved counterexamples"
            return Check(name, "fail", f"{saved} lie outside their threat or do not fool the model.")
        if not self.total:
            return Check(name, "pass", "No counterexample was saved to replay.")
        return Check(name, "pass", f"The {self.total} saved counterexamples fool the model.")

    def of_classes(self) -> Iterator[Check]:
        name = "predicted classes"
        stated = sum(map(len, self._classes.values()))
        if self.with_other_class > _allowed(self.reopened, self.with_class):
            saved = f"{self.with_other_class} of {self.with_class} saved counterexamples"
            yield Check(name, "fail", f"The model gives {saved} another class than the record states.")
        elif self.with_class < stated:
            untested = f"{stated - self.with_class} of its {stated} predicted classes"
            yield Check(
                name, "pass", f"The record has no saved counterexample for {untested}, so those are not tested."
            )
        elif stated:
            yield Check(name, "pass", "The model gives each saved counterexample the class that the record states.")


def check_counterexamples(reopened: Reopened) -> list[Check]:
    replay = _Replay(reopened)
    for threat, ids, points in reopened.saved_counterexamples():
        replay.add(threat, ids, points)
    return [replay.of_counterexamples(), *replay.of_classes()]


def check_averages(reopened: Reopened, measured: list[Average]) -> Iterator[Check]:
    record = reopened.record
    allowed_share = RANDOMISED_NOISE if reopened.eot else _ROUNDING
    for claimed, found in zip(record.averages, measured, strict=True):
        if (claimed.source, claimed.sha256, list(claimed.parts)) != (found.source, found.sha256, list(found.parts)):
            yield Check(claimed.name, "fail", f"The images of the record's {claimed.title} are not those found here.")
            continue
        false = sum((mask & ~found.parts[name]).bit_count() for name, mask in claimed.parts.items())
        status: Status = "fail" if false > allowed_share * len(found.parts) * record.samples else "pass"
        message = f"{claimed.title}: the model misclassifies {false} images that the record has as correct."
        yield Check(claimed.name, status, message)


def check_certificates(reopened: Reopened) -> Iterator[Check]:
    """Every one is proved again, within a radius that is smaller by what another processor's rounding may cost."""
    record = reopened.record
    entries = [entry for entry in record.outcomes if entry.certified]
    if not entries:
        return
    missing = set(record.protocol.certifiers) - set(CERTIFIERS.names())
    advice = f" Give the certifier {min(missing)} with --plugin." if missing else ""
    with reopened.evaluation.prepared() as (runner, _, findings), ranks.alone():
        certification = reopened.evaluation.certification(runner, findings)
        for entry in entries:
            claimed = torch.isin(torch.arange(record.samples), torch.tensor(members(entry.certified or 0)))
            proofs = certification.proved(entry.threat, claimed, 1 - _ROUNDING).values()
            false = reduce(and_, (~each for each in proofs), claimed).nonzero()[:, 0].tolist()
            message = (
                f"{entry.threat}: {len(false)} of the {int(claimed.sum())} certificates could not be proved again."
            )
            names = [*map(record.data.sample_name, false)]
            yield Check(f"certified {entry.threat}", "fail" if false else "pass", message + advice, names)
