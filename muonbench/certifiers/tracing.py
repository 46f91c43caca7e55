"""From any model to a `Network` of known operations, or to the reason why it is not one.

`torch.export` runs the model on a tensor without values, so a model whose path depends on its input can't be traced
as if it did not. The result must then give the model's own logits.
"""

import io
import math
import operator
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, fx, nn

from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.folding import folded
from muonbench.certifiers.operations import Conv, Dense, Mixing, Network, Nonlinear, Operation, Scale, Sum
from muonbench.errors import brief

_SLOPES = {
    **dict.fromkeys(("relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max", "abs", "tanh"), 1.0),
    **{"softplus": 1.0, "sigmoid": 0.25, "silu": 1.1, "gelu": 1.13, "mish": 1.09, "hardswish": 1.5},
}
_RESHAPES = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("alias", "clone", "contiguous", "detach"),
}
_MIXINGS = {
    *("permute", "transpose", "slice", "select", "expand", "pixel_shuffle", "pixel_unshuffle"),
    *("avg_pool2d", "adaptive_avg_pool2d", "mean", "sum"),
}
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")


def _name(node: Any) -> str:
    target = getattr(node, "target", None)
    return str(getattr(target, "__name__", target)).partition(".")[0]


def _pair(value: Any) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else list(value)
    return values[0], values[-1]


def _max_min_source(node: Any) -> fx.Node | None:
    """x, if `node` is cat([maximum(a, b), minimum(a, b)]) of two parts of x."""
    parts = sorted(node.args[0], key=_name) if _name(node) == "cat" else []
    if [*map(_name, parts)] != ["maximum", "minimum"] or set(parts[0].args) != set(parts[1].args):
        return None
    a, b = parts[0].args
    halves = a.target is b.target is operator.getitem and a.args[0] is b.args[0] and {a.args[1], b.args[1]} == {0, 1}
    return a.args[0].args[0] if halves and _name(a.args[0]) in ("chunk", "split", "split_with_sizes") else None


class _Translation:
    """Reads the graph backwards from the logits. A node that does not depend on the image becomes its value."""

    def __init__(self, module: fx.GraphModule, image: Tensor) -> None:
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        interpreter.run(image.clone())
        self.values, self.zero = interpreter.env, image.new_zeros(())
        self.moving = set(module.graph.find_nodes(op="placeholder"))
        for node in module.graph.nodes:
            tags = getattr(node.target, "tags", ())
            is_random = torch.Tag.nondeterministic_seeded in tags and "dropout" not in _name(node)
            if is_random or not self.moving.isdisjoint(node.all_input_nodes):
                self.moving.add(node)
        self.known: dict[fx.Node, Operation] = {}
        self.order = {node: place for place, node in enumerate(module.graph.nodes)}

    def operations(self, last: fx.Node) -> list[Operation]:
        needed, waiting = set(), [last]
        while waiting:
            if (node := waiting.pop()) in self.moving and node not in needed:
                needed.add(node)
                waiting += [source] if (source := _max_min_source(node)) else node.all_input_nodes
        if not needed:
            raise NotAvailable("the model's logits do not depend on the image")
        for node in sorted(needed, key=self.order.__getitem__):
            self.known[node] = self._translate(node)
        found = (each for operation in self.known.values() for each in (*operation.inputs, operation))
        return list(dict.fromkeys(found))

    def _function(self, node: fx.Node, source: fx.Node) -> Callable[[Tensor], Tensor]:
        """`node` as a function of `source`."""

        def value(own: fx.Node, x: Tensor) -> Any:
            if own is source or own not in self.moving:
                return x if own is source else self.values[own]
            args, kwargs = fx.node.map_arg((own.args, own.kwargs), lambda each: value(each, x))
            return own.target(*args, **kwargs)  # type: ignore[operator]

        return lambda x: value(node, x)

    def _translate(self, node: Any) -> Operation:
        name, value = _name(node), self.values[node]
        if node.op == "placeholder":
            return Operation("image", [], value.shape)
        if node.target is operator.getitem and node.args[1] == 0 and _name(node.args[0]) in _BATCH_NORMS:
            return self.known[node.args[0]]
        value = value[0] if name in _BATCH_NORMS and isinstance(value, tuple | list) else value
        if not (isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)):
            raise NotAvailable(
                f"no bound is known for {name}" + (f" in {value.dtype}" if hasattr(value, "dtype") else "")
            )
        if source := _max_min_source(node):
            return Nonlinear(
                "max-min", [self.known[source]], value.shape, torch.vmap(self._function(node, source)), 1.0
            )
        named = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True)
        arguments: Any = fx.node.map_arg(named.kwargs if named else {}, self._meaning)
        found = self._arithmetic(name, value.shape, arguments) if named else None
        sources = [each for each in node.all_input_nodes if each in self.moving]
        if not found and named and sources == [*node.args[:1]] and node.args.count(sources[0]) == 1:
            found = self._of_one_input(name, value.shape, arguments, self._function(node, sources[0]))
        if not found:
            raise NotAvailable(f"no bound is known for {name}")
        return found

    def _meaning(self, node: fx.Node) -> Any:
        return self.known[node] if node in self.moving else self.values[node]

    def _scale(self, x: Operation, weight: Any, bias: Any = 0.0, bias_size: Any = None) -> Scale:
        weight, bias = (torch.as_tensor(each).to(self.zero) for each in (weight, bias))
        size = bias.abs() if bias_size is None else bias_size.to(self.zero)
        return Scale("scale", [x], x.shape, weight, bias=bias, bias_size=size)

    def _arithmetic(self, name: str, shape: torch.Size, arguments: Any) -> Operation | None:
        a, b = arguments.get("input"), arguments.get("other")
        moving = [each for each in (a, b) if isinstance(each, Operation)]
        if not moving or b is None or any(each.shape != shape for each in moving) or arguments.get("rounding_mode"):
            return None
        if name in ("add", "sub", "rsub"):
            a, b = (b, a) if name == "rsub" else (a, b)
            factor = arguments.get("alpha", 1) * (1 if name == "add" else -1)
            if len(moving) == 2:
                return Sum(name, [a, b if factor == 1 else self._scale(b, factor)], shape)
            return self._scale(a, 1.0, factor * b) if a is moving[0] else self._scale(b, factor, a)
        if name == "mul" and len(moving) == 1:
            return self._scale(moving[0], b if a is moving[0] else a)
        return self._scale(a, 1 / b) if name == "div" and not isinstance(b, Operation) else None

    def _of_one_input(
        self, name: str, shape: torch.Size, given: Any, function: Callable[[Tensor], Tensor]
    ) -> Operation | None:
        x = next(iter(given.values()))
        bias = self.zero if given.get("bias") is None else given["bias"].to(self.zero)
        if name in ("to", "_to_copy", "type_as") or (name.endswith("dropout") and not given["train"]):
            return x
        if name == "neg":
            return self._scale(x, -1.0)
        if name == "linear" or (name in ("matmul", "mm") and [*given.values()][1].ndim == 2):
            weight = given["weight"] if name == "linear" else [*given.values()][1].T
            return Dense(name, [x], shape, weight.to(self.zero), bias=bias, bias_size=bias.abs())
        if name == "conv2d" and len(shape) == 4 and shape[0] == 1:
            return self._conv(x, shape, given, bias.view(-1, 1, 1))
        if name in _BATCH_NORMS and not given.get("training"):
            gain = 1.0 if given["weight"] is None else given["weight"]
            weight = gain / (given["running_var"] + given["eps"]).sqrt()
            shift = weight * given["running_mean"]
            parts = (weight, bias - shift, bias.abs() + shift.abs())
            return self._scale(x, *(each.view(-1, *[1] * (len(shape) - 2)) for each in parts))
        if name in _RESHAPES | _MIXINGS or (name in ("pad", "constant_pad_nd") and not given["value"]):
            return Mixing(name, [x], shape, function, name in _RESHAPES, bias=self.zero, bias_size=self.zero)
        slope = max(1.0, abs(given["negative_slope"])) if name == "leaky_relu" else _SLOPES.get(name)
        if name == "max_pool2d":  # An input can lie in several windows.
            axes = (_pair(given[key] or given["kernel_size"]) for key in ("kernel_size", "stride", "dilation"))
            windows = (math.ceil(size / step) if gap == 1 else size for size, step, gap in zip(*axes, strict=True))
            slope = math.sqrt(math.prod(windows))
        elif shape != x.shape or (name == "softplus" and given["threshold"] < 17):  # It jumps at its threshold.
            return None
        return None if slope is None else Nonlinear(name, [x], shape, torch.vmap(function), slope)

    def _conv(self, x: Operation, shape: torch.Size, given: Any, bias: Tensor) -> Conv | None:
        weight, padding, dilation = given["weight"].to(self.zero), given["padding"], _pair(given["dilation"])
        if isinstance(padding, str):
            spans = [
                gap * (side - 1) * (padding == "same") for side, gap in zip(weight.shape[2:], dilation, strict=True)
            ]
            if any(span % 2 for span in spans):
                return None
            padding = [span // 2 for span in spans]
        how = (_pair(given["stride"]), _pair(padding), dilation, given["groups"])
        return Conv("conv2d", [x], shape, weight, *how, bias=bias, bias_size=bias.abs())


def _exported(model: nn.Module, image: Tensor) -> fx.GraphModule:
    try:
        # A failed export prints its graph so far.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return torch.export.export(model, (image.clone(),)).run_decompositions({}).module(check_guards=False)
    except Exception as error:  # Any Python may be in a forward.
        raise NotAvailable(f"the model cannot be traced ({brief(error)[:150]})") from error


class Traced:
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        module = _exported(model, images[:1])
        (last,) = module.graph.output_node().all_input_nodes
        self.model, self._finish = model, lambda logits: logits
        if _name(last) in ("softmax", "log_softmax") and last.args[1] in (1, -1):  # It keeps the order of the classes.
            finish = getattr(torch, _name(last))
            self._finish, (last,) = lambda logits: finish(logits, 1), last.all_input_nodes
        self.network = Network(folded(_Translation(module, images[:1]).operations(last)))
        if not self.agrees(images, self.network.values(images)).all():
            raise NotAvailable("the traced model gives other logits than the model")

    def agrees(self, images: Tensor, values: dict[Operation, Tensor]) -> Tensor:
        """For each image, whether the network's `values` end in the model's own logits."""
        ours, theirs = self._finish(values[self.network.operations[-1]].flatten(1)), self.model(images.clone())
        return (ours - theirs).abs().amax(1) <= 1e-3 * theirs.abs().amax(1) + 1e-6
