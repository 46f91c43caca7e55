"""What every certifier is."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from muonbench.errors import MuonbenchError, located
from muonbench.plugins import CERTIFIERS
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
        """One bool for each image: True only if the model gives its label everywhere in ball ∩ box."""


def available_certifiers(model: nn.Module, images: Tensor) -> tuple[dict[str, Certifier], dict[str, str]]:
    """By name: those that take this model, and the reasons of those that decline it."""
    willing, reasons = {}, {}
    # Cheap before costly, as an image that one has proved goes to no other.
    for name in sorted(CERTIFIERS.names(), key=lambda name: name != "lipschitz"):
        try:
            willing[name] = CERTIFIERS.get(name)[0](model, images)
        except NotAvailable as reason:
            reasons[name] = str(reason)
        except MuonbenchError:
            raise
        except Exception as error:  # A plug-in may raise anything.
            raise MuonbenchError(f"the certifier {name} failed: {located(error)}") from error
    return willing, reasons
