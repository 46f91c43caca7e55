"""Learning-rate schedules, as a factor on every parameter group's own rate."""

import math


def rate_factor(schedule: str, warmup_share: float, step: int, total: int) -> float:
    """For the step numbered `step`, from 0, of `total`."""
    warmup = int(warmup_share * total)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (total - warmup)
    match schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "late-drop":
            return 1.0 if 8 * step < 7 * total else 0.1
        case "piecewise":
            return 10.0 ** -(3 * step // total)
    return 1.0
