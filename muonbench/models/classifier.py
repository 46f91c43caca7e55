"""A network behind its input normalisation, so that attacks see pixels in [0,1]."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, located
from muonbench.formats.manifest import Manifest, Preprocessing
from muonbench.models.adapter import Adapter, adapt, materialise
from muonbench.models.exported import with_graphs_on
from muonbench.models.modes import note_frozen_layers
from muonbench.plugins import ARCHITECTURES, resolve_options
from muonbench.runtime.device import first_float
from muonbench.runtime.randomness import forked


class Normalize(nn.Module):
    """The steps from pixels in [0,1] to the network's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.bgr = preprocessing.bgr
        self.size = preprocessing.network_size
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.bgr:
            x = x.flip(1)
        if self.size:
            x = F.interpolate(x, self.size, mode="bilinear")
        return (x - self.mean) / self.std


class Classifier(Adapter):
    folder: Path | None = None
    """With `loaded_sha256`: where `open_model` found it, and the hash of its tensors then."""
    loaded_sha256 = ""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, manifest: Manifest | None = None) -> None:
        """Puts `network` in eval mode, and runs it on a grey image to learn how to call it."""
        super().__init__(network)
        self.manifest = manifest
        self.preprocessing = preprocessing
        weight = first_float(network)
        self.normalize = Normalize(preprocessing).to(None if weight is None else weight.device)
        grey = self.normalize(self.normalize.mean.new_full((1, *preprocessing.shape), 0.5))
        with forked(grey.device, "adapt"):
            adapter, self.classes = adapt(self.eval().network, grey)
        self.convention = adapter.convention
        self.pixels = grey.numel()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.normalize(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `cpu`, which must move an exported network's graph too."""
        if (device := fn(self.normalize.mean).device) != self.normalize.mean.device:
            self.network = with_graphs_on(self.network, device)
        return super()._apply(fn, recurse)


def architecture_options(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    builder, from_name = ARCHITECTURES.get(name)
    return resolve_options(builder, given, name, supplied=("classes", "shape", *from_name))


def build_network(name: str, options: Mapping[str, Any], classes: int, shape: tuple[int, int, int]) -> nn.Module:
    builder, from_name = ARCHITECTURES.get(name)
    try:
        network = builder(classes=classes, shape=shape, **from_name, **architecture_options(name, options))
        note_frozen_layers(network)
        materialise(network, shape)
        return network
    except MuonbenchError:
        raise
    except Exception as error:  # A plug-in may raise anything.
        raise MuonbenchError(f"cannot build {name} for images of shape {shape}: {located(error)}") from error
