"""Singular values of a network's weight matrices, convs flattened to out × (in·k·k)."""

from collections.abc import Mapping
from statistics import fmean, median

import torch
from torch import Tensor

from muonbench.optimizers.muon import as_matrix
from muonbench.runtime.device import in_float64


def singular_values(tensor: Tensor) -> Tensor:
    """Largest first. From the smaller Gram matrix, in float64: on a wide conv that is far cheaper than an SVD."""
    matrix = in_float64(as_matrix(tensor.detach()))
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    return torch.linalg.eigvalsh(gram).clamp_min(0).sqrt().flip(0)


def layer_spectra(matrices: Mapping[str, Tensor]) -> dict[str, dict[str, float]]:
    layers = {}
    for name, matrix in matrices.items():
        values = singular_values(matrix).cpu()
        largest = float(values[0])
        layers[name] = {
            "spectral_norm": largest,
            # The Gram matrix resolves no singular value under 1e-8 of the largest.
            "condition": largest / max(float(values[-1]), 1e-8 * largest, 1e-300),
            "stable_rank": float(values.square().sum()) / max(largest**2, 1e-300),
        }
    return layers


def summarise(layers: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """What Figures 2 to 4 plot."""
    if not layers:
        return {}
    norms = [layer["spectral_norm"] for layer in layers.values()]
    return {
        "condition_mean": fmean(layer["condition"] for layer in layers.values()),
        "spectral_norm_median": median(norms),
        "spectral_norm_max": max(norms),
    }
