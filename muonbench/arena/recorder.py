"""Records, during one forward pass, the inner values that look like class scores and those that a choice is made on."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from muonbench.arena.operations import OperationMode, arguments_of, name_of

SCORES = "scores"
_MOST_GROUPS = 8
"""A value with more groups for one image belongs to an ordinary layer, such as an activation or attention."""
_BATCH = -1
_CHOICES = {"argmax", "argmin", "max", "min", "topk", "sort", "_softmax", "_log_softmax"}
_COMPARISONS = {"gt", "ge", "lt", "le"}
_THRESHOLDS = {"sign", "sgn", "heaviside", "sigmoid", "tanh"}


class Place(NamedTuple):
    """Where in a forward pass a value is found."""

    operation: str
    """The name of the operation that chooses on it, or `SCORES`."""
    shape: tuple[int, ...]
    """With −1 for the batch."""
    occurrence: int


class Recorder(OperationMode):
    """Collects the inner values of the passes that run inside it.

    Each value has the shape (batch, groups, options) and keeps its graph. Scores have the classes as their options.
    For a choice, the highest option is the one taken. A value for only a part of the batch is not recorded.
    """

    def __init__(self, batch: int, class_counts: Collection[int], wanted: Collection[Place] | None = None) -> None:
        super().__init__()
        self.values: dict[Place, Tensor] = {}
        self._batch = batch
        self._class_counts = class_counts
        self._shapes = None if wanted is None else {(place.operation, place.shape) for place in wanted}
        self._occurrences: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._seen: dict[tuple[int, int], Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if tracked := [each for each in args if isinstance(each, Tensor) and each.requires_grad]:
            with enable_reentrant_dispatch(), torch.enable_grad():
                for tensor in tracked:
                    self._record_scores(tensor)
                self._record_choice(func, args, kwargs)
        return func(*args, **kwargs)

    def _batch_axes(self, operation: str, tensor: Tensor) -> Iterator[tuple[int, tuple[int, ...]]]:
        for axis, size in enumerate(tensor.shape):
            shape = (*tensor.shape[:axis], _BATCH, *tensor.shape[axis + 1 :])
            if size == self._batch and (self._shapes is None or (operation, shape) in self._shapes):
                yield axis, shape

    def _record(self, operation: str, tensor: Tensor, option_axes: list[int]) -> None:
        """Along the first of `option_axes` that is not the batch's."""
        for batch_axis, shape in self._batch_axes(operation, tensor):
            axis = next((each for each in option_axes if each != batch_axis), None)
            if axis is not None and 0 < tensor.numel() <= _MOST_GROUPS * self._batch * tensor.shape[axis]:
                place = Place(operation, shape, self._occurrences[operation, shape])
                self._occurrences[operation, shape] += 1
                arranged = tensor.movedim((batch_axis, axis), (0, -1)).reshape(self._batch, -1, tensor.shape[axis])
                self.values[place] = arranged.float().clone()  # The model may go on to change it in place.
                return

    def _record_scores(self, tensor: Tensor) -> None:
        axes = [axis for axis in reversed(range(tensor.ndim)) if tensor.shape[axis] in self._class_counts]
        if axes and not tensor.is_leaf and (id(tensor), tensor._version) not in self._seen:
            self._seen[id(tensor), tensor._version] = tensor
            self._record(SCORES, tensor, axes)

    def _record_choice(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = name_of(func)
        tensor = args[0]
        if name in _CHOICES and tensor.ndim:
            arguments = arguments_of(func, args, kwargs)
            takes_lowest = name in ("argmin", "min") or arguments.get("largest") is False
            if arguments.get("dim") is not None and tensor.shape[arguments["dim"]] > 1:
                self._record(name, -tensor if takes_lowest else tensor, [arguments["dim"] % tensor.ndim])
        elif name in _COMPARISONS | _THRESHOLDS and tensor.numel() <= _MOST_GROUPS * self._batch:
            excess = torch.atleast_1d(tensor.float() - args[1] if name in _COMPARISONS else tensor)
            self._record(name, torch.stack([excess, -excess], -1), [excess.ndim])
