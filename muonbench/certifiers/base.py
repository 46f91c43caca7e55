"""What every certifier is."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from muonbench.threats.norm import Norm


class NotAvailable(Exception):
    """A certifier has no bound for this model. The message says why."""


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
