"""Muon: momentum, orthogonalised (Eq. 3 and Algorithm 2 of arXiv:2605.26929)."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats import migrate
from muonbench.optimizers.polar import METHODS, polar_factor
from muonbench.plugins import register_optimizer
from muonbench.runtime import ranks

SCALES: dict[str, Callable[[int, int], float]] = {
    "none": lambda rows, columns: 1.0,
    "original": lambda rows, columns: max(1, rows / columns) ** 0.5,
    "match_rms_adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
}
_CHOICES: dict[str, Collection[str]] = {
    "polar": METHODS,
    "scale": SCALES,
    "aux": ("adamw", "sgd"),
    "matrices": ("hidden", "all"),
}


def as_matrix(tensor: Tensor) -> Tensor:
    """A conv becomes out × (in·k·k), whatever its memory layout."""
    return tensor.reshape(len(tensor), -1)


@register_optimizer("muon")
class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised: M ← μM + G, then W ← (1 − ηλ)W − η·scale·polar(M).

    Muon takes the parameters with two or more dimensions, except, under `matrices="hidden"`, those in a group whose
    `role` is not "hidden". The others move to groups of their own, which `aux` updates at the rate `aux_lr`.
    A group with `use_muon=False` goes to `aux` whole, and `use_muon=True` overrides its role. A group of which Muon
    takes nothing keeps an `lr` of its own. Each group's `rule` says what updates it.
    """

    in_bfloat16 = False
    """Whether Newton–Schulz runs in bf16."""
    shares_work = False
    """Whether the ranks, which must then hold the same gradients, divide the matrices among them."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        nesterov: bool = False,
        ns_steps: int | None = None,
        polar: str = "quintic",
        scale: str = "none",
        matrices: str = "hidden",
        aux: str = "adamw",
        aux_lr: float = 3e-3,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "polar": polar,
            "scale": scale,
            "matrices": matrices,
            "aux": aux,
            "aux_lr": aux_lr,
        }
        for option, choices in _CHOICES.items():
            defaults[option] = str(defaults[option]).lower()
            if defaults[option] not in choices:
                raise unknown(f"value of Muon's {option}", defaults[option], choices)
        if not (lr >= 0 and aux_lr >= 0 and weight_decay >= 0 and 0 <= momentum < 1):
            raise MuonbenchError("Muon needs lr, aux_lr and weight_decay of at least 0, and a momentum in [0, 1)")
        if ns_steps is not None and not (isinstance(ns_steps, int) and ns_steps >= 1):
            raise MuonbenchError(f"Muon's ns_steps must be a whole number of at least 1, not {ns_steps!r}")
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        own_rate = "lr" in param_group and "aux_lr" not in param_group
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        eligible = group.get("role", "hidden") == "hidden" or (group["matrices"] == "all" and group["role"] != "vector")
        taken = [bool(group.get("use_muon", eligible)) and parameter.ndim >= 2 for parameter in group["params"]]
        aux_rate = group["lr"] if own_rate and not any(taken) else group["aux_lr"]
        for wanted, settings in ((True, {"rule": "muon"}), (False, {"rule": group["aux"], "lr": aux_rate})):
            share = {
                key: [item for item, flag in zip(group[key], taken, strict=True) if flag == wanted]
                for key in ("params", "param_names")
                if key in group
            }
            if share["params"]:
                self.param_groups.append(group | settings | share)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                {"muon": self._muon, "adamw": self._adamw, "sgd": self._sgd}[group["rule"]](group, parameters)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(migrate.muon_state(state_dict))

    def _buffers(self, parameters: list[Any], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _advance_momentum(self, group: dict[str, Any], parameters: list[Any]) -> None:
        buffers = self._buffers(parameters, "momentum_buffer")
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, [parameter.grad for parameter in parameters])

    def direction(self, group: dict[str, Any], parameter: Any) -> Tensor:
        """What the last step orthogonalised for `parameter`."""
        buffer = self.state[parameter]["momentum_buffer"]
        return parameter.grad.add(buffer, alpha=group["momentum"]) if group["nesterov"] else buffer

    def _muon(self, group: dict[str, Any], parameters: list[Any]) -> None:
        self._advance_momentum(group, parameters)
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[len(parameter), parameter[0].numel(), parameter.dtype, parameter.device].append(parameter)
        workers, rank = (ranks.count(), ranks.rank()) if self.shares_work else (1, 0)
        dealt, results = 0, []
        for same in by_shape.values():
            stack = torch.stack([as_matrix(self.direction(group, parameter)) for parameter in same])
            mine, updates = slice((rank - dealt) % workers, None, workers), torch.zeros_like(stack)
            updates[mine] = polar_factor(stack[mine], group["polar"], group["ns_steps"], self.in_bfloat16)
            dealt += len(same)
            results.append(updates)
        for ((rows, columns, *_), same), updates in zip(by_shape.items(), results, strict=True):
            rate = group["lr"] * SCALES[group["scale"]](rows, columns)
            for parameter, update in zip(same, ranks.total(updates) if workers > 1 else updates, strict=True):
                parameter.sub_(update.reshape(parameter.shape), alpha=rate)

    def _sgd(self, group: dict[str, Any], parameters: list[Any]) -> None:
        self._advance_momentum(group, parameters)
        torch._foreach_add_(parameters, [self.direction(group, p) for p in parameters], alpha=-group["lr"])

    def _adamw(self, group: dict[str, Any], parameters: list[Any]) -> None:
        """Its weight decay has been applied, as for every rule."""
        means, squares = self._buffers(parameters, "exp_avg"), self._buffers(parameters, "exp_avg_sq")
        steps = [self.state[each].setdefault("step", torch.tensor(0.0)) for each in parameters]
        settings = {"beta1": 0.9, "beta2": 0.999, "lr": group["lr"], "weight_decay": 0.0, "eps": 1e-8}
        gradients = [parameter.grad for parameter in parameters]
        adamw(parameters, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings)
