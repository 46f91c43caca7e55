"""The one loop of every iterative attack. A step rule says where to look next, and a driver does the looking.

A rule maps a state to a state. Every tensor of a state is batch-first, and no rule reads a value back to the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.losses import Loss

State = TypeVar("State", bound=tuple[Tensor, ...])
"""A named tuple of tensors, among them `point`."""


class Best(NamedTuple):
    """For each row, the highest loss that a search found inside the ball, and where."""

    loss: Tensor
    point: Tensor


class StepRule(ABC, Generic[State]):
    """The model is looked at `steps` + 1 times: at the start, which is step 0, and after each move."""

    steps: int

    @abstractmethod
    def move(self, state: State, step: int) -> State:
        """Go to the next point."""

    @abstractmethod
    def accept(self, state: State, step: int, loss: Tensor, gradient: Tensor) -> State:
        """Take in what the look found. `gradient` is empty unless the rule wanted it."""

    def query(self, state: Any, step: int) -> Tensor:
        """Where to look. With several points for each row, those of one row are adjacent."""
        return state.point

    def wants_gradient(self, step: int) -> bool:
        return step < self.steps

    def is_inside(self, step: int) -> bool:
        """Whether the points of this step lie in the ball, and so are proposals."""
        return True

    def smoothing(self, step: int) -> Context | None:
        """One of `backward_passes`, to take this step's gradient in."""
        return None


def select(state: State, keep: Tensor) -> State:
    return type(state)(*(tensor[keep] for tensor in state))  # type: ignore[arg-type]


def joined(states: list[State]) -> State:
    return type(states[0])(*map(torch.cat, zip(*states, strict=True)))  # type: ignore[arg-type]


def choose(flag: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Exact for finite values, and on a CPU three times as fast as `where` over whole images."""
    return torch.lerp(old, new, flag.to(old.dtype))


def ascend_at_fixed_shape(
    rule: StepRule[State], state: State, look: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> State:
    """Every row takes every step, so that the whole can be captured as a CUDA graph. `look` takes points and a step."""
    for step in range(rule.steps + 1):
        state = rule.move(state, step) if step else state
        state = rule.accept(state, step, *look(rule.query(state, step), step))
    return state


def ascend(
    arena: Arena, rule: StepRule[State], state: State, rows: Tensor, loss: Loss, targets: Tensor, shrink: bool = True
) -> State:
    """The last state of each of `rows`. A sample leaves the batch as soon as it is fooled, unless `shrink` is False.

    `targets` has the class that the loss aims at for each row; an untargeted loss ignores it. A step in which nothing
    falls waits for the device once, in `arena.look`.
    """
    shrink = shrink and arena.own_radii is None  # Else the rule holds a radius for each row.
    live, known_falls = torch.arange(len(rows), device=rows.device), -1
    places: list[Tensor] = []
    ended: list[State] = []
    for step in range(rule.steps + 1):
        if step and shrink and arena.falls != known_falls:
            known_falls, fooled = arena.falls, arena.fooled[rows]
            if len(gone := fooled.nonzero()[:, 0]) == len(rows):
                break
            if len(gone):
                places.append(live[gone])
                ended.append(select(state, gone))
                kept = (~fooled).nonzero()[:, 0]
                state, live, rows, targets = select(state, kept), live[kept], rows[kept], targets[kept]
        state = rule.move(state, step) if step else state
        points, smoothing = rule.query(state, step), rule.smoothing(step)
        tries = len(points) // len(rows)
        own, aims = (rows, targets) if tries == 1 else (each.repeat_interleave(tries) for each in (rows, targets))
        with arena.model.within(smoothing) if smoothing else nullcontext():
            seen = arena.look(own, points, loss, aims, rule.wants_gradient(step), rule.is_inside(step))
        state = rule.accept(state, step, *seen)
    return select(joined([*ended, state]), torch.cat([*places, live]).argsort()) if ended else state
