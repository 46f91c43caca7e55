"""When and how the search goes further than a suite's own attacks."""

import torch

from muonbench.attacks.apgd import APGD
from muonbench.attacks.autoattack import ReferenceSquare
from muonbench.attacks.sentinel import Sentinel
from muonbench.attacks.square import Square
from muonbench.evaluation.threat_ledger import ThreatLedger


def search_without_gradients(ledger: ThreatLedger) -> None:
    """Square, for the survivors that had no usable gradient; for all of them if the probe found the model so."""
    everywhere = not ledger.runner.model.usable_gradients
    affected = ledger.standing & (ledger.samples.no_gradient | everywhere)
    if affected.any():
        if not everywhere:
            ledger.findings.warn(
                "gradients",
                f"Under {ledger.threat}, gradients were zero or not finite on {int(affected.sum())} surviving"
                " samples. Gradient-free search was added for them.",
            )
        ledger.top_up("square", Square(), affected)


def consult_sentinel(ledger: ThreatLedger) -> None:
    sentinel, standing = Sentinel(), ledger.standing
    closest = torch.zeros_like(standing)
    closest[ledger.samples.lowest_margin.masked_fill(~standing, torch.inf).argsort(stable=True)[: sentinel.samples]] = (
        True
    )
    ledger.attack("sentinel", sentinel, closest & standing)
    if not ledger.samples.masked.any():
        return
    leads, consulted = int(ledger.samples.masked.sum()), int((closest & standing).sum())
    # On a sound model too, random search now and then finds a better local optimum. The escalation settles it.
    by_chance = (leads, consulted) == (1, sentinel.samples)
    found = (
        f"random search beat the gradients on {leads} of the {consulted} closest samples. The search was escalated to"
        " APGD and Square"
    )
    if by_chance and not (ledger.samples.masked & ledger.samples.fooled).any():
        ledger.findings.note(f"Under {ledger.threat}, {found}.")
    else:
        ledger.findings.warn(
            "masking", f"Gradient masking under {ledger.threat}: {found}; the true robustness may still be lower."
        )
    for name, attack in (("apgd", APGD()), ("square", Square()), ("reference-square", ReferenceSquare())):
        ledger.top_up(name, attack, standing)
