import math

from torch import Tensor, nn

from muonbench.errors import MuonbenchError
from muonbench.plugins import register_architecture

_LOGIT_SCALE = 0.25


def _conv(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Halves the image, and then adds one residual conv."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce, self.residual = _conv(inputs, outputs, 2), _conv(outputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return x + self.residual(x)


class SmallResNet(nn.Module):
    def __init__(self, classes: int, shape: tuple[int, int, int], widths: list[int]) -> None:
        super().__init__()
        channels, sides = shape[0], [math.ceil(side / 8) for side in shape[1:]]
        window = (math.ceil(sides[0] / 2), math.ceil(sides[1] / 2))
        cells = min(2, sides[0]) * min(2, sides[1])
        self.stages = nn.Sequential(*map(Stage, [channels, *widths], widths))
        self.pool, self.head = nn.AvgPool2d(window, ceil_mode=True), nn.Linear(cells * widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        # Flattened in the order in which the convs store their channels. In the other, the gradient comes back in the
        # wrong layout, which slows BatchNorm and SiLU on a CPU.
        return self.head(_LOGIT_SCALE * self.pool(self.stages(x)).permute(0, 2, 3, 1).flatten(1))


@register_architecture("small-resnet")
def small_resnet(classes: int, shape: tuple[int, int, int], width: int = 128) -> nn.Module:
    """Three residual stages of 3/8, 1 and 2 times `width` channels: 33 million multiply-adds on a CIFAR image."""
    if not (isinstance(width, int) and width >= 3):
        raise MuonbenchError(f"the width of small-resnet must be a whole number of at least 3, not {width}")
    return SmallResNet(classes, shape, [3 * width // 8, width, 2 * width])
