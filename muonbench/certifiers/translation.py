"""From one call of an operation of torch's to the operations that certifiers reason about."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from muonbench.certifiers.activations import activation, clamp
from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.graph import Graph, Tracked
from muonbench.certifiers.nonlinear import MaxPool, Softmax, SortedPairs
from muonbench.certifiers.operations import Conv, Dense, Mixing, Operation, Pair, Selection, Sliding, Sum

_REARRANGEMENTS = {
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    **dict.fromkeys(("index", "index_select", "gather", "flip", "roll", "repeat", "zero"), ("self",)),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"), ("self",)),
    **dict.fromkeys(("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"), ("self",)),
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d"), ("self",)),
    **dict.fromkeys(("constant_pad_nd", "fill", "masked_fill", "index_fill"), ("self", "value")),
    "copy": ("self", "src"),
    "index_put": ("self", "values"),
    "where": ("self", "other"),
}
"""The operations that only move elements, each with the arguments from which those come."""
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "linear": ("input", "weight"),
}


@dataclass
class Call:
    name: str
    """The same for the operation in place."""
    function: Any
    arguments: dict[str, Any]
    """By name. Those that depend on the image are `Tracked`."""
    output: Tensor

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def unknown(self) -> NotAvailable:
        return NotAvailable(f"no bound is known for {self.name.removeprefix('_').removeprefix('native_')}")

    def require(self, condition: Any) -> None:
        if not condition:
            raise self.unknown()

    def tracked(self, names: Sequence[str] | None = None) -> list[Tracked]:
        """The tensors that depend on the image, in all arguments or in those named."""
        leaves = tree_leaves([self[name] for name in (self.arguments if names is None else names)])
        return [leaf for leaf in leaves if isinstance(leaf, Tracked)]

    def only_input(self) -> Tracked:
        """The first argument, which must be the only one that depends on the image."""
        first = next(iter(self.arguments.values()))
        self.require(isinstance(first, Tracked) and len(self.tracked()) == 1)
        return first


def _pair(value: Any) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    return values[0], values[-1]


def _sides(shape: Sequence[int]) -> Pair:
    return shape[-2], shape[-1]


def _pooling_windows(call: Call) -> Sliding:
    kernel = _pair(call["kernel_size"])
    options = (_pair(call["stride"] or kernel), _pair(call["padding"] or 0), _pair(call["dilation"] or 1))
    return Sliding(kernel, *options, _sides(call["self"].shape), _sides(call.output.shape))


def _adaptive_windows(inputs: int, outputs: int) -> Tensor:
    """The places in each window of an adaptive pool, along one axis. A window that is short repeats its last."""
    starts = torch.arange(outputs) * inputs // outputs
    ends = -(-torch.arange(1, outputs + 1) * inputs // outputs)
    return (starts[:, None] + torch.arange(int((ends - starts).max()))).minimum(ends[:, None] - 1)


def _with_axes_last(x: Tracked, axes: Any) -> tuple[Tracked, int]:
    """`x` with the axes that are reduced at its end, and the number of elements in them. No axes means all."""
    axes = [axes] if isinstance(axes, int) else list(axes or range(len(x.shape)))
    moved = x.map(lambda tensor: tensor.movedim(axes, [*range(-len(axes), 0)]))
    return moved, math.prod(x.shape[axis] for axis in axes)


class Translation:
    """Each method adds the operations of one kind of call to the graph, and returns the numbers of its outputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._half_sorted: list[tuple[Tensor, Tensor]] = []
        """The numbers of pairs of which only the larger or the smaller has been asked for, and of both results."""

    def numbers(self, call: Call) -> Tensor:
        """Raises `NotAvailable` if no bound is known for the call."""
        if call.name not in (*_REARRANGEMENTS, "clone", "_to_copy"):
            for value in call.tracked():
                self.graph.require_known(value)
        if call.output.dtype not in (torch.float32, torch.float64):
            raise NotAvailable(f"{call.unknown()} in {call.output.dtype}")
        call.require(call.tracked() and call.output.numel())
        return self._method(call)(call)

    def _method(self, call: Call) -> Callable[[Call], Tensor]:
        match call.name:
            case "clone" | "_to_copy":
                return lambda call: call.only_input().numbers
            case name if name in _REARRANGEMENTS:
                return self._rearrangement
            case "add" | "sub" | "rsub":
                return self._addition
            case "mul" | "div" | "neg":
                return self._scaling
            case name if name in _FACTORS:
                return self._product
            case "convolution" | "_convolution":
                return self._convolution
            case "native_batch_norm" | "cudnn_batch_norm" | "miopen_batch_norm":
                return self._batch_norm
            case "_native_batch_norm_legit" | "_native_batch_norm_legit_no_training" | "_batch_norm_no_update":
                return self._batch_norm
            case "sum" | "mean":
                return self._total
            case "avg_pool2d":
                return self._average_pool
            case "_adaptive_avg_pool2d" | "upsample_bilinear2d" | "_upsample_bilinear2d_aa":
                return self._resampling
            case "max_pool2d" | "max_pool2d_with_indices" | "adaptive_max_pool2d":
                return self._max_pool
            case "amax" | "max" if call["dim"] is not None:
                return self._largest
            case "maximum" | "minimum":
                return self._extreme
            case "_softmax" | "_log_softmax":
                return self._softmax
        return self._activation

    def _size(self, call: Call) -> int:
        return self.graph.per_image(call.output.numel())

    def _broadcast(self, x: Tracked, shape: torch.Size) -> Operation:
        return self.graph.read(x.map(lambda tensor: tensor.expand(shape)))

    def _bias(self, bias: Any, shape: Sequence[int], size: Tensor | None = None) -> dict[str, Any]:
        """The keywords of an affine operation."""
        flat = self.graph.constant(0.0 if bias is None else bias, shape)
        return {"bias": flat, "bias_size": flat.abs() if size is None else self.graph.constant(size, shape)}

    def _scaled(self, x: Tracked, shape: torch.Size, factor: Any, bias: Any = None, size: Any = None) -> Selection:
        source = self._broadcast(x, shape)
        weight = self.graph.constant(factor, shape)
        return Selection("scale", [source], source.size, weight, **self._bias(bias, shape, size))

    def _rearrangement(self, call: Call) -> Tensor:
        """The same call is made on the numbers, in float64, which every such operation takes and which holds them."""
        sources = _REARRANGEMENTS[call.name]
        call.require(len(call.tracked(sources)) == len(call.tracked()) and not call["accumulate"])

        def as_numbers(leaf: Any) -> Any:
            if isinstance(leaf, Tracked):
                return leaf.numbers.double()
            return torch.zeros(leaf.shape, dtype=torch.float64) if isinstance(leaf, Tensor) else 0

        def on_cpu(leaf: Any) -> Any:
            return leaf.cpu() if isinstance(leaf, Tensor) else leaf

        call.require(call["out"] is None)
        arguments = {
            name: tree_map(as_numbers if name in sources else on_cpu, value) for name, value in call.arguments.items()
        }
        positional = [arguments.pop(each.name) for each in call.function._schema.arguments if not each.kwarg_only]
        return call.function(*positional, **arguments).long()

    def _addition(self, call: Call) -> Tensor:
        first, second = (call["other"], call["self"]) if call.name == "rsub" else (call["self"], call["other"])
        factor = call["alpha"] if call.name == "add" else -call["alpha"]
        shape = call.output.shape
        if not isinstance(first, Tracked):
            return self.graph.numbered(self._scaled(second, shape, factor, first))
        if not isinstance(second, Tracked):
            return self.graph.numbered(self._scaled(first, shape, 1.0, factor * self.graph.weight(second)))
        added = self._broadcast(second, shape) if factor == 1 else self.graph.add(self._scaled(second, shape, factor))
        return self.graph.numbered(Sum(call.name, [self._broadcast(first, shape), added], added.size))

    def _scaling(self, call: Call) -> Tensor:
        call.require(len(call.tracked(["self", "other"])) == 1 and not call["rounding_mode"])
        x = call["self"]
        factor = -1.0 if call.name == "neg" else call["other"]
        if isinstance(factor, Tracked):
            call.require(call.name == "mul")
            x, factor = factor, x
        if call.name == "div":
            factor = 1 / self.graph.weight(factor)
        return self.graph.numbered(self._scaled(x, call.output.shape, factor))

    def _dense(self, name: str, x: Tracked, weight: Tensor, bias: Any) -> Tensor:
        """`weight` acts on the last axis of `x`."""
        shape = (*x.shape[:-1], len(weight))
        source = self.graph.read(x, weight.shape[1])
        size = self.graph.per_image(math.prod(shape))
        dense = Dense(name, [source], size, self.graph.weight(weight), **self._bias(bias, shape))
        return self.graph.numbered(dense).view(shape)

    def _product(self, call: Call) -> Tensor:
        names = _FACTORS[call.name]
        call.require(len(call.tracked(names)) == len(call.tracked()) == 1)
        left, right = (call[name] for name in names)
        if call.name == "linear":
            return self._dense("linear", call.only_input(), right.reshape(-1, right.shape[-1]), call["bias"])
        bias = None
        if call.name == "addmm":
            call.require(call["alpha"] == call["beta"] == 1)
            bias = call["self"].expand(call.output.shape)
        if call.name == "mv":
            right = right.map(lambda vector: vector[:, None]) if isinstance(right, Tracked) else right[:, None]
        matrix = right if isinstance(left, Tracked) else left
        if call.name == "bmm":
            call.require((matrix == matrix[0]).all())
            matrix = matrix[0]
        if isinstance(left, Tracked):
            return self._dense("linear", left, matrix.T, bias)
        return self._dense("linear", right.map(lambda tensor: tensor.mT), matrix, None if bias is None else bias.T).mT

    def _conv(self, call: Call, weight: Tensor, sliding: Sliding, groups: int, bias: Tensor | None) -> Tensor:
        source = self.graph.read(call.only_input(), groups * weight.shape[1] * math.prod(sliding.input_sides))
        constants = self._bias(bias, call.output.shape)
        weight = self.graph.weight(weight)
        if sliding.kernel == sliding.input_sides and (sliding.padding, sliding.dilation, groups) == ((0, 0), (1, 1), 1):
            return self.graph.numbered(Dense("conv", [source], self._size(call), weight.flatten(1), **constants))
        return self.graph.numbered(Conv("conv", [source], self._size(call), weight, sliding, groups, **constants))

    def _convolution(self, call: Call) -> Tensor:
        x = call.only_input()
        weight = call["weight"]
        if call["transposed"]:
            raise NotAvailable("no bound is known for a transposed convolution")
        call.require(len(x.shape) == weight.ndim and weight.ndim in (3, 4))
        bias = None if call["bias"] is None else call["bias"].view(-1, *[1] * (weight.ndim - 2))
        options = (weight.shape[2:], call["stride"], call["padding"], call["dilation"])
        pairs = [_pair(each) for each in (*options, x.shape[2:], call.output.shape[2:])]
        if weight.ndim == 3:  # A conv along one axis is one over an image of a single row.
            pairs = [(first, pair[1]) for first, pair in zip((1, 1, 0, 1, 1, 1), pairs, strict=True)]
            weight = weight[:, :, None]
        return self._conv(call, weight, Sliding(*pairs), call["groups"], bias)

    def _batch_norm(self, call: Call) -> Tensor:
        x = call.only_input()
        call.require(not call["training"] and call["running_var"] is not None)

        def by_channel(name: str, default: float = 0.0) -> Tensor:
            return self.graph.weight(default if call[name] is None else call[name]).view(-1, *[1] * (len(x.shape) - 2))

        epsilon = call.arguments.get("eps", call["epsilon"])
        factor = by_channel("weight", 1.0) / (by_channel("running_var") + epsilon).sqrt()
        shift = factor * by_channel("running_mean")
        bias = by_channel("bias")
        return self.graph.numbered(self._scaled(x, x.shape, factor, bias - shift, bias.abs() + shift.abs()))

    def _mixing(self, call: Call, source: Operation, function: Callable[[Tensor], Tensor], terms: int) -> Tensor:
        constants = self._bias(None, call.output.shape)
        return self.graph.numbered(Mixing(call.name, [source], self._size(call), function, terms, **constants))

    def _total(self, call: Call) -> Tensor:
        x, count = _with_axes_last(call.only_input(), call["dim"])
        reduce = torch.mean if call.name == "mean" else torch.sum
        return self._mixing(call, self.graph.read(x, count), lambda rows: reduce(rows.reshape(-1, count), 1), count)

    def _average_pool(self, call: Call) -> Tensor:
        x = call.only_input()
        sliding = _pooling_windows(call)
        call.require(call["divisor_override"] is None or call["divisor_override"] > 0)
        if call["ceil_mode"] or not (call["count_include_pad"] or sliding.padding == (0, 0)):
            return self._on_each_map(call, math.prod(sliding.kernel))
        channels = x.shape[-3]
        weight = torch.full((channels, 1, *sliding.kernel), 1 / (call["divisor_override"] or math.prod(sliding.kernel)))
        return self._conv(call, weight, sliding, channels, None)

    def _resampling(self, call: Call) -> Tensor:
        sides = zip(_sides(call.only_input().shape), _sides(call.output.shape), strict=True)
        return self._on_each_map(call, math.prod(2 * math.ceil(before / after) + 1 for before, after in sides))

    def _on_each_map(self, call: Call, terms: int) -> Tensor:
        x = call.only_input()
        call.require(call["out"] is None)
        function = call.function
        sides = _sides(x.shape)
        _, *options = call.arguments.values()
        source = self.graph.read(x, math.prod(sides))
        return self._mixing(call, source, lambda rows: function(rows.reshape(-1, 1, *sides), *options), terms)

    def _pooled(self, call: Call, x: Tracked, sliding: Sliding) -> Tensor:
        source = self.graph.read(x, math.prod(sliding.input_sides))
        pool = MaxPool("max-pool", [source], self._size(call), sliding, bool(call["ceil_mode"]), self.graph.device)
        return self.graph.numbered(pool)

    def _max_pool(self, call: Call) -> Tensor:
        x = call.only_input()
        if call.name != "adaptive_max_pool2d":
            return self._pooled(call, x, _pooling_windows(call))
        after = _sides(call.output.shape)
        rows, columns = map(_adaptive_windows, _sides(x.shape), after)
        x = x.map(lambda tensor: tensor[..., rows.flatten(), :][..., columns.flatten()])
        kernel = (rows.shape[1], columns.shape[1])
        return self._pooled(call, x, Sliding(kernel, kernel, (0, 0), (1, 1), _sides(x.shape), after))

    def _largest(self, call: Call) -> Tensor:
        x, count = _with_axes_last(call.only_input(), call["dim"])
        return self._pooled(call, x, Sliding((1, count), (1, count), (0, 0), (1, 1), (1, count), (1, 1)))

    def _extreme(self, call: Call) -> Tensor:
        """The maximum and the minimum of the same two tensors become one operation, whose constant is lower."""
        shape = call.output.shape
        operands = call.tracked(["self", "other"])
        call.require(operands)
        if len(operands) == 1:
            limit = self.graph.constant(call["other"] if call["self"] is operands[0] else call["self"], shape)
            limits = (limit, None) if call.name == "maximum" else (None, limit)
            return self.graph.numbered(clamp(self._broadcast(operands[0], shape), *limits))
        size = self._size(call)
        first, second = (each.map(lambda tensor: tensor.expand(shape).reshape(-1, 1, size)) for each in operands)
        pairs = Tracked(torch.cat([first.numbers, second.numbers], 1), torch.cat([first.data, second.data], 1))
        return self._sorted(pairs)[:, 0 if call.name == "maximum" else 1]

    def _sorted(self, pairs: Tracked) -> Tensor:
        for place, (earlier, result) in enumerate(self._half_sorted):
            if torch.equal(earlier, pairs.numbers) or torch.equal(earlier.flip(1), pairs.numbers):
                del self._half_sorted[place]
                return result
        source = self.graph.read(pairs)
        result = self.graph.numbered(SortedPairs("max-min", [source], source.size)).view(pairs.shape)
        if pairs.numbers.all():  # Constants have no numbers to tell them apart.
            self._half_sorted.append((pairs.numbers, result))
        return result

    def _softmax(self, call: Call) -> Tensor:
        x = call.only_input()
        call.require(x.shape[call["dim"]] == self._size(call) == math.prod(x.shape[call["dim"] :]))
        source = self.graph.read(x, self._size(call))
        return self.graph.numbered(Softmax(call.name.lstrip("_"), [source], source.size, call.name == "_log_softmax"))

    def _activation(self, call: Call) -> Tensor:
        x = call.only_input()
        shape = call.output.shape
        call.require(x.shape == shape)

        def flat(option: Any) -> Tensor | None:
            return None if option is None else self.graph.constant(option, shape)

        found = activation(call.name, self.graph.read(x), call.arguments, flat)
        if found is None:
            raise call.unknown()
        return self.graph.numbered(found)
