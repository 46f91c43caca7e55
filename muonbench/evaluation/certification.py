"""The other side of the bracket: which images are proved robust in each ball."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from muonbench.arena.criterion import counted
from muonbench.arena.ledger import Ledger
from muonbench.arena.probe import probed_images
from muonbench.attacks.base import CannotRun
from muonbench.certifiers.base import Certifier, NotAvailable, Scope
from muonbench.errors import MuonbenchError, located, some
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.shards import Shard
from muonbench.findings import Findings
from muonbench.formats.masks import members, to_mask
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.threat import Threat
from muonbench.plugins import CERTIFIERS
from muonbench.runtime import ranks
from muonbench.runtime.memory import is_out_of_memory
from muonbench.threats.ball import TOLERANCE
from muonbench.threats.norm import Norm, get_norm

_REVISION = 3
"""Raise it with any change that can alter what a certifier proves, so that old shards are not resumed."""


def _reason(name: str, error: Exception) -> str:
    if isinstance(error, NotAvailable):
        return str(error) or f"{name} declined"
    if is_out_of_memory(error):
        return f"{name} ran out of memory"
    return f"{name} failed with {located(error)}"


class Certification:
    """A certifier that declines, or fails at any time, is left out. The attacks' results are never lost to that."""

    def __init__(self, runner: BlockRunner, is_randomised: bool, findings: Findings) -> None:
        self.runner = runner
        self.findings = findings
        self.shards: list[Shard] = []
        self.certifiers: dict[str, Certifier] = {}
        self._reasons: dict[str, str] = {}
        """By name, why each other certifier is left out."""
        self._failed: set[str] = set()
        """Those of them that did not simply decline at the start."""
        # Cheap before costly, as an image that one has proved goes to no other.
        for name in sorted(CERTIFIERS.names(), key=lambda name: name != "lipschitz"):
            if is_randomised:
                self._reasons[name] = "the model is randomised"
            else:
                self._enlist(name)

    def _enlist(self, name: str) -> None:
        kind = CERTIFIERS.get(name)[0]
        images = probed_images(self.runner.images, self.runner.model.runtime.device)
        refusal = None
        try:
            self.certifiers[name] = kind(self.runner.model.model, images)
        except Exception as error:  # A plug-in may raise anything.
            refusal = _reason(name, error), not isinstance(error, NotAvailable)
        # All ranks must go on with the same certifiers.
        if refusal := next(filter(None, ranks.gather(refusal)), None):
            self._leave_out(name, *refusal)

    def _leave_out(self, name: str, reason: str, has_failed: bool) -> None:
        self.certifiers.pop(name, None)
        self._reasons[name] = reason
        if has_failed:
            self._failed.add(name)

    def _proofs(self, certifier: Certifier, ids: Tensor, norm: Norm, radius: float) -> Tensor:
        """No answer that counts can win while the clean answer, which is harmless, stays ahead of them all."""
        images, labels = self.runner.load(ids)
        model = self.runner.model
        mask = self.runner.mask(ids)
        if mask is None and model.criterion.is_plain:
            return certifier.certify(images, labels, norm, radius)
        logits = model.true_logits(images.flatten(1))
        rivals = counted(model.criterion, labels, logits.shape[1])
        answers = logits.masked_fill(rivals, -torch.inf).argmax(1)
        scope = Scope(None if mask is None else mask.expand_as(images).flatten(1), rivals)
        return certifier.certify_within(images, answers, norm, radius, scope)

    def _certify(self, name: str, ids: Tensor, norm: str, radius: float) -> Tensor:
        """In halves, if memory runs out."""
        try:
            proofs = self._proofs(self.certifiers[name], ids, get_norm(norm), radius)
        except Exception as error:  # A plug-in may raise anything.
            if len(ids) == 1 or not is_out_of_memory(error):
                self._reasons[name] = _reason(name, error)
                raise CannotRun(name) from error
        else:
            if not (isinstance(proofs, Tensor) and proofs.dtype == torch.bool and proofs.shape == ids.shape):
                raise MuonbenchError(
                    f"{type(self.certifiers[name]).__name__}.certify must return one bool for each image"
                )
            return proofs.cpu()
        return torch.cat([self._certify(name, half, norm, radius) for half in ids.chunk(2)])

    def _work(self, name: str, norm: str, radius: float, ids: Tensor) -> tuple[Ledger, None]:
        if name in self._reasons:  # It failed on an earlier block.
            raise CannotRun(name)
        ledger = Ledger.blank(len(ids))
        parts = ids.split(self.runner.model.batch_size)
        ledger.certified.copy_(torch.cat([self._certify(name, part, norm, radius) for part in parts]))
        return ledger, None

    def proved(self, threat: Threat, among: Tensor, share: float = 1.0) -> dict[str, Tensor]:
        """By certifier, the images of `among` that it is the first to prove, within this `share` of the radius."""
        found = {}
        radius = share * float(threat.radius) + TOLERANCE
        for name in list(self.certifiers):
            title = f"{threat}: {name}"
            work = partial(self._work, name, threat.norm, radius)
            shards = self.runner.share([title, share, _REVISION], title, among.nonzero()[:, 0], work)
            if errors := [shard.error for shard in shards if shard.error]:
                reason = next(filter(None, ranks.gather(self._reasons.get(name))), errors[0])
                self._leave_out(name, reason, has_failed=True)
                continue
            found[name] = torch.zeros_like(among)
            for shard in shards:
                found[name][shard.ids] = shard.ledger.certified
            self.shards += shards
            among = among & ~found[name]
        return found

    def _all_proofs(self, threats: list[Threat], correct: Tensor) -> list[dict[str, Tensor]]:
        """When a certifier drops out, its earlier proofs go too, and the others take over those images."""
        while True:
            self.shards = []
            count = len(self.certifiers)
            proofs = [self.proved(threat, correct) for threat in threats]
            if len(self.certifiers) == count:
                return proofs

    def add_to(self, outcomes: Iterable[Outcomes], correct: Tensor) -> None:
        """Fooled images are tried too, as a check of the certifiers."""
        entries = [entry for entry in outcomes if entry.threat.is_ball]
        proofs = self._all_proofs([entry.threat for entry in entries], correct)
        self._explain()
        if not self.certifiers:
            return
        for entry, by_certifier in zip(entries, proofs, strict=True):
            entry.certified = 0
            for name, proved in by_certifier.items():
                mask = to_mask(proved.tolist())
                if both := members(entry.fooled & mask):
                    raise MuonbenchError(
                        f"under {entry.threat}, the certifier {name} proved images that were fooled ({some(both)})."
                        " That is a bug in the certifier, so no record was written. Please report it"
                    )
                entry.certified |= mask & entry.survived

    def _explain(self) -> None:
        if not self.certifiers:
            reasons = "; ".join(dict.fromkeys(self._reasons.values()))
            self.findings.warn("no certificate", f"Certificates are not available: {reasons}.")
            return
        for name, reason in self._reasons.items():
            if name in self._failed:
                self.findings.note(f"The certifier {name} could not finish, so none of its proofs count: {reason}.")
            else:
                self.findings.note_effort(f"The certifier {name} could not help: {reason}.")
