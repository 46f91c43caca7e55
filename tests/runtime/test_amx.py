"""The layout for AMX is plain torch, so any processor can check that it computes a convolution."""

import random

import pytest
import torch
from torch import nn

from muonbench.runtime import device
from muonbench.runtime.amx import FullTiles
from muonbench.runtime.device import Runtime
from tests.toys import seeded


@pytest.fixture
def volumes(monkeypatch):
    seen, conv3d = [], torch.nn.functional.conv3d
    monkeypatch.setattr(torch.nn.functional, "conv3d", lambda x, *rest: seen.append(x.shape) or conv3d(x, *rest))
    return seen


def maps(*shape):
    return seeded(lambda: torch.randn(shape)).double().contiguous(memory_format=torch.channels_last).requires_grad_()


def derivatives(conv, x):
    result = conv(x)
    first = torch.autograd.grad(result.sin().sum(), [x, *conv.parameters()], create_graph=True)
    return result, *first, *torch.autograd.grad(first[0].square().sum(), conv.weight)


@pytest.mark.parametrize("seed", range(12))
def test_it_gives_a_convolutions_values_layout_and_derivatives(seed, volumes):
    dice = random.Random(seed)
    kernel, stride, padding, dilation = ((dice.randint(1, most), dice.randint(1, most)) for most in (3, 2, 2, 2))
    mode, x = dice.choice(["zeros", "reflect"]), maps(33, 3, 7, 4)
    conv = seeded(lambda: nn.Conv2d(3, 5, kernel, stride, padding, dilation, 1, seed % 2 == 0, mode)).double()
    expected = derivatives(conv, x)
    with FullTiles():
        found = derivatives(conv, x)
    torch.testing.assert_close(found, expected)
    assert len(volumes) == 1
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in found[:2])


def test_other_convolutions_are_left_alone(volumes):
    plain, same, grouped = (nn.Conv2d(4, 4, 3, **more).double() for more in ({}, {"padding": "same"}, {"groups": 2}))
    small = maps(32, 4, 4, 4)
    cases = [(same, small), (grouped, small), (plain, maps(32, 4, 16, 16))]
    cases += [(plain, x) for x in (small[:8], small[0], small.contiguous())]
    for conv, x in cases:
        with FullTiles():
            found = conv(x)
        assert torch.equal(found, conv(x))
    assert not volumes


@pytest.mark.parametrize(("precision", "amx"), [("bf16", True), ("bf16", False), ("fp32", True)])
def test_only_bf16_on_amx_takes_it(precision, amx, volumes, monkeypatch):
    monkeypatch.setattr(device, "has_amx", lambda _: amx)
    with Runtime(torch.device("cpu"), precision).autocast():
        result = nn.Conv2d(4, 4, 3)(maps(32, 4, 4, 4).float())
    assert (result.dtype == torch.bfloat16) == (precision == "bf16")
    assert len(volumes) == (precision == "bf16" and amx)
