"""The search's own surprise: on a sound model, a longer search breaks few of the images that a short one left."""

import math

from torch import Tensor

from muonbench.attacks.campaign import Campaign

_EXPECTED_SHARE = 0.07
"""A share of the correctly classified images. On the models of `benchmarks/strength.py`, far fewer fall unforeseen."""
_DEVIATIONS = 2.0
_FEWEST_BREAKS = 10
"""Fewer say nothing, as a handful of images may have been picked for being hard."""


def flag_surprise(campaign: Campaign, fallen: Tensor) -> None:
    """Flag the record if far too many samples have `fallen` to a longer search after a short one had left them."""
    breaks = int(fallen.sum())
    correct = int(campaign.correct.sum())
    expected = _EXPECTED_SHARE * correct
    if breaks >= max(_FEWEST_BREAKS, expected + _DEVIATIONS * math.sqrt(expected)):
        campaign.findings.warn(
            "masking",
            f"Gradient masking under {campaign.threat}: of {correct} correctly classified images, a longer search"
            f" broke {breaks} that had seemed safe after a short one. On a sound model it breaks only a few, so the"
            " true robustness may be lower still. Look for a step in the model that hides its gradients, and give a"
            " version without it to --gradients-from.",
        )
