"""Seeded random networks, made of every operation that the certifiers cover."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.toys import labelled, seeded

STEPS = {}
"""By name, a function that takes a source of choices and a sample of its input, and returns a layer for that input."""


def step(make):
    STEPS[make.__name__] = make
    return make


def constant(pick, x):
    """A tensor that broadcasts over `x` in one of the possible ways."""
    return torch.randn([pick.choice([1, side]) for side in x.shape[pick.randint(1, 4) :]])


def part(pick, x):
    """A function that takes a part of its input, which broadcasts over the whole."""
    places = [pick.choice([slice(None), slice(-1, None), slice(0, 1)]) for _ in range(3)]
    return lambda z: z[:, places[0], places[1], places[2]]


@step
def conv(pick, x):
    channels = x.shape[1]
    groups = pick.choice([1, 1, channels])
    kernel = (pick.randint(1, 3), pick.randint(1, 3))
    options = {"dilation": pick.randint(1, 2), "groups": groups, "bias": pick.random() < 0.7}
    return nn.Conv2d(channels, groups * pick.randint(1, 3), kernel, pick.randint(1, 2), pick.randint(0, 2), **options)


@step
def same_padding(pick, x):
    mode = pick.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    return nn.Conv2d(x.shape[1], 2, (pick.randint(1, 4), pick.randint(2, 4)), padding="same", padding_mode=mode)


@step
def uneven_padding(pick, x):
    padding = nn.ConstantPad2d([pick.randint(0, 3) for _ in range(4)], pick.choice([0.0, 0.7]))
    return nn.Sequential(padding, conv(pick, x))


@step
def conv_along_rows(pick, x):
    layer = nn.Conv1d(x.shape[1], 2, 3, padding=1)
    return lambda z: layer(z.flatten(2)).unflatten(2, z.shape[2:])


@step
def channels_as_a_batch(pick, x):
    layer = nn.Conv2d(1, 1, 3, padding=1)
    return lambda z: layer(z.flatten(0, 1)[:, None]).view(z.shape)


@step
def batch_norm(pick, x):
    layer = nn.BatchNorm2d(x.shape[1], affine=pick.random() < 0.8)
    layer.running_mean.normal_(0, 0.3)
    layer.running_var.uniform_(0.2, 2)
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer.eval()


@step
def matrix(pick, x):
    on_channels = nn.Linear(x.shape[1], 3)
    right = torch.randn(x.shape[3], x.shape[3]) / 2
    left = torch.randn(x.shape[2], x.shape[2]) / 2
    return pick.choice(
        [
            lambda z: on_channels(z.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
            lambda z: z @ right,
            lambda z: left @ z,
            lambda z: z + (z @ right[0])[..., None],
            lambda z: torch.einsum("nchw,oc->nohw", z, on_channels.weight),
        ]
    )


@step
def arithmetic(pick, x):
    c = constant(pick, x)
    return pick.choice(
        [
            lambda z: c * z + 0.3,
            lambda z: (z - c) / (c.abs() + 0.5),
            lambda z: c - z,
            lambda z: 1 - 2 * z,
            lambda z: -z,
            lambda z: torch.add(c, z, alpha=-1.5),
            lambda z: z[:, :1] * torch.tensor([2.0, -1.0, 0.5]).view(3, 1, 1),
        ]
    )


@step
def broadcast_sum(pick, x):
    some = part(pick, x)
    return pick.choice(
        [
            lambda z: z + some(z),
            lambda z: torch.sub(some(z), z, alpha=0.7),
            lambda z: z - z.mean((2, 3), keepdim=True),
            lambda z: z.sum(1, keepdim=True) + z,
            lambda z: z + z,
        ]
    )


@step
def residual(pick, x):
    stride = pick.randint(1, 2)
    body = nn.Sequential(nn.Conv2d(x.shape[1], 2, 3, stride, 1), nn.ReLU(), nn.Conv2d(2, 2, 3, 1, 1))
    shortcut = nn.Conv2d(x.shape[1], 2, 1, stride)
    return lambda z: body(z).add_(shortcut(z))


@step
def cat(pick, x):
    branch = nn.Conv2d(x.shape[1], 1, 1)
    axis = pick.randint(1, 3)
    return pick.choice(
        [
            lambda z: torch.cat([z, branch(z).relu()], 1),
            lambda z: torch.cat([z, -z, z], axis),
            lambda z: torch.cat([torch.ones_like(z), z], axis),
            lambda z: torch.cat([z[:, [c]] * (c + 0.5) - 0.1 for c in range(z.shape[1])], 1),
            lambda z: torch.stack([z[:, 0], branch(z)[:, 0]], 1),
        ]
    )


@step
def indexing(pick, x):
    channels = [pick.randrange(x.shape[1]) for _ in range(3)]
    mask = constant(pick, x) > 0.5
    return pick.choice(
        [
            lambda z: z[:, channels],
            lambda z: z.index_select(1, torch.tensor(channels)),
            lambda z: z.flip(1),
            lambda z: z[:, :, ::2, 1:].transpose(2, 3),
            lambda z: z.roll(1, 3).repeat(1, 2, 1, 1),
            lambda z: z[:, :1].expand(-1, 3, -1, -1),
            lambda z: F.pad(z, (1, 0, -1, 2, 0, 1), value=0.4),
            lambda z: z.masked_fill(mask, 0.2) + z[:, :1],
            lambda z: torch.where(mask, z, z.flip(2)),
            lambda z: F.pixel_unshuffle(z, 2),
            lambda z: z.contiguous(memory_format=torch.channels_last),
            lambda z: z.double().mul(1.5).float(),
        ]
    )


@step
def in_place(pick, x):
    def through_a_view(z):
        z = z.clone()
        z[:, 0].mul_(-2).clamp_(min=-0.5)
        z[:, -1, 0] = z[:, 0, -1] + 0.5
        z[..., 0] = 0.25
        return z

    def into_a_constant(z):
        buffer = torch.full((len(z), z.shape[1] + 1, *z.shape[2:]), 0.5)
        buffer[:, 1:] += z
        return buffer.clamp_(0, 0.8)

    return pick.choice([through_a_view, into_a_constant])


@step
def average(pick, x):
    options = {"ceil_mode": pick.random() < 0.3, "count_include_pad": pick.random() < 0.7}
    return pick.choice(
        [
            nn.AvgPool2d(pick.randint(2, 3), pick.randint(1, 2), pick.randint(0, 1), **options),
            nn.AvgPool2d(2, 1, divisor_override=3),
            nn.AdaptiveAvgPool2d((pick.randint(1, 5), pick.randint(1, 5))),
            nn.Upsample(size=(7, 9), mode=pick.choice(["nearest", "bilinear"])),
            lambda z: F.interpolate(z, size=(3, 4), mode="bilinear", antialias=True),
        ]
    )


@step
def max_pool(pick, x):
    options = {"padding": pick.randint(0, 1), "dilation": pick.randint(1, 2), "ceil_mode": pick.random() < 0.3}
    return pick.choice(
        [
            nn.MaxPool2d(2),
            nn.MaxPool2d((pick.randint(2, 3), pick.randint(2, 3)), pick.randint(1, 3), **options),
            nn.AdaptiveMaxPool2d((pick.randint(1, 5), pick.randint(1, 5))),
            lambda z: z.amax(1, keepdim=True),
            lambda z: z - z.max(2, keepdim=True).values,
        ]
    )


@step
def piecewise_linear(pick, x):
    prelu = nn.PReLU(pick.choice([1, x.shape[1]]))
    prelu.weight.data.normal_(0, 1.5)
    limit = constant(pick, x) / 3
    return pick.choice(
        [
            nn.ReLU(),
            nn.LeakyReLU(pick.choice([0.1, -0.5, 2.0])),
            prelu,
            torch.abs,
            nn.Hardtanh(-0.2, 0.3),
            lambda z: F.relu6(10 * z) / 10,
            lambda z: F.hardsigmoid(8 * z),
            lambda z: z.clamp(0, 1),
            lambda z: z.clamp(max=0.4),
            lambda z: z.clamp(limit, limit + 0.5),
            lambda z: torch.maximum(limit, z),
            lambda z: torch.minimum(z, limit),
        ]
    )


CURVED = [
    *(nn.ELU(), nn.ELU(2.5), nn.ELU(-0.5), nn.SELU(), nn.CELU(0.4), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish()),
    *(nn.Hardswish(), nn.Sigmoid(), nn.Tanh(), nn.Softplus(), nn.Softplus(10)),
]


@step
def curved(pick, x):
    function = pick.choice(CURVED)
    scale = pick.choice([1, 5])
    return lambda z: function(scale * z)


@step
def max_and_min(pick, x):
    some = part(pick, x)

    def of_unequal_parts(z):
        return torch.cat([torch.maximum(z, some(z)), torch.minimum(some(z), z)], 1)

    def of_halves(z):
        a, b = z.chunk(2, 3)
        return torch.stack([a.minimum(b), a.maximum(b)], 2).flatten(1, 2)

    def the_same_twice(z):
        return torch.cat([z.maximum(z.flip(2)), z.maximum(z.flip(2))], 1)

    return pick.choice([of_unequal_parts, of_halves, the_same_twice])


class RandomGraph(nn.Module):
    """Random steps, one of which is `wanted`, and a linear layer under which no class wins everywhere."""

    def __init__(self, wanted, seed, shape):
        super().__init__()
        pick = random.Random(f"{wanted} {seed}")
        others = [name for name in STEPS if name != "max_and_min"] + ["conv", "piecewise_linear"] * 3
        self.names = [wanted, *pick.choices(others, k=pick.randint(0, 4))]
        pick.shuffle(self.names)
        self.layers = []
        x = labelled(nn.Flatten(), 32, shape)[0]
        for name in self.names:
            x = self._append(STEPS[name], pick, x)
        self.head = nn.Linear(x[0].numel(), 3)
        self.head.bias.data -= self.head(x.flatten(1)).mean(0)

    def _append(self, make, pick, x):
        """A layer that does not fit its input is drawn again."""
        for _ in range(20):
            layer = make(pick, x)
            try:
                output = layer(x)
            except (RuntimeError, ValueError):
                continue
            if 0 < output[0].numel() <= 1000 and output.isfinite().all() and output.std(0).max() > 1e-3:
                self.layers.append(layer)
                return output
        return x

    def features(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.flatten(1)

    def forward(self, x):
        return self.head(self.features(x))


def random_graph(wanted, seed, shape):
    with torch.no_grad():
        return seeded(lambda: RandomGraph(wanted, seed, shape), seed).eval()
