"""The quantities of Theorems 2.1 and 2.3 of arXiv:2605.26929, taken from a running optimizer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from muonbench.diagnostics.spectra import singular_values
from muonbench.optimizers.build import innermost
from muonbench.optimizers.muon import SCALES, Muon, as_matrix
from muonbench.optimizers.polar import largest_value, polar_factor

_BFLOAT16_ROUNDING = 1.05


def _muon_matrices(optimizer: Any, matrices: Mapping[str, Tensor]) -> Iterator[tuple[str, Muon, dict[str, Any]]]:
    if isinstance(optimizer := innermost(optimizer), Muon):
        groups = {id(p): group for group in optimizer.param_groups if group["rule"] == "muon" for p in group["params"]}
        yield from ((name, optimizer, groups[id(matrix)]) for name, matrix in matrices.items() if id(matrix) in groups)


class Ceilings:
    """Recursion (7): ‖W‖₂ ≤ |1 − ηλ|·‖W‖₂ + η·scale·(1 + ε), with each step's real rate."""

    def __init__(self, optimizer: torch.optim.Optimizer, matrices: Mapping[str, Tensor]) -> None:
        self.optimizer, self.matrices = optimizer, matrices
        self.peak: dict[str, float] = {}
        """The highest so far, which bounds any average of past weights."""
        self.start_afresh()

    def start_afresh(self) -> None:
        """The recursion starts from the present weights, as it must after anything but Muon has changed them."""
        own = _muon_matrices(self.optimizer, self.matrices)
        self.now = {name: float(singular_values(self.matrices[name])[0]) for name, *_ in own}
        self.peak = {name: max(value, self.peak.get(name, 0.0)) for name, value in self.now.items()}

    def advance(self) -> None:
        for name, muon, group in _muon_matrices(self.optimizer, self.matrices):
            shape = self.matrices[name].shape
            reach = SCALES[group["scale"]](shape[0], shape[1:].numel()) * largest_value(
                group["polar"], group["ns_steps"]
            )
            reach *= _BFLOAT16_ROUNDING if muon.in_bfloat16 else 1
            self.now[name] = abs(1 - group["lr"] * group["weight_decay"]) * self.now[name] + group["lr"] * reach
            self.peak[name] = max(self.peak[name], self.now[name])


@torch.no_grad()
def descent_terms(optimizer: torch.optim.Optimizer, matrices: Mapping[str, Tensor]) -> dict[str, float]:
    """The terms of the step just taken, summed over matrices; `orthogonalisation_error` is the largest ‖U −
    polar(M)‖₂."""
    sums: dict[str, float] = defaultdict(float)
    for matrix in matrices.values():
        state = optimizer.state.get(matrix, {})
        for term, tensor in (
            ("gradient", matrix.grad),
            ("momentum", state.get("momentum_buffer", state.get("exp_avg"))),
        ):
            if isinstance(tensor, Tensor) and tensor.shape == matrix.shape:
                sums[f"{term}_nuclear_norm"] += float(singular_values(tensor).sum())
    for name, muon, group in _muon_matrices(optimizer, matrices):
        if (gradient := matrices[name].grad) is None:
            continue
        momentum = as_matrix(muon.direction(group, matrices[name]))
        update = polar_factor(momentum, group["polar"], group["ns_steps"])
        sums["gradient_update_product"] += float((as_matrix(gradient) * update).sum())
        sums["momentum_error_nuclear_norm"] += float(singular_values(as_matrix(gradient) - momentum).sum())
        # U and polar(M) share their singular vectors.
        error = float((singular_values(update) - 1).abs().max())
        sums["orthogonalisation_error"] = max(sums["orthogonalisation_error"], error)
    return dict(sums)
