"""Which memory layout a model's convs run faster in."""

import math
import time

import torch
from torch import Tensor, nn

from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.runtime.memory import is_out_of_memory

_TIMED_PASSES = 3


def seconds_for_a_pass(model: nn.Module, images: Tensor) -> float:
    """Forward and backward. The least of a few, as the first pays for cuDNN's choice of algorithms."""
    times = []
    for _ in range(1 + _TIMED_PASSES):
        start = time.perf_counter()
        x = images.detach().requires_grad_()
        with torch.enable_grad(), true_fp32(x.device):
            total = model(x.clone()).sum() + 0 * x.sum()  # A model may detach its input.
            float(torch.autograd.grad(total, x)[0].sum())  # Reading it waits for the device.
        times.append(time.perf_counter() - start)
    return min(times)


def prefers_channels_last(model: nn.Module, images: Tensor, runtime: Runtime) -> bool:
    """For `model` in eval mode. Channels-last wins on a CPU and on tensor cores, and elsewhere both are timed."""
    has_convs = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if runtime.device.type == "cpu" or runtime.precision != "fp32" or not has_convs:
        return True

    def seconds(channels_last: bool) -> float:
        frozen = frozen_copy(model, images[:2], channels_last=channels_last)
        return seconds_for_a_pass(frozen, images) if frozen else math.inf

    try:
        return seconds(channels_last=True) <= seconds(channels_last=False)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return True
