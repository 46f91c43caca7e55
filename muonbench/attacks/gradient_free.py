"""The rule of every suite for gradients that are missing or wrong: the threat's own attacks that need none."""

from muonbench.arena.gradient_checks import ADVICE
from muonbench.attacks.base import Attack, attack_from_spec
from muonbench.attacks.campaign import Campaign
from muonbench.formats.threat import Threat
from muonbench.threats.lookup import threat_model

_IN_A_BALL = ("finite-differences", "square")


def usual_attacks(threat: Threat) -> dict[str, Attack]:
    """By name, those that the suite `fast` begins with under this threat."""
    specs = ("race",) if threat.is_ball else threat_model(threat).attacks
    return {spec: attack_from_spec(spec) for spec in specs}


def gradient_free_attacks(threat: Threat) -> dict[str, Attack]:
    """By name. A threat whose usual attacks take no gradients, such as `spatial`, needs no others."""
    usual = usual_attacks(threat)
    if usual and all(attack.black_box for attack in usual.values()):
        return usual
    specs = _IN_A_BALL if threat.is_ball else threat_model(threat).gradient_free_attacks
    return {spec: attack_from_spec(spec) for spec in specs}


def _has_faulty_gradients(campaign: Campaign) -> bool:
    """Whether the checks on the model have found that, and flagged it."""
    return not campaign.model.usable_gradients or campaign.model.gradient_error is not None


def flag_missing_gradients(campaign: Campaign) -> None:
    """Flag the record if the search met a zero or NaN gradient on a survivor, after the model had passed its checks."""
    if not _has_faulty_gradients(campaign) and (campaign.standing & campaign.samples.no_gradient).any():
        campaign.findings.warn(
            "gradients",
            f"Under {campaign.threat}, some survivors had zero or NaN gradients. Gradient-free search was added, but"
            f" the true robustness may be lower. {ADVICE}",
        )


def search_without_gradients(campaign: Campaign) -> None:
    """Attack the survivors whose gradients were zero or NaN, or all if the checks on the model found a fault."""
    flag_missing_gradients(campaign)
    affected = campaign.standing & (campaign.samples.no_gradient | _has_faulty_gradients(campaign))
    if affected.any():
        for name, attack in gradient_free_attacks(campaign.threat).items():
            campaign.top_up(name, attack, affected, watched=False)
