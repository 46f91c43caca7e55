"""The rule of every suite for gradients that are missing or wrong: the threat's own attacks that need none."""

from muonbench.arena.gradient_checks import ADVICE
from muonbench.attacks.base import Attack, attack_from_spec
from muonbench.attacks.campaign import Campaign
from muonbench.formats.threat import Threat
from muonbench.threats.lookup import threat_model

_IN_A_BALL = ("finite-differences", "square")


def gradient_free_attacks(threat: Threat) -> dict[str, Attack]:
    """By name. A threat whose usual attacks take no gradients, such as `spatial`, needs no others."""
    model = threat_model(threat)
    usual = {spec: attack_from_spec(spec) for spec in model.attacks}
    if usual and all(attack.black_box for attack in usual.values()):
        return usual
    specs = _IN_A_BALL if threat.is_ball else model.gradient_free_attacks
    return {spec: attack_from_spec(spec) for spec in specs}


def search_without_gradients(campaign: Campaign) -> None:
    """Attack the survivors whose gradients were zero or NaN, or all if the checks on the model found a fault."""
    model = campaign.model
    everywhere = not model.usable_gradients or model.gradient_error is not None
    affected = campaign.standing & (campaign.samples.no_gradient | everywhere)
    if not affected.any():
        return
    if not everywhere:
        campaign.findings.warn(
            "gradients",
            f"Under {campaign.threat}, some survivors had zero or NaN gradients. Gradient-free search was added, but"
            f" the true robustness may be lower. {ADVICE}",
        )
    for name, attack in gradient_free_attacks(campaign.threat).items():
        campaign.top_up(name, attack, affected)
