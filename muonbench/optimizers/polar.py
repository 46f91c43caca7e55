"""The polar factor of a matrix, or of a stack of matrices."""

from typing import NamedTuple

import torch
from torch import Tensor


class Method(NamedTuple):
    coefficients: tuple[float, float, float] | None
    """Of X, XXᵀX and (XXᵀ)²X in one Newton–Schulz step; None for the exact factor."""
    steps: int
    bound: float
    """No singular value of the result is larger: the 1 + ε of the paper's Eq. 6."""


METHODS = {
    "quintic": Method((3.4445, -4.7750, 2.0315), 5, 1.2024),
    # The cubic only multiplies a small singular value by 1.5 a step: five leave a wide conv's near 0.3.
    "cubic": Method((1.5, -0.5, 0.0), 10, 1.0),
    "svd": Method(None, 0, 1.0),
}


def polar_factor(matrix: Tensor, method: str, steps: int | None = None) -> Tensor:
    coefficients, default_steps, _ = METHODS[method]
    x = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    if coefficients is None:
        # A diverged run must reach the loop's own check, and SVD raises on NaN.
        left, values, right = torch.linalg.svd(x.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
        # Directions with no gradient get no update, as under the iterations.
        present = values > values[..., :1] * torch.finfo(x.dtype).eps * max(x.shape[-2:]) ** 0.5
        return ((left * present[..., None, :]) @ right).to(matrix.dtype)
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-20)
    a, b, c = coefficients
    for _ in range(default_steps if steps is None else steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram if c else b * gram) @ x
    return (x.mT if tall else x).to(matrix.dtype)
