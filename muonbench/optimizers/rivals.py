"""Muon's rivals, from pytorch-optimizer. Each function lists the options that we pass on, with our defaults."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch.optim.optimizer import ParamsT

from muonbench.errors import from_extra
from muonbench.plugins import register_optimizer


def _library() -> Any:
    return from_extra("pytorch_optimizer", "optimizers", "this optimizer needs")


def _groups(params: ParamsT) -> list[dict[str, Any]]:
    given: list[Any] = list(params)
    return given if given and isinstance(given[0], dict) else [{"params": given}]


def _on_contiguous_weights(optimizer: Any) -> Any:
    """It takes views of its state, which channels-last weights don't allow."""
    optimizer.needs_contiguous_weights = True
    return optimizer


def _make_bases_contiguous(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """QR returns column-major bases, and a resumed run reads them row-major. Some processors round the two apart."""
    for state in optimizer.state.values():
        state["Q"] = [basis.contiguous() if len(basis) else basis for basis in state["Q"]]


@register_optimizer("soap")
def soap(
    params: ParamsT,
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.95, 0.95),
    weight_decay: NonNegativeFloat = 5e-4,
    precondition_frequency: PositiveInt = 10,
    max_precondition_dim: PositiveInt = 10000,
) -> torch.optim.Optimizer:
    """SOAP: Adam in the eigenbasis of Shampoo's preconditioner. Needs the extra `optimizers`."""
    limits = {"precondition_frequency": precondition_frequency, "max_precondition_dim": max_precondition_dim}
    optimizer = _library().SOAP(params, lr=lr, betas=betas, weight_decay=weight_decay, **limits)
    optimizer.register_step_post_hook(_make_bases_contiguous)
    return _on_contiguous_weights(optimizer)


@register_optimizer("shampoo")
def shampoo(
    params: ParamsT,
    lr: float = 0.1,
    momentum: NonNegativeFloat = 0.0,
    weight_decay: NonNegativeFloat = 5e-4,
    preconditioning_compute_steps: PositiveInt = 1,
    matrix_eps: float = 1e-4,
) -> torch.optim.Optimizer:
    """Shampoo: a preconditioner for each dimension of each tensor. Needs the extra `optimizers`."""
    more = {"preconditioning_compute_steps": preconditioning_compute_steps, "matrix_eps": matrix_eps}
    decay = {"weight_decay": weight_decay, "weight_decouple": True}
    optimizer = _library().Shampoo(params, lr=lr, momentum=momentum, **decay, **more)
    for group in optimizer.param_groups:  # Its preconditioner is 0 until its count reaches a multiple of the interval.
        group["step"] = preconditioning_compute_steps - 1
    return _on_contiguous_weights(optimizer)


@register_optimizer("normuon")
def normuon(
    params: ParamsT,
    lr: float = 0.02,
    momentum: NonNegativeFloat = 0.95,
    beta2: float = 0.95,
    weight_decay: NonNegativeFloat = 5e-4,
    aux_lr: NonNegativeFloat = 3e-3,
) -> torch.optim.Optimizer:
    """NorMuon: Muon with each neuron's update normalised, and AdamW for the rest. Needs the extra `optimizers`."""
    groups = [
        group | {"params": own, "use_muon": taken, "rule": "normuon" if taken else "adamw"}
        for group in _groups(params)
        for taken in (True, False)
        if (own := [p for p in group["params"] if taken == (group.get("role", "hidden") == "hidden" and p.ndim >= 2)])
    ]
    aux = {"adamw_lr": aux_lr, "adamw_wd": weight_decay}
    return _on_contiguous_weights(
        _library().NorMuon(groups, lr=lr, momentum=momentum, beta2=beta2, weight_decay=weight_decay, **aux)
    )


@register_optimizer("scion")
def scion(
    params: ParamsT,
    lr: float = 0.03,
    momentum: NonNegativeFloat = 0.9,
    weight_decay: NonNegativeFloat = 5e-4,
    scale: float = 1.0,
) -> torch.optim.Optimizer:
    """Scion: steps of a fixed operator norm for each layer. Needs the extra `optimizers`."""
    # The library's momentum is the weight of the new gradient.
    optimizer = _library().SCION(params, lr=lr, momentum=1 - momentum, weight_decay=weight_decay, scale=scale)
    return _on_contiguous_weights(optimizer)


@register_optimizer("schedule-free")
def schedule_free(
    params: ParamsT, lr: float = 0.01, betas: tuple[float, float] = (0.9, 0.999), weight_decay: NonNegativeFloat = 5e-4
) -> torch.optim.Optimizer:
    """Schedule-Free AdamW, which averages its weights in place of a falling rate. Needs the extra `optimizers`."""
    return _library().ScheduleFreeAdamW(params, lr=lr, betas=betas, weight_decay=weight_decay)
