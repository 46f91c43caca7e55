"""Convolutions of small feature maps, laid out so that they fill the matrix tiles of Intel's AMX.

oneDNN fills a tile's sixteen rows from one row of the output, so a map that is four pixels wide leaves most of it idle.
With the batch as a third and innermost spatial axis, the same sums run along rows as long as the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDEST_MAP = 8
_SMALLEST_BATCH = 32


def has_amx(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _suits(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    return (
        all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, padding, dilation))
        and x.ndim == 4
        and groups == 1
        and len(x) >= _SMALLEST_BATCH
        and x.shape[3] <= _WIDEST_MAP * stride[1]
        and x.is_contiguous(memory_format=torch.channels_last)
        and not x.is_contiguous()
    )


def _along_the_batch(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    # The flattening costs nothing, and puts the gradient back in channels-last order, which BatchNorm needs for speed.
    pixels = x.permute(0, 2, 3, 1)
    pixels = pixels.flatten().view_as(pixels)
    volume = pixels.permute(1, 2, 0, 3).contiguous()[None].permute(0, 4, 1, 2, 3)
    result = F.conv3d(volume, weight.unsqueeze(4), bias, (*stride, 1), (*padding, 0), (*dilation, 1), groups)
    return result.squeeze(0).permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)


class FullTiles(TorchFunctionMode):
    """Inside it, an `nn.Conv2d` on small channels-last maps gives the same result, up to rounding, in less time."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7 and _suits(*args):
            return _along_the_batch(*args)
        return func(*args, **(kwargs or {}))
