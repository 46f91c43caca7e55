"""The graph of a twin: an ONNX graph in float32, without its rounding and without its last softmax or sigmoid.

A tensor that the file holds as integers holds the real numbers that they stand for here. A quantiser keeps only its
clipping, since quantising tools drop a ReLU wherever the next quantiser's range begins at 0.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from muonbench.models.onnx.files import onnx_library, tensors_in
from muonbench.models.onnx.ports import Ports

_KEEPS_THE_ORDER = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "QuantizeLinear", "DequantizeLinear"}
ACTIVATIONS = ("Softmax", "Sigmoid")
_QUANTISED_OPERANDS = {
    "QLinearConv": 2,
    "QLinearMatMul": 2,
    "QLinearAdd": 2,
    "QLinearMul": 2,
    "QLinearSigmoid": 1,
    "QLinearSoftmax": 1,
    "QLinearLeakyRelu": 1,
    "QLinearAveragePool": 1,
    "QLinearGlobalAveragePool": 1,
}
"""Each operand is followed by its scale and its zero point. Then come those of the result, and then any bias."""


class Folded(NamedTuple):
    model: Any
    activation: str | None
    """The one of `ACTIVATIONS` that was taken off its end."""
    rounds: bool
    """Whether the file computes more coarsely than float32, so that the two differ."""


def _along(values: np.ndarray, axis: int, dimensions: int) -> np.ndarray:
    """A scale or a zero point, of a whole tensor or of each slice along `axis`, in a shape that broadcasts."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if each == axis % dimensions else 1 for each in range(dimensions)])


def _plain_name(node: Any) -> str:
    return "Gemm" if node.op_type == "QGemm" else node.op_type.removeprefix("QLinear")


class _Folding:
    def __init__(self, model: Any, ports: Ports) -> None:
        self.onnx = onnx_library("onnx")
        self.model = model
        self.ports = ports
        self.constants = {tensor.name: self.onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.nodes: list[Any] = []
        self.quantised: set[str] = set()
        """The tensors that are integers in the file, and real numbers here."""
        self.names = (f"muonbench_{number}" for number in count())
        half = self.onnx.TensorProto.FLOAT16
        self.rounds = ports.takes_integers or any(tensor.data_type == half for tensor in tensors_in(model))
        self.activation: str | None = None
        self.tail = set(self._tail())

    def _tail(self) -> Iterator[str]:
        """The tensors from the output backwards that put the classes in its order. None of them is clipped."""
        producers = {name: node for node in self.model.graph.node for name in node.output}
        name = self.ports.output
        while node := producers.get(name):
            yield name
            if _plain_name(node) in ACTIVATIONS and not self.activation:
                self.activation = _plain_name(node)
            elif node.op_type not in _KEEPS_THE_ORDER:
                return
            name = node.input[0]

    def _options(self, node: Any) -> dict[str, Any]:
        return {each.name: self.onnx.helper.get_attribute_value(each) for each in node.attribute}

    def _constant(self, values: Any, dtype: type = np.float32) -> str:
        name = next(self.names)
        self.constants[name] = np.asarray(values, dtype)
        return name

    def _add(self, operation: str, inputs: Sequence[str], output: str = "", **options: Any) -> str:
        node = self.onnx.helper.make_node(operation, inputs, [output or next(self.names)], **options)
        if all(name in self.constants for name in inputs):
            self._compute(node)
        else:
            self.nodes.append(node)
        return node.output[0]

    def _zero(self, name: str) -> np.ndarray:
        return self.constants[name] if name else np.zeros((), np.uint8)

    def _real(self, name: str, scale: str, zero: str, axis: int = 0) -> str:
        """The real numbers that a tensor of integers stands for."""
        if name in self.quantised:
            return name
        scales = self.constants[scale].astype(np.float32) if scale else np.ones((), np.float32)
        zeros = self._zero(zero).astype(np.float32)
        if name not in self.constants:
            return self._add("Mul", [self._add("Sub", [name, self._constant(zeros)]), self._constant(scales)])
        values = self.constants[name].astype(np.float32)
        return self._constant((values - _along(zeros, axis, values.ndim)) * _along(scales, axis, values.ndim))

    def _operands(self, names: Sequence[str], axis: int = 0) -> list[str]:
        """Each operand in `names` is followed by its scale and its zero point."""
        triples = zip(names[::3], names[1::3], names[2::3], strict=True)
        return [self._real(name, scale, zero, axis) for name, scale, zero in triples]

    def _alias(self, name: str, output: str) -> None:
        if name in self.constants:
            self.constants[output] = self.constants[name]
        else:
            self._add("Identity", [name], output)

    def _clip(self, name: str, scale: str, zero: str, output: str) -> None:
        self.quantised.add(output)
        if name in self.constants or output in self.tail:
            self._alias(name, output)
            return
        limits = np.iinfo(self._zero(zero).dtype)
        lowest, highest = (np.array([limits.min, limits.max]) - self._zero(zero).item()) * self.constants[scale].item()
        # The search can soften a ReLU, and not a Max.
        raised = self._add("Max", [name, self._constant(lowest)]) if lowest else self._add("Relu", [name])
        self._add("Min", [raised, self._constant(highest)], output)

    def _apply(self, node: Any, operands: Sequence[str]) -> str:
        """The float operation that a quantised node stands for."""
        operation = _plain_name(node)
        options = {name: value for name, value in self._options(node).items() if name != "opset"}
        if operation in ACTIVATIONS and node.output[0] in self.tail:
            return operands[0]
        if options.pop("channels_last", 0):
            pooled = self._add(operation, [self._add("Transpose", operands, perm=[0, 3, 1, 2])], **options)
            return self._add("Transpose", [pooled], perm=[0, 2, 3, 1])
        return self._add(operation, operands, **options)

    def _bias(self, name: str, scales: Sequence[str], factor: float = 1.0) -> list[str]:
        if not name:
            return []
        return [self._constant(self.constants[name] * self.constants[scales[0]] * self.constants[scales[1]] * factor)]

    def _quantised_operation(self, node: Any, inputs: list[str]) -> None:
        end = 3 * _QUANTISED_OPERANDS[node.op_type]
        axis = 0 if node.op_type == "QLinearConv" else -1
        operands = self._operands(inputs[:end], axis)
        operands += self._bias(inputs[end + 2], inputs[1:end:3])
        self._clip(self._apply(node, operands), inputs[end], inputs[end + 1], node.output[0])

    def _quantised_gemm(self, node: Any, inputs: list[str]) -> None:
        options = self._options(node)
        weights = self._real(inputs[3], inputs[4], inputs[5], axis=0 if options.get("transB") else 1)
        bias = self._bias(inputs[6], [inputs[1], inputs[4]], options.get("alpha", 1.0))
        result = self._apply(node, [self._real(inputs[0], inputs[1], inputs[2]), weights, *bias])
        if inputs[7]:
            self._clip(result, inputs[7], inputs[8], node.output[0])
        else:
            self._alias(result, node.output[0])

    def _dynamic_quantiser(self, node: Any) -> None:
        """It chooses a range that holds its whole input, so without its rounding it changes nothing."""
        values, scale, zero = node.output
        self._alias(node.input[0], values)
        self.constants[scale] = np.ones((), np.float32)
        self.constants[zero] = np.zeros((), np.uint8)
        self.quantised.add(values)

    def _fold_quantised(self, node: Any) -> bool:
        """Whether the node is a quantised one, which has now been replaced."""
        inputs = [*node.input, *[""] * 9]
        output = node.output[0]
        match node.op_type:
            case "QuantizeLinear":
                self._clip(inputs[0], inputs[1], inputs[2], output)
            case "DequantizeLinear":
                self._alias(self._real(inputs[0], inputs[1], inputs[2], self._options(node).get("axis", 1)), output)
            case "DynamicQuantizeLinear":
                self._dynamic_quantiser(node)
            case "ConvInteger" | "MatMulInteger":
                axis = 0 if node.op_type == "ConvInteger" else -1
                operands = [self._real(inputs[place], "", inputs[place + 2], axis) for place in (0, 1)]
                self._add(node.op_type.removesuffix("Integer"), operands, output, **self._options(node))
            case "QGemm":
                self._quantised_gemm(node, inputs)
            case "QLinearConcat":
                parts = self._operands(node.input[2:])
                self._clip(self._apply(node, parts), inputs[0], inputs[1], output)
            case operation if operation in _QUANTISED_OPERANDS:
                self._quantised_operation(node, inputs)
            case _:
                return False
        return True

    def _compute(self, node: Any) -> None:
        """The converter takes a layer's weights only if they are constants, and not results of other nodes."""
        helper = self.onnx.helper
        given = {name: self.constants[name] for name in node.input}
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in each] for each in (given, node.output)
        )
        # Only a whole model is evaluated by the rules of its own operator set.
        model = helper.make_model(
            helper.make_graph([node], "part", inputs, outputs), opset_imports=self.model.opset_import
        )
        results = onnx_library("onnx.reference").ReferenceEvaluator(model).run(None, given)
        self.constants.update(zip(node.output, map(np.asarray, results), strict=True))

    def _fold_plain(self, node: Any) -> None:
        options = self._options(node)
        output = node.output[0]
        kinds = self.onnx.TensorProto
        if node.op_type == "Constant" and "value" in options:
            self.constants[output] = self.onnx.numpy_helper.to_array(options["value"])
        elif node.op_type == "Identity" or (node.op_type in ACTIVATIONS and output in self.tail):
            self._alias(node.input[0], output)
        elif node.input and all(name in self.constants for name in node.input):
            self._compute(node)
        elif node.op_type == "BatchNormalization" and not options.pop("training_mode", 0):
            self._add(node.op_type, node.input, output, **options)  # The converter stops at that option.
        elif node.op_type == "Cast" and options["to"] in (kinds.FLOAT16, kinds.DOUBLE):
            self._add("Cast", node.input, output, to=kinds.FLOAT)
        else:
            self.nodes.append(node)
        if node.op_type not in ("Shape", "Size", "Cast") and self.quantised.intersection(node.input):
            self.quantised.update(node.output)

    def _free_the_batch(self) -> None:
        """A graph for one batch size has that number in its reshapes. There, 0 stands for the input's own size."""
        for place, node in enumerate(self.nodes):
            if node.op_type != "Reshape" or node.input[0] in self.constants:
                continue
            shape = self.constants.get(node.input[-1], np.zeros(0)).tolist()
            if shape[:1] == [self.ports.batch]:
                inputs = [node.input[0], self._constant([0, *shape[1:]], np.int64)]
                self.nodes[place] = self.onnx.helper.make_node("Reshape", inputs, node.output)

    def folded(self, any_batch: bool) -> Folded:
        for node in self.model.graph.node:
            if self._fold_quantised(node):
                self.rounds = True
            else:
                self._fold_plain(node)
        if any_batch:
            self._free_the_batch()
        helper = self.onnx.helper
        has_inner_graphs = any(each.HasField("g") for node in self.nodes for each in node.attribute)
        used = {name for node in self.nodes for name in node.input}
        weights = [
            self.onnx.numpy_helper.from_array(values.astype(np.float32) if values.dtype.kind == "f" else values, name)
            for name, values in self.constants.items()
            if name in used or has_inner_graphs
        ]
        images, scores = (helper.make_empty_tensor_value_info(name) for name in (self.ports.input, self.ports.output))
        graph = helper.make_graph(self.nodes, "twin", [images], [scores], weights)
        return Folded(helper.make_model(graph, opset_imports=self.model.opset_import), self.activation, self.rounds)


def fold(model: Any, ports: Ports, any_batch: bool) -> Folded:
    """With `any_batch`, a graph for one batch size is rewritten for all. Only running it shows whether that worked."""
    if model.functions:
        model = onnx_library("onnx.inliner").inline_local_functions(model)
    return _Folding(model, ports).folded(any_batch)
