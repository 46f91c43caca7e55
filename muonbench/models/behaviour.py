"""What a model answers on a few fixed images. Two models that differ there are not the same."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muonbench.formats.record import Behaviour
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.randomness import all_forked, generator

_GRIDS = (None, None, 16, 8, 4, 2)
"""The cells along a side of each fixed image's random pattern. None is one for each pixel."""
_MOST_CLASSES, _RANDOM_PASSES = 16, 8


def fixed_images(shape: tuple[int, int, int]) -> Tensor:
    """From noise to broad patches of colour. They lie on the 8-bit grid, away from where a model's rounding flips."""
    channels, *size = shape
    grids = ([min(side, cells or side) for side in size] for cells in _GRIDS)
    random = generator("identity")
    patterns = (torch.randint(256, (1, channels, *grid), generator=random) / 255 for grid in grids)
    return torch.cat([F.interpolate(pattern, size) for pattern in patterns])


@torch.no_grad()
def behaviour(adapter: nn.Module, images: Tensor) -> Behaviour:
    """Each image goes through alone, so that no batch size enters the result."""

    def answers(seed: int) -> Tensor:
        with all_forked(images.device, "identity", seed), true_fp32(images.device):
            logits = torch.cat([adapter(image[None].clone()) for image in images]).cpu().double()
        logits = logits.nan_to_num().clamp(-1e30, 1e30)
        if (
            logits.shape[1] > _MOST_CLASSES
        ):  # Random sums of all classes, in which a masked one does not drown the rest.
            signs = torch.randint(2, (logits.shape[1], _MOST_CLASSES), generator=generator("classes")) * 2.0 - 1
            logits = logits.asinh() @ signs.double()
        return logits.flatten()

    passes = [answers(0), answers(1)]
    if (passes[0] - passes[1]).abs().max() <= 1e-5 * passes[0].abs().median():
        return Behaviour(logits=[float(f"{value:.6g}") for value in passes[0].tolist()])
    spread, mean = torch.std_mean(torch.stack([*passes, *map(answers, range(2, _RANDOM_PASSES))]), 0)
    return Behaviour(logits=[float(f"{value:.6g}") for value in mean.tolist()], spread=float(spread.max()))
