"""Pre-activation residual networks (He et al., arXiv:1603.05027) and their wide form (arXiv:1605.07146)."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from muonbench.errors import MuonbenchError, unknown
from muonbench.plugins import register_architecture

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "softplus": nn.Softplus,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.activation = activation()
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False)) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.activation(self.bn1(x))
        residual = self.conv2(self.activation(self.bn2(self.conv1(active))))
        return residual + (x if self.shortcut is None else self.shortcut(active))


def _network(classes: int, channels: int, stem: int, widths: list[int], blocks: int, activation: str) -> nn.Module:
    if activation not in _ACTIVATIONS:
        raise unknown("activation", activation, _ACTIVATIONS)
    make = _ACTIVATIONS[activation]
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv1=nn.Conv2d(channels, stem, 3, 1, 1, bias=False))
    for stage, (inputs, width) in enumerate(zip([stem, *widths], widths, strict=False), 1):
        first = Block(inputs, width, 1 if stage == 1 else 2, make)
        layers[f"layer{stage}"] = nn.Sequential(first, *(Block(width, width, 1, make) for _ in range(blocks - 1)))
    layers.update(bn=nn.BatchNorm2d(widths[-1]), activation=make(), pool=nn.AdaptiveAvgPool2d(1))
    layers.update(flatten=nn.Flatten(), linear=nn.Linear(widths[-1], classes))
    return nn.Sequential(layers)


@register_architecture("preact-resnet18")
def preact_resnet18(classes: int, shape: tuple[int, int, int], activation: str = "relu") -> nn.Module:
    """PreActResNet-18 for small images."""
    return _network(classes, shape[0], 64, [64, 128, 256, 512], 2, activation)


@register_architecture("wrn-D-K", pattern=r"wrn-(?P<depth>\d{1,3})-(?P<widen>\d{1,2})")
def wide_resnet(
    classes: int, shape: tuple[int, int, int], depth: str, widen: str, activation: str = "relu"
) -> nn.Module:
    """A WideResNet of depth D and widening factor K, such as wrn-34-10."""
    blocks, remainder = divmod(int(depth) - 4, 6)
    if remainder or blocks < 1 or int(widen) < 1:
        raise MuonbenchError(f"wrn-{depth}-{widen}: the depth must be 10, 16, 22, 28, 34, ... and the width at least 1")
    return _network(classes, shape[0], 16, [width * int(widen) for width in (16, 32, 64)], blocks, activation)
