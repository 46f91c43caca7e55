"""What is known about each sample under one threat: a table with a row for each sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor


def _column(initial: bool | int | float, merge: Callable[[Tensor, Tensor], Tensor] = torch.logical_or) -> Any:
    """`initial` is the value before any attack, and `merge` combines what two attacks found."""
    return field(metadata={"initial": initial, "merge": merge})


@dataclass
class Ledger:
    """A new column is one line here: slicing, merging and storage follow from its declaration."""

    fooled: Tensor = _column(False)
    """The verifier has accepted a counterexample."""
    errored: Tensor = _column(False)
    """An attack crashed or proposed a NaN, or the model gave one."""
    certified: Tensor = _column(False)
    """A certifier has proved that there is no counterexample."""
    tried: Tensor = _column(False)
    """An attack has proposed points for the sample's block."""
    no_gradient: Tensor = _column(False)
    """A gradient was zero or not finite."""
    lowest_margin: Tensor = _column(torch.inf, torch.minimum)
    """The smallest lead of the true class's logit over the others that was seen inside the ball, in fp32."""
    clean_margin: Tensor = _column(torch.inf, torch.minimum)
    """The margin at the image itself, where an attack has asked for it."""
    unforeseen: Tensor = _column(False)
    """The race broke the sample, though its first steps had left it far from falling."""
    distance: Tensor = _column(torch.inf, torch.minimum)
    """From the image to its nearest verified counterexample."""
    predicted: Tensor = _column(-1, lambda old, new: torch.where(new < 0, old, new))
    """The class that the model gave that counterexample, or −1."""

    @classmethod
    def blank(cls, samples: int, device: torch.device | None = None) -> Self:
        return cls(*(torch.full((samples,), each.metadata["initial"], device=device) for each in fields(cls)))

    def __getitem__(self, ids: Tensor) -> Self:
        return type(self)(**{name: column[ids] for name, column in vars(self).items()})

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: column.to(device) for name, column in vars(self).items()})

    def only(self, *names: str) -> Self:
        """A copy in which every other column is blank."""
        blank = vars(self.blank(len(self.fooled), self.fooled.device))
        return type(self)(**blank | {name: getattr(self, name).clone() for name in names})

    def merge(self, ids: Tensor, found: "Ledger") -> None:
        """Add `found`, which has a row for each of `ids`."""
        has_nearer = (self.distance[ids] <= found.distance) & (self.predicted[ids] >= 0)
        found = replace(found, predicted=found.predicted.masked_fill(has_nearer, -1))
        for each in fields(self):
            column = getattr(self, each.name)
            column[ids] = each.metadata["merge"](column[ids], getattr(found, each.name))

    def state_dict(self) -> dict[str, Tensor]:
        return dict(vars(self))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        return cls(**state)
