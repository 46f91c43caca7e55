"""Published networks, and the images that go with them.

Their weights are not part of this project: docs/contributing.md names their sources and says where they go.
"""

from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.measure import TEST_DATA
from muonbench import load_model
from muonbench.data.catalog import conventions, open_split
from muonbench.formats.manifest import MANIFEST, Manifest
from muonbench.models.classifier import Classifier


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Sequential(*([nn.Conv2d(inputs, outputs, 1, stride)] if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


def _resnet(stem: int, widths: list[int]) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv1=nn.Conv2d(3, stem, 3, 2, 1), relu1=nn.ReLU())
    for stage, (inputs, width) in enumerate(zip([stem, *widths], widths, strict=False), 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(inputs, width, 2), Block(width, width, 1))
    features = widths[-1] * (16 >> len(widths)) ** 2
    layers.update(flatten=nn.Flatten(), linear1=nn.Linear(features, 100), relu2=nn.ReLU(), linear2=nn.Linear(100, 10))
    return nn.Sequential(layers)


def cifar10_resnet2b() -> nn.Module:
    return _resnet(8, [16])


def cifar10_resnet4b() -> nn.Module:
    return _resnet(16, [32, 32])


def _two_convs(channels: int, side: int) -> nn.Module:
    convs = [nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10))


def mnist_fgsm() -> nn.Module:
    return _two_convs(1, 28)


def cifar10_mmr() -> nn.Module:
    return _two_convs(3, 32)


def mnist_trades() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def mnist_madry_tiny() -> nn.Module:
    convs = [nn.Conv2d(1, 4, 5, 2, 2), nn.ReLU(), nn.Conv2d(4, 8, 5, 2, 2), nn.ReLU()]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(392, 128), nn.ReLU(), nn.Linear(128, 10))


def cifar10_marabou() -> nn.Module:
    convs = [nn.Conv2d(3, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU()]
    head = [nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*convs, nn.Flatten(), *head)


class PaddedBlock(nn.Module):
    """Where it widens, its shortcut takes every second pixel and appends channels of zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.added_channels = outputs - inputs
        first = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.body = nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = nn.functional.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added_channels))
        return (self.body(x) + shortcut).relu()


def cifar10_resnet20() -> nn.Module:
    stem = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [PaddedBlock(*widths) for widths in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


_MNIST = str(TEST_DATA / "data" / "mnist-test-1000.npz")
PUBLISHED = {
    "cifar10_resnet2b": (cifar10_resnet2b, "cifar10"),
    "cifar10_resnet4b": (cifar10_resnet4b, "cifar10"),
    "cifar10_resnet20": (cifar10_resnet20, "cifar10"),
    "cifar10_marabou": (cifar10_marabou, "cifar10"),
    "mnist_madry_tiny": (mnist_madry_tiny, _MNIST),
    "cifar10_mmr": (cifar10_mmr, "cifar10"),
    "fashion_mmr": (mnist_fgsm, "fashion-mini"),
    "fashion_wong_kolter": (mnist_fgsm, "fashion-mini"),
    "mnist_fgsm": (mnist_fgsm, _MNIST),
    "mnist_trades": (mnist_trades, _MNIST),
}
"""By name: the function that builds the layers, and the data set."""
_NORMALISED = ("cifar10_resnet2b", "cifar10_resnet4b")


def load(name: str) -> nn.Module:
    """A published network by name, or else the model folder at `name`: [0,1] images in, logits out."""
    if name not in PUBLISHED:
        return load_model(name)
    network = PUBLISHED[name][0]()
    network.load_state_dict(load_file(TEST_DATA / "models" / f"{name}.safetensors"))
    cifar = conventions("cifar10").preprocessing
    return (Classifier(network, cifar) if cifar and name in _NORMALISED else network).eval()


def images(model: str, count: int, split: str = "test") -> tuple[Tensor, Tensor]:
    """The first `count` images of the data set that `model` takes."""
    dataset = PUBLISHED[model][1] if model in PUBLISHED else Manifest.load(Path(model, MANIFEST)).dataset
    source = open_split(dataset, TEST_DATA / "data", split)
    return source.images.take(torch.arange(count)), source.images.labels[:count]
