"""Goes through the recording of a model's pass, and builds the `Graph` of what that did with the image.

The pass takes the same path for every image as long as no value that depends on the image reaches Python, and a model
that lets one out is declined.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.graph import Graph, Tracked
from muonbench.certifiers.operations import Operation
from muonbench.certifiers.recording import Recording, Snapshot, Step
from muonbench.certifiers.translation import Call, Translation


class _Memory:
    """For each block of memory, the graph's number of each of its elements. So views and writes in place just work."""

    def __init__(self) -> None:
        self._blocks: dict[Any, tuple[Tensor, torch.dtype]] = {}

    def _numbers(self, snapshot: Snapshot) -> Tensor:
        """A view of the numbers of the tensor's block, which grows as needed."""
        tensor = snapshot.data
        if snapshot.block is None:
            raise NotAvailable(f"no bound is known for a tensor in {tensor.layout}")
        block, dtype = self._blocks.get(snapshot.block, (torch.zeros(0, dtype=torch.long), tensor.dtype))
        if dtype != tensor.dtype or tensor.is_neg():
            raise NotAvailable(f"no bound is known for a view in {tensor.dtype}")
        spans = (stride * (side - 1) for side, stride in zip(tensor.shape, snapshot.strides, strict=True))
        missing = snapshot.offset + sum(spans) + 1 - len(block)
        if missing > 0:
            block = torch.cat([block, block.new_zeros(missing)])
        self._blocks[snapshot.block] = block, dtype
        return block.as_strided(tensor.shape, snapshot.strides, snapshot.offset)

    def read(self, snapshot: Snapshot) -> Tracked | Tensor:
        """The plain tensor, if it does not depend on the image."""
        if snapshot.block in self._blocks and snapshot.data.numel() and self._numbers(snapshot).any():
            return Tracked(self._numbers(snapshot).clone(), snapshot.data)
        return snapshot.data

    def write(self, snapshot: Snapshot, numbers: Tensor) -> None:
        if snapshot.data.numel():
            self._numbers(snapshot).copy_(numbers.reshape(snapshot.data.shape) if numbers.ndim else numbers)


def _replay_step(step: Step, memory: _Memory, translation: Translation) -> None:
    arguments = tree_map_only(Snapshot, memory.read, step.arguments)
    tags = step.function.tags if step.function else ()
    is_random = torch.Tag.nondeterministic_seeded in tags
    if not (is_random or any(isinstance(leaf, Tracked) for leaf in tree_leaves(arguments))):
        return
    if not step.outputs:
        name = "item" if step.name == "_local_scalar_dense" else step.name
        raise NotAvailable(
            f"the model cannot be traced, as it takes values out of torch that depend on the image ({name})"
        )
    if step.function.namespace != "aten":  # It may be written in Python, and keep what it sees.
        raise NotAvailable(f"no bound is known for {step.function}")
    try:
        numbers = translation.numbers(Call(step.name, step.function, arguments, step.outputs[0].data))
    except NotAvailable as reason:
        if torch.Tag.dynamic_output_shape in tags:  # Python can read a shape.
            raise
        numbers = translation.graph.unknown(str(reason))
    for other in step.outputs[1:]:
        memory.write(other, translation.graph.unknown(f"no bound is known for the other outputs of {step.name}"))
    memory.write(step.outputs[0], numbers)


def replay(recording: Recording) -> tuple[Graph, Operation]:
    """The graph, and the operation in it that gives the model's output."""
    images = recording.images.data
    graph = Graph(len(images), images.device)
    translation = Translation(graph)
    memory = _Memory()
    memory.write(recording.images, graph.numbered(Operation("image", [], images[0].numel())))
    for step in recording.steps:
        _replay_step(step, memory, translation)
    output = memory.read(recording.output)
    if not isinstance(output, Tracked):
        raise NotAvailable("the model's logits do not depend on the image")
    return graph, graph.read(output)
