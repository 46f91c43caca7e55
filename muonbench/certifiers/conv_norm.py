"""Upper bounds on the operator norm of a matrix and of a zero-padded conv. Power iteration would give lower ones."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_WORK = 2e10
"""The most multiply-adds for all frequencies of a conv. Past this, its flattened kernel gives a looser bound."""
_MOST_MATRIX_WORK = 1e12
_AT_ONCE = 2**22


def largest_singular_value(matrices: Tensor) -> float:
    """The largest singular value in a batch of matrices, from the smaller Gram matrix in float64."""
    matrices = matrices.cpu().to(torch.complex128 if matrices.is_complex() else torch.float64)
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    return math.sqrt(max(0.0, float(torch.linalg.eigvalsh(wide @ wide.mH).max())))


def matrix_norm(weight: Tensor) -> float:
    """The largest singular value. For a huge matrix it is a looser bound, whose cost grows only as the matrix does."""
    if min(weight.shape) * weight.numel() <= _MOST_MATRIX_WORK:
        return largest_singular_value(weight)
    sizes = weight.cpu().double().abs()
    return min(float(sizes.norm()), math.sqrt(float(sizes.sum(0).max() * sizes.sum(1).max())))


def _with_stride_one(weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """The kernel that does the same on an image whose pixels are dealt to channels by their phase."""
    outputs, inputs, *size = weight.shape
    rows, columns = (step * (side - 1) + 1 for side, step in zip(size, dilation, strict=True))
    spread = weight.new_zeros(outputs, inputs, rows, columns)
    spread[:, :, :: dilation[0], :: dilation[1]] = weight
    spread = F.pad(spread, (0, -columns % stride[1], 0, -rows % stride[0]))
    return spread.unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0])).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def frequency_phases(kernel: Sequence[int], grid: Sequence[int]) -> Tensor:
    """(frequencies, taps): the angles of the Fourier transform on this grid, without its mirror half."""
    rows, columns = (torch.arange(side, dtype=torch.float64) / side for side in grid)
    frequencies = torch.cartesian_prod(rows, columns[: grid[1] // 2 + 1])
    taps = torch.cartesian_prod(*(torch.arange(side, dtype=torch.float64) for side in kernel))
    return 2 * math.pi * frequencies @ taps.T


def conv_norm(
    weight: Tensor,
    input_sides: Sequence[int],
    output_sides: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> float:
    """A zero-padded conv is a part of a circular one on a larger grid, whose singular values are those of its kernel's
    Fourier transform at each frequency (Sedghi et al., arXiv:1805.10408)."""
    kernel = _with_stride_one(weight.detach().cpu().double(), stride, dilation).unflatten(0, (groups, -1))
    *_, outputs, inputs, rows, columns = kernel.shape
    # The image's two ends share their padding, and no two outputs may fall on one place.
    axes = zip(input_sides, output_sides, stride, padding, (rows, columns), strict=True)
    grid = [max(math.ceil((side + pad) / step), out) if taps > 1 else 1 for side, out, step, pad, taps in axes]
    frequencies = grid[0] * (grid[1] // 2 + 1)
    work = frequencies * groups * outputs * inputs * max(min(outputs, inputs), rows * columns)
    if work > _MOST_WORK or frequencies * rows * columns > 8 * _AT_ONCE:
        return math.sqrt(rows * columns) * max(map(matrix_norm, kernel.flatten(2)))
    phases = frequency_phases((rows, columns), grid)
    taps = kernel.flatten(3).to(torch.complex128)
    waves = torch.polar(torch.ones_like(phases), phases)
    parts = waves.split(max(1, _AT_ONCE // (groups * outputs * inputs)))
    return max(largest_singular_value((taps @ part.T).permute(3, 0, 1, 2)) for part in parts)
