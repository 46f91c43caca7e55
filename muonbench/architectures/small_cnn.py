from torch import nn

from muonbench.plugins import register_architecture


@register_architecture("small-cnn")
def small_cnn(classes: int, shape: tuple[int, int, int], width: int = 32) -> nn.Module:
    """Three strided convs and two linear layers: 2.1 million multiply-adds on a CIFAR image."""
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    for out in (width, 2 * width, 2 * width):
        layers += [nn.Conv2d(channels, out, 3, 2, 1, bias=False), nn.BatchNorm2d(out), nn.ReLU(inplace=True)]
        channels, rows, columns = out, (rows + 1) // 2, (columns + 1) // 2
    if max(rows, columns) > 4:
        rows = columns = 4
        layers.append(nn.AdaptiveAvgPool2d(4))
    hidden = nn.Linear(channels * rows * columns, 4 * width)
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(inplace=True), nn.Linear(4 * width, classes))
