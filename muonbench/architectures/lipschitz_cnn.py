"""A network whose layers before the last never stretch a distance, so that its margins are certificates."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muonbench.certifiers.conv_norm import frequency_phases
from muonbench.errors import MuonbenchError
from muonbench.plugins import register_architecture

_POWER_STEPS = 3


class _SortPairs(torch.autograd.Function):
    """With a backward pass of three operations, where autograd's own takes ten."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        a, b = x.chunk(2, 1)
        return torch.cat([a.maximum(b), a.minimum(b)], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (high, low), in_order = gradient.chunk(2, 1), torch.sub(*ctx.saved_tensors[0].chunk(2, 1)).gt_(0)
        return torch.cat([low.lerp(high, in_order), high.lerp(low, in_order)], 1)


class MaxMin(nn.Module):
    """Sorts pairs of channels (Anil et al., arXiv:1811.05381). Unlike a ReLU, it keeps the length of a gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return _SortPairs.apply(x)


class DividedByNorm(nn.Module):
    """The weight over its operator norm, which power iteration follows at each frequency of the layer's grid."""

    waves: Tensor
    vectors: Tensor
    norm: Tensor

    def __init__(self, weight: Tensor, grid: list[int] | None) -> None:
        """Without a `grid`, the layer is its flattened weight: it is linear, or its windows don't overlap."""
        super().__init__()
        phases = frequency_phases(weight.shape[2:], grid) if grid else torch.zeros(1, 1)
        self.register_buffer("waves", torch.stack([phases.cos(), phases.sin()]).float(), persistent=False)
        inputs = weight[0].numel() // phases.shape[1]
        self.register_buffer("vectors", torch.randn(len(phases), 1, inputs * (2 if grid else 1)))
        self.register_buffer("norm", torch.ones(()))

    def _matrices(self, weight: Tensor) -> Tensor:
        """One for each frequency. A complex matrix is written as a real one of twice the size."""
        if self.waves.shape[2] == 1:
            return weight.flatten(1)[None]
        real, imaginary = (self.waves @ weight.flatten(2).flatten(0, 1).T).unflatten(2, weight.shape[:2])
        return torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)

    def forward(self, weight: Tensor) -> Tensor:
        if not self.training:
            return weight / self.norm
        with torch.autocast(weight.device.type, enabled=False):
            matrices, vectors = self._matrices(weight), self.vectors
            for _ in range(_POWER_STEPS):
                vectors = F.normalize(vectors @ matrices.detach().mT @ matrices.detach(), dim=2)
            norm = (vectors @ matrices.mT).norm(dim=2).max()
        self.vectors.copy_(vectors)
        self.norm.copy_(norm.detach())
        return weight / norm


class Orthogonalised(nn.Module):
    """The flattened weight with all its singular values at 1, by a Cholesky factor (Hu et al., arXiv:2310.02513)."""

    factor: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("factor", torch.eye(min(weight.flatten(1).shape)))

    def forward(self, weight: Tensor) -> Tensor:
        is_tall, factor = len(weight) > len(self.factor), self.factor
        wide = weight.flatten(1).T if is_tall else weight.flatten(1)
        with torch.autocast(weight.device.type, enabled=False):
            if self.training:
                gram, identity = wide @ wide.T, torch.eye(len(wide), device=wide.device)
                lower = torch.linalg.cholesky_ex(gram + 1e-5 * gram.detach().diagonal().mean() * identity).L
                factor = torch.linalg.solve_triangular(lower, identity, upper=False)
                self.factor.copy_(factor.detach())
            wide = factor @ wide
        return (wide.T if is_tall else wide).reshape(weight.shape)


class BoundedConv(nn.Conv2d):
    bounded: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.bounded(self.weight), self.bias)


class BoundedLinear(nn.Linear):
    bounded: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.bounded(self.weight), self.bias)


class LipschitzCNN(nn.Sequential):
    def margin_slopes(self, labels: Tensor) -> Tensor:
        """(batch, classes): how fast, in L2, the true class's lead over each other can fall."""
        rows: Any = self[-1].weight
        return ((rows[labels, None] - rows).square().sum(2) + 1e-12).sqrt()


@register_architecture("lipschitz-cnn")
def lipschitz_cnn(classes: int, shape: tuple[int, int, int], width: int = 64, orthogonal: bool = True) -> nn.Module:
    """Three convs and two linear layers of norm 1, for the objective `certified`.

    With `orthogonal`, all but the 3×3 conv are orthogonalised. Without, each is only divided by its norm, and the
    optimizer decides the rest of its spectrum.
    """
    if not (isinstance(width, int) and width >= 8 and width % 8 == 0):
        raise MuonbenchError(f"the width of lipschitz-cnn must be a multiple of 8, not {width}")
    if shape[1] % 4 or shape[2] % 4 or min(shape[1:]) < 8:
        raise MuonbenchError(f"lipschitz-cnn needs sides that are multiples of 4, and at least 8, not {shape[1:]}")
    sides = [side // 4 for side in shape[1:]]
    cells = math.prod((side + 1) // 2 for side in sides)
    stem, mixing, reducing, hidden = layers = (
        BoundedConv(shape[0], 3 * width // 4, 4, 4),
        BoundedConv(3 * width // 4, width, 3, 1, 1),
        BoundedConv(width, 2 * width, 2, 2, (sides[0] % 2, sides[1] % 2)),
        BoundedLinear(2 * width * cells, 4 * width),
    )
    for layer in layers:
        (nn.init.dirac_ if layer is mixing else nn.init.orthogonal_)(layer.weight)
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        grid = [side + 1 for side in sides] if layer is mixing else None
        layer.bounded = Orthogonalised(layer.weight) if orthogonal and not grid else DividedByNorm(layer.weight, grid)
    convs = (each for conv in (stem, mixing, reducing) for each in (conv, MaxMin()))
    return LipschitzCNN(*convs, nn.Flatten(), hidden, MaxMin(), nn.Linear(4 * width, classes))


lipschitz_cnn.isotropic = True  # type: ignore[attr-defined]
