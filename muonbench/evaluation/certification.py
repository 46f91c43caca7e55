"""The other side of the bracket: which images are proved robust in each ball."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from muonbench.arena.ledger import Ledger
from muonbench.arena.probe import probed_images
from muonbench.certifiers.base import Certifier, available_certifiers
from muonbench.errors import MuonbenchError, some
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.shards import Shard
from muonbench.findings import Findings
from muonbench.formats.masks import members, to_mask
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.threat import Threat
from muonbench.threats.ball import TOLERANCE
from muonbench.threats.norm import get_norm


class Certification:
    def __init__(self, runner: BlockRunner, is_randomised: bool, findings: Findings) -> None:
        self.runner, self.findings, self.shards = runner, findings, list[Shard]()
        self.certifiers: dict[str, Certifier] = {}
        reasons = {"": "the model is randomised"}
        if not is_randomised:
            images = probed_images(runner.images, runner.model.runtime.device)
            self.certifiers, reasons = available_certifiers(runner.model.model, images)
        if not self.certifiers:
            findings.warn(
                "no certificate", f"Certificates are not available: {'; '.join(dict.fromkeys(reasons.values()))}."
            )
        for name, reason in reasons.items() if self.certifiers else ():
            findings.note(f"The certifier {name} could not help: {reason}.")

    def _work(self, certifier: Certifier, norm: str, radius: float, ids: Tensor) -> tuple[Ledger, None]:
        ledger = Ledger.blank(len(ids))
        for part in torch.arange(len(ids)).split(self.runner.model.batch_size):
            proofs = certifier.certify(*self.runner.load(ids[part]), get_norm(norm), radius)
            if not (isinstance(proofs, Tensor) and proofs.dtype == torch.bool and proofs.shape == part.shape):
                raise MuonbenchError(f"{type(certifier).__name__}.certify must return one bool for each image")
            ledger.certified[part] = proofs.cpu()
        return ledger, None

    def proved(self, threat: Threat, among: Tensor, share: float = 1.0) -> dict[str, Tensor]:
        """By certifier, the images of `among` that it is the first to prove, within this `share` of the radius."""
        found, radius = {}, share * float(threat.radius) + TOLERANCE
        for name, certifier in self.certifiers.items():
            title, work = f"{threat}: {name}", partial(self._work, certifier, threat.norm, radius)
            found[name] = torch.zeros_like(among)
            for shard in self.runner.share([title, share], title, among.nonzero()[:, 0], work):
                if shard.error:
                    raise MuonbenchError(f"the certifier {name} failed: {shard.error}")
                found[name][shard.ids] = shard.ledger.certified
                self.shards.append(shard)
            among = among & ~found[name]
        return found

    def add_to(self, outcomes: Iterable[Outcomes], correct: Tensor) -> None:
        """Fooled images are tried too, as a check of the certifiers."""
        for entry in (each for each in outcomes if each.threat.is_ball and self.certifiers):
            entry.certified = 0
            for name, proved in self.proved(entry.threat, correct).items():
                if both := members(entry.fooled & (mask := to_mask(proved.tolist()))):
                    raise MuonbenchError(
                        f"under {entry.threat}, the certifier {name} proved images that were fooled ({some(both)})."
                        " That is a bug in the certifier, so no record was written. Please report it"
                    )
                entry.certified |= mask & entry.survived
