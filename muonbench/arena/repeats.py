"""Rows in which a sample may appear several times."""

import torch
from torch import Tensor


def earlier_repeats(rows: Tensor) -> Tensor:
    """For each entry, how many times its sample appears before it."""
    ordered, order = rows.sort(stable=True)
    earlier = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(earlier).scatter_(0, order, earlier)
