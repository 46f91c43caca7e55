"""What every certifier is."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from muonbench.threats.l1 import L1
from muonbench.threats.l2 import L2
from muonbench.threats.linf import Linf
from muonbench.threats.norm import Norm


class NotAvailable(Exception):
    """A certifier has no bound for this model. The message says why."""


def treats_pixels_alike(norm: Norm) -> bool:
    """Such a norm can measure a part of an image without knowing its place. A plug-in's norm may not be one."""
    return type(norm) in (L1, L2, Linf)


class Scope(NamedTuple):
    """What a proof may leave out, if the question is narrower than any change and any mistake."""

    mask: Tensor | None = None
    """(images, pixels): True where a flat image may change."""
    rivals: Tensor | None = None
    """(images, classes): those that the label must stay ahead of."""

    def part(self, rows: slice) -> "Scope":
        return Scope(*(None if each is None else each[rows] for each in self))


WHOLE = Scope()


class Certifier(ABC):
    """Subclass it, define `certify`, and register it with `register_certifier`."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        """`model` is in eval mode, and `images` are a few of those to come. Raise `NotAvailable` to decline."""
        self.model = model

    @abstractmethod
    def certify(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> Tensor:
        """One bool for each image: True only if the model gives its label everywhere in ball ∩ box.

        It may still raise `NotAvailable`, which also withdraws all that it has proved.
        """

    def certify_within(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope) -> Tensor:
        """Under --mask or --errors. A proof for the whole ball holds there too, so overriding this only proves more."""
        return self.certify(images, labels, norm, radius)
