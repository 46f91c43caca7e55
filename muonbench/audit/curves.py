"""`verify`'s test of a curve: some images get their smallest perturbation found again."""

import random
from collections.abc import Iterator
from statistics import median

import torch

from muonbench.audit.options import VerifyOptions
from muonbench.audit.reopened import Reopened
from muonbench.audit.spot_check import FALSE_ALARMS, SpotCheck
from muonbench.formats.masks import members
from muonbench.formats.threat import label
from muonbench.gate.verdicts import Check

_IMAGES = 60
"""The default number of images. Each distance costs some hundreds of passes."""
_IMAGE_TOLERANCE = 0.15
"""For nearly every image, two seeds find distances that differ by less than this share."""
_NOISE = 0.03
"""The share of all images on which two seeds differ by more."""
_MEDIAN_TOLERANCE = 0.03
"""For the median image, they differ by less than this share."""
_RANDOMISED_SLACK = 3
_FEWEST_FOR_A_MEDIAN = 10


def _found_again(reopened: Reopened, norm: str, ids: list[int], options: VerifyOptions) -> list[float]:
    end = reopened.record.headline[norm].curve_end
    search = reopened.whole_search(end, options.suite)
    return reopened.attack_to_the_end(end, torch.tensor(ids), seed=options.seed, curve=True, **search).distance[norm]


def _check_curve(reopened: Reopened, norm: str, options: VerifyOptions) -> Check:
    record = reopened.record
    correct = members(record.correct)
    ids = sorted(random.Random(options.seed).sample(correct, min(len(correct), options.samples or _IMAGES)))
    end = float(record.headline[norm].curve_end.radius)
    least = 1e-3 * end  # Under this, a distance is mostly rounding.
    excess = {
        sample: max(least, min(end, record.distance[norm][sample])) / max(least, min(end, found))
        for sample, found in zip(ids, _found_again(reopened, norm, ids, options), strict=True)
    }
    slack = _RANDOMISED_SLACK if reopened.eot else 1
    tolerance = 1 + slack * _IMAGE_TOLERANCE
    wrong = [sample for sample, ratio in excess.items() if not 1 / tolerance <= ratio <= tolerance]
    plan = SpotCheck(record.samples, len(correct), slack * _NOISE, FALSE_ALARMS / len(record.distance))
    allowed = plan.allowed(len(ids))
    typical = median(excess.values())
    message = (
        f"{label(norm)} curve: {len(wrong)} of {len(ids)} distances are more than {tolerance - 1:.0%} off those found"
        f" again, and noise explains {allowed}. For the median image, the record's is {typical:.3f} times as long."
    )
    is_shifted = len(ids) >= _FEWEST_FOR_A_MEDIAN and abs(typical - 1) > slack * _MEDIAN_TOLERANCE
    if len(wrong) > allowed or is_shifted:
        return Check(f"{norm} curve", "fail", message, [*map(record.data.sample_name, wrong)])
    return Check(f"{norm} curve", "pass", message)


def check_curves(reopened: Reopened, options: VerifyOptions) -> Iterator[Check]:
    """Distances that are too short fail too, as such a record would let any model pass if it were a baseline."""
    record = reopened.record
    for norm in record.distance:
        if record.correct and record.headline[norm].curve_end.radius:
            yield _check_curve(reopened, norm, options)
