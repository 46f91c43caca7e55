"""Theorem 2.2 of arXiv:2605.26929, made sound for real networks: a bound on the L2 Lipschitz constant of the logits.

The bound is carried through the traced graph. An operation that is not listed here makes it unavailable.
"""

import operator
from math import ceil, prod, sqrt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from muonbench.diagnostics.spectra import singular_values
from muonbench.errors import brief
from muonbench.models.outputs import find_logits
from muonbench.threats.norm import get_norm

_SLOPES: dict[Any, float] = {
    **dict.fromkeys((nn.ReLU, nn.ReLU6, nn.Softplus, nn.Tanh, F.relu, torch.relu, torch.tanh, "relu", "tanh"), 1.0),
    **dict.fromkeys((nn.Identity, nn.Dropout, nn.Flatten, torch.flatten, "flatten", "view", "reshape"), 1.0),
    **dict.fromkeys((nn.SiLU, F.silu), 1.1),
    **dict.fromkeys((nn.GELU, F.gelu), 1.13),
}
_ROUNDING = 1 + 1e-4
"""Room for the float32 arithmetic of the model."""


class NotAvailable(Exception):
    """The model has an operation with no known bound, such as attention."""


def _pair(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def _overlap(module: Any) -> int:
    """In how many windows one input can lie. A conv's norm can exceed its flattened kernel's by the root of this."""
    axes = zip(*(_pair(getattr(module, name, 1)) for name in ("kernel_size", "stride", "dilation")), strict=True)
    return prod(ceil(size / stride) if dilation == 1 else size for size, stride, dilation in axes)


def _module_bound(module: Any, x: Tensor, y: Tensor) -> float:
    kind = type(module)
    if module._forward_hooks or module._forward_pre_hooks:
        raise NotAvailable(f"a {kind.__name__} has hooks")
    if kind is nn.Linear:
        return float(singular_values(module.weight)[0])
    if kind is nn.Conv2d and module.padding_mode == "zeros":
        return sqrt(_overlap(module)) * float(singular_values(module.weight)[0])
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and module.running_var is not None:
        return float(((module.weight.abs() if module.affine else 1) / (module.running_var + module.eps).sqrt()).max())
    if kind is nn.MaxPool2d:
        return sqrt(_overlap(module))
    if kind is nn.AvgPool2d and module.count_include_pad and not (module.ceil_mode or module.divisor_override):
        return sqrt(_overlap(module) / prod(_pair(module.kernel_size)))
    if kind is nn.AdaptiveAvgPool2d and all(a >= b for a, b in zip(x.shape[-2:], y.shape[-2:], strict=True)):
        return sqrt(prod((2 if a % b else 1) / (a // b) for a, b in zip(x.shape[-2:], y.shape[-2:], strict=True)))
    if kind in _SLOPES:
        return _SLOPES[kind]
    raise NotAvailable(f"no bound is known for {kind.__name__}")


class _Walk(fx.Interpreter):
    """Runs the graph on one image. `bounds` holds the nodes whose values depend on it."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.bounds: dict[fx.Node, float] = {}
        self.result = 0.0

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        moving = [source for source in node.all_input_nodes if source in self.bounds]
        if node.op == "placeholder":
            self.bounds[node] = 1.0
        elif node.op == "output":
            self.result = sum(self.bounds[source] for source in moving)
        elif moving and node.target not in ("size", "dim") and not isinstance(value, torch.Size):
            self.bounds[node] = self._bound(node, moving, value)
            # An operation in place also changes what the other names of its input hold.
            for other in self.bounds:
                if self.env.get(other, value).untyped_storage().data_ptr() == value.untyped_storage().data_ptr():
                    self.bounds[other] = max(self.bounds[other], self.bounds[node])
        return value

    def _bound(self, node: fx.Node, moving: list[fx.Node], value: Any) -> float:
        first = moving[0]
        if node.op == "call_module":
            return self.bounds[first] * _module_bound(self.fetch_attr(str(node.target)), self.env[first], value)
        if node.target is find_logits and isinstance(self.env[first], Tensor):
            return self.bounds[first]
        if node.target in _SLOPES:
            return self.bounds[first] * _SLOPES[node.target]
        if isinstance(value, Tensor) and all(self.env[source].shape == value.shape for source in moving):
            if node.target in (operator.add, operator.sub):  # A residual block gets 1 + ‖F‖.
                return sum(self.bounds.get(source, 0.0) for source in node.args if isinstance(source, fx.Node))
            if node.target in (operator.mul, operator.truediv) and node.args[1] not in moving:
                factor = torch.as_tensor(self.fetch_args_kwargs_from_env(node)[0][1]).abs()
                return self.bounds[first] * float(factor.max() if node.target is operator.mul else 1 / factor.min())
        raise NotAvailable(f"no bound is known for {getattr(node.target, '__name__', node.target)}")


@torch.no_grad()
def lipschitz_bound(model: nn.Module, image: Tensor) -> float:
    """For a `model` in eval mode. `image` is a batch of one, for the shapes."""
    try:
        walk = _Walk(fx.symbolic_trace(model))
        logits = walk.run(image.clone())
    except NotAvailable:
        raise
    except Exception as error:  # Any Python may be in a forward.
        raise NotAvailable(f"the model cannot be traced ({brief(error)})") from error
    if not torch.allclose(logits, model(image.clone()), atol=1e-5):
        raise NotAvailable("the traced model differs from the model")
    return walk.result * _ROUNDING


def certified_radii(margins: Tensor, bound: float, norm: str, pixels: int) -> Tensor:
    """Within these, no class changes: a difference of two logits moves at most √2 times as far as the logits do."""
    return margins.clamp_min(0) / max(sqrt(2) * bound * get_norm(norm).l2_bound(pixels), 1e-30)
