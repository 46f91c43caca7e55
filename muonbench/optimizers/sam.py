"""Sharpness-aware minimisation (Foret et al., arXiv:2010.01412) around any other optimizer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from muonbench.errors import MuonbenchError
from muonbench.optimizers.build import make_optimizer
from muonbench.plugins import register_optimizer


@contextmanager
def displaced(parameters: list[Tensor], offsets: Sequence[Tensor]) -> Iterator[None]:
    """Move the weights for a while. They come back by copy: subtracting the offsets would leave rounding errors."""
    with torch.no_grad():
        saved = [parameter.clone() for parameter in parameters]
        torch._foreach_add_(parameters, list(offsets))
    try:
        yield
    finally:
        with torch.no_grad():
            torch._foreach_copy_(parameters, saved)


@register_optimizer("sam")
class SAM(torch.optim.Optimizer):
    """Steps `base` with the gradient at the worst weights within `rho`. Other options go to `base`."""

    def __init__(self, params: ParamsT, rho: float = 0.05, base: str = "sgd", **options: Any) -> None:
        if not rho >= 0:
            raise MuonbenchError(f"SAM's rho must be at least 0, not {rho}")
        self.rho, self.base = rho, make_optimizer(base, params, options)
        super().__init__(self.base.param_groups, self.base.defaults)
        self._share()

    def _share(self) -> None:
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)
        self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            raise MuonbenchError("SAM needs a closure that computes the loss and its gradients")

        @torch.enable_grad()
        def at_worst_weights() -> Any:
            self.zero_grad()
            loss = closure()
            parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
            gradients = [parameter.grad for parameter in parameters]
            length = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            with displaced(parameters, torch._foreach_mul(gradients, self.rho / (length + 1e-12))):
                self.zero_grad()
                closure()
            return loss

        return self.base.step(at_worst_weights)
