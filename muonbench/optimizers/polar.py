"""The polar factor of a matrix, or of a stack of matrices."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

Polynomial = tuple[float, float, float]
"""The coefficients of X, XXᵀX and (XXᵀ)²X in one Newton–Schulz step."""


class Method(NamedTuple):
    polynomials: list[Polynomial]
    """One for each step, and the last for all further steps. None at all stands for the exact factor."""
    steps: int
    bound: float | None
    """No singular value of the result is larger: the 1 + ε of the paper's Eq. 6. None if it depends on the steps."""


_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]
"""The Polar Express of Amsel et al. (arXiv:2505.16932), which applies each to X / 1.01 to allow for rounding."""

METHODS = {
    "quintic": Method([(3.4445, -4.7750, 2.0315)], 5, 1.2024),
    # The cubic only multiplies a small singular value by 1.5 a step: five leave a wide conv's near 0.3.
    "cubic": Method([(1.5, -0.5, 0.0)], 10, 1.0),
    "express": Method(
        [*((a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in _EXPRESS), (1.875, -1.25, 0.375)], 5, None
    ),
    "svd": Method([], 0, 1.0),
}


def _polynomials(method: str, steps: int | None) -> list[Polynomial]:
    own, default_steps, _ = METHODS[method]
    return [own[min(step, len(own) - 1)] for step in range(default_steps if steps is None else steps)]


@cache
def largest_value(method: str, steps: int | None = None) -> float:
    """A bound on the singular values of `polar_factor`, whose iteration starts with all of them in [0,1]."""
    if bound := METHODS[method].bound:
        return bound
    values = torch.linspace(0, 1, 200_001, dtype=torch.float64, device="cpu")
    for a, b, c in _polynomials(method, steps):
        values = a * values + b * values**3 + c * values**5
    return float(values.max()) + 1e-4


def polar_factor(matrix: Tensor, method: str, steps: int | None = None, in_bfloat16: bool = False) -> Tensor:
    x = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    if not METHODS[method].polynomials:
        # A diverged run must reach the loop's own check, and SVD raises on NaN.
        left, values, right = torch.linalg.svd(x.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
        # Directions with no gradient get no update, as under the iterations.
        present = values > values[..., :1] * torch.finfo(x.dtype).eps * max(x.shape[-2:]) ** 0.5
        return ((left * present[..., None, :]) @ right).to(matrix.dtype)
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-20)
    x = x.bfloat16() if in_bfloat16 else x
    for a, b, c in _polynomials(method, steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram if c else b * gram) @ x
    return (x.mT if tall else x).to(matrix.dtype)
