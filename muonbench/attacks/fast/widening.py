"""How the search goes further than a suite's own attacks.

On a smooth model the race finds what there is to find. On a rugged one it leaves images that other starts or random
search would break, and those lie among the survivors with the lowest margins. So `widen` works from the closest
survivor outwards, and from cheap searches to costly ones, for as long as it keeps finding something.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.gradient_checks import ADVICE, MASKING_SHARE
from muonbench.attacks.base import Attack
from muonbench.attacks.campaign import Campaign
from muonbench.attacks.fast.race import UnscreenedRace
from muonbench.attacks.fast.rugged import LinearStep, PolishedSquare, SmoothedAscent

_RUGGED_SHARE = 0.68
"""Fraction of the margin that the race removed. A short random search removes more only on a rugged model."""
_RUGGED_GAIN = 0.1
"""Fraction of the margin that the race removed. A model is rugged too if other starts remove this much more from a
quarter of the closest survivors, or from half of those that the race gave up early."""
_GIVEN_UP = 0.25
"""The race gives up early on a survivor whose margin is at least this fraction of what it removed."""
_RUGGED_BREAKS = 0.004
"""Fraction of all samples. It is rugged too if the cheap degrees break so many, and at least four."""
_DOUBT, _AFTER_A_BREAK = 0.75, 0.94
"""The first glance, and a probe that broke an image, are held to looser limits: `_RUGGED_SHARE` times this, and
`_RUGGED_GAIN` times its square."""
_RICH = 0.01
"""Fraction of all samples. When the probe has broken fewer, the wide search starts with fewer survivors."""
_ROUNDING = 1e-3
_SETTLED = 0.001
"""Fraction of all samples. The figure is settled when a deep round breaks no more."""
_DEEP_ROUNDS = 3


@dataclass(frozen=True)
class Degree:
    name: str
    attacks: Sequence[Attack]
    breadth: float
    """It takes at least so many times the `_window` of closest survivors."""
    reach: float = 1.0
    """It also takes every survivor whose margin is under this many times the most that it has removed from one."""
    least_ratio: float = 0.0
    """It passes over the survivors whose margin is under this fraction of what has been removed from them."""


def _gradients(soft: int, noisy: int, first_start: int, soft_steps: int = 50) -> list[Attack]:
    return [
        SmoothedAscent(starts=soft, steps=soft_steps, first_start=first_start, soft_relu=True),
        SmoothedAscent(starts=noisy, first_start=first_start + soft),
    ]


RESCORE = Degree("probe", [LinearStep()], breadth=2, reach=0)
SPOT_CHECK = Degree(
    "probe",
    [SmoothedAscent(starts=1, first_start=12, soft_relu=True)],
    breadth=0.4,
    reach=0,
    least_ratio=_GIVEN_UP,
)
"""The race has searched the closest survivors hardest, so they gain little even on a rugged model. What it can miss
shows on those that it gave up early."""
GLANCE = Degree("probe", _gradients(1, 1, 6, soft_steps=25), breadth=0.4)
SQUARE = Degree("probe", [PolishedSquare(queries=220, attempt=9)], breadth=0.25, reach=0)
PROBE = Degree("probe", [*_gradients(3, 2, 0, soft_steps=25), PolishedSquare(queries=220)], breadth=1)
NEAR = Degree("near", _gradients(3, 4, 19), breadth=0, reach=1.5)
WIDE = Degree("wide", [*_gradients(5, 6, 38), PolishedSquare(queries=500, steps=50, attempt=1)], breadth=1.5)
DEEP = [
    Degree(
        "deep",
        [*_gradients(8, 11, 57 + 19 * number), PolishedSquare(queries=2000, steps=100, attempt=2 + number)],
        breadth=0.6,
    )
    for number in range(_DEEP_ROUNDS)
]


class Searched(NamedTuple):
    """What one degree did."""

    ids: Tensor
    """The samples that it took, closest first."""
    before: Tensor
    """Their lowest margins before it."""
    breaks: int


def _window(campaign: Campaign) -> int:
    """It grows with the survivors, so that the probe stays a small part of the race's cost."""
    return 12 + int(campaign.standing.sum()) // 32


def _label(attack: Attack) -> str:
    if isinstance(attack, SmoothedAscent):
        return "soft-relu" if attack.soft_relu else "smoothed"
    return "linear" if isinstance(attack, LinearStep) else "square"


def _search(campaign: Campaign, degree: Degree, reach: float = 0.0) -> Searched:
    """Attack survivors in the order of their margins, until the outer half of those taken has no break.

    It starts with those whose margin is under `reach`, if they are more than the degree's breadth.
    """
    samples = campaign.samples
    open_to_it = campaign.standing & ~samples.errored
    if degree.least_ratio:
        open_to_it &= samples.lowest_margin >= degree.least_ratio * (samples.clean_margin - samples.lowest_margin)
    ids = open_to_it.nonzero()[:, 0]
    before, order = samples.lowest_margin[ids].sort(stable=True)
    ids, taken = ids[order], 0
    wanted = max(round(degree.breadth * _window(campaign)), int((before < reach).sum()))
    while taken < min(wanted, len(ids)):
        among = torch.zeros_like(campaign.correct).index_fill_(0, ids[taken:wanted], True)
        for attack in degree.attacks:
            campaign.attack(f"{degree.name} {_label(attack)}", attack, among & campaign.standing, watched=False)
        taken = min(wanted, len(ids))
        broken = samples.fooled[ids[:taken]].nonzero()[:, 0]
        reach = degree.reach * _most_removed(campaign, ids[:taken], before[:taken])
        wanted = max(2 * (int(broken[-1]) + 1) if len(broken) else 0, int((before < reach).sum()))
        wanted = max(wanted, taken + taken // 4) if wanted > taken else taken  # A few more would be a thin batch.
    return Searched(ids[:taken], before[:taken], int(samples.fooled[ids].sum()))


def _removed(campaign: Campaign, ids: Tensor, before: Tensor) -> Tensor:
    """How much of the margins `before` has gone since."""
    left = campaign.samples.lowest_margin[ids].clamp_min(0).masked_fill(campaign.samples.fooled[ids], 0)
    return (before - left).nan_to_num(0.0, 0.0, 0.0)


def _most_removed(campaign: Campaign, ids: Tensor, before: Tensor) -> float:
    return max(_removed(campaign, ids, before).tolist(), default=0.0)


def _is_rugged(campaign: Campaign, probe: Searched, strictness: float = 1.0) -> bool:
    samples = campaign.samples[probe.ids]
    by_race = (samples.clean_margin - probe.before).clamp_min(1e-30)
    gains = _removed(campaign, probe.ids, probe.before) / by_race
    searched = samples.square_margin.isfinite()
    shares = ((samples.clean_margin - samples.square_margin) / by_race)[searched]
    if campaign.model.eot:  # The lowest of many noisy margins is no measure of what a search achieved.
        return probe.breaks > len(probe.ids) / 4
    # Random search also comes close on a linear model of few pixels, but there no other start gains anything. A glance
    # is too short to show that: on a rugged model too, the race may have done all there is for a dozen survivors.
    may_gain = strictness == _DOUBT or gains.max() > _ROUNDING
    keeps_up = len(shares) and shares.median() >= strictness * _RUGGED_SHARE and may_gain
    given_up, much = gains[probe.before >= _GIVEN_UP * by_race], strictness**2 * _RUGGED_GAIN
    gains_much = gains.quantile(0.75) >= much or (len(given_up) and given_up.quantile(0.5) >= much)
    return bool(keeps_up or gains_much or probe.breaks > len(probe.ids) / 4)


def _both(first: Searched, then: Searched) -> Searched:
    """Both degrees as one."""
    new = ~torch.isin(then.ids, first.ids)
    ids, before = torch.cat([first.ids, then.ids[new]]), torch.cat([first.before, then.before[new]])
    return Searched(ids, before, first.breaks + then.breaks)


def _needs_wide_search(campaign: Campaign) -> bool:
    """A glance at a few survivors settles a smooth model. Any sign of more leads to the whole probe."""
    if campaign.model.close_call:  # Else the probe would take the race's rounding for a gain of its own.
        _search(campaign, RESCORE)
    probe = _search(campaign, SPOT_CHECK)
    probe = _both(probe, _search(campaign, GLANCE, _most_removed(campaign, probe.ids, probe.before)))
    probe = _both(probe, _search(campaign, SQUARE))
    if not (len(probe.ids) and (probe.breaks or _is_rugged(campaign, probe, _DOUBT))):
        return False
    probe = _both(probe, _search(campaign, PROBE, _most_removed(campaign, probe.ids, probe.before)))
    many = max(4, _RUGGED_BREAKS * len(campaign.correct))
    if probe.breaks >= many or _is_rugged(campaign, probe, _AFTER_A_BREAK if probe.breaks else 1):
        return True
    reach = NEAR.reach * _most_removed(campaign, probe.ids, probe.before)
    return bool(probe.breaks) and probe.breaks + _search(campaign, NEAR, reach).breaks >= many


def widen(campaign: Campaign) -> None:
    """The rule of the suites `fast` and `full`, in a ball."""
    before, count = int(campaign.standing.sum()), len(campaign.correct)
    if not (campaign.threat.is_ball and campaign.model.usable_gradients and _needs_wide_search(campaign)):
        return
    campaign.attack(
        "wide race", UnscreenedRace(caution=2), campaign.standing & ~campaign.samples.errored, watched=False
    )
    yields_much = before - int(campaign.standing.sum()) >= _RICH * count
    last = _search(campaign, WIDE if yields_much else replace(WIDE, breadth=1)).breaks
    for degree in DEEP:
        degree = degree if last else replace(degree, breadth=degree.breadth / 2)
        if (last := _search(campaign, degree).breaks) <= _SETTLED * count:
            break
    widened = f"Under {campaign.threat} the loss surface is rugged, so the search widened"
    if last > max(1, MASKING_SHARE * count):
        campaign.findings.warn(
            "masking",
            f"Gradient masking. {widened}, and its last round still broke {last} samples: the true robustness may be"
            f" lower. {ADVICE}",
        )
    else:
        campaign.findings.note_effort(
            f"{widened}, with more starts and with random search. It broke"
            f" {before - int(campaign.standing.sum())} more samples, and its last round {last}."
        )
