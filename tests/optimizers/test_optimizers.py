import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from muonbench import SAM, Muon, MuonbenchError
from muonbench.optimizers.build import make_optimizer
from muonbench.optimizers.polar import METHODS, largest_value, polar_factor
from tests.toys import seeded


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (8, 3, 3, 3)])
@pytest.mark.parametrize(("polar", "steps"), [("svd", None), ("cubic", 30)])
def test_muon_is_equation_3(shape, polar, steps):
    expected, momentum = noise(*shape).double(), 0
    weight = nn.Parameter(expected.float().to(memory_format=torch.channels_last) if shape[2:] else expected.float())
    optimizer = Muon([weight], lr=0.1, momentum=0.9, weight_decay=0.01, polar=polar, ns_steps=steps)
    for step in range(1, 5):
        weight.grad = noise(*shape, seed=step)
        momentum = 0.9 * momentum + weight.grad.double()
        left, _, right = torch.linalg.svd(momentum.reshape(shape[0], -1), full_matrices=False)
        expected = (1 - 0.1 * 0.01) * expected - 0.1 * (left @ right).view(shape)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("scale", ["original", "match_rms_adamw"])
def test_muon_matches_torch(shape, nesterov, scale):
    ours, theirs = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    options = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1, "nesterov": nesterov}
    optimizers = [Muon([ours], scale=scale, **options), torch.optim.Muon([theirs], adjust_lr_fn=scale, **options)]
    for step in range(5):
        ours.grad, theirs.grad = noise(*shape, seed=step), noise(*shape, seed=step)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch iterates in bfloat16.


@given(st.sampled_from(list(METHODS)), st.integers(1, 12), st.integers(1, 12), st.integers(0, 99), st.integers(-8, 8))
def test_no_singular_value_passes_the_stated_bound(method, rows, columns, seed, power):
    matrix = noise(rows, columns, seed=seed) * noise(rows, 1, seed=seed + 1) ** 3 * 10.0**power
    assert torch.linalg.svdvals(polar_factor(matrix, method))[0] <= largest_value(method) + 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_a_zero_gradient_moves_nothing(method):
    assert not polar_factor(torch.zeros(3, 5), method).any()


def test_vectors_follow_torch_adamw():
    ours, theirs = nn.Parameter(noise(7)), nn.Parameter(noise(7))
    optimizers = [Muon([ours], aux_lr=0.01, weight_decay=0.1), torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)]
    for step in range(5):
        ours.grad = theirs.grad = noise(7, seed=step)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("base", ["sgd", "muon"])
def test_sam_steps_from_the_unmoved_weights_with_the_gradient_at_the_worst_ones(base):
    model = seeded(lambda: nn.Linear(5, 3))
    twin, moved, x = copy.deepcopy(model), copy.deepcopy(model), noise(8, 5)

    def backward(module):
        module(x).square().mean().backward()

    SAM(model.parameters(), rho=0.5, base=base, lr=0.1).step(lambda: backward(model))
    backward(moved)
    length = torch.cat([p.grad.flatten() for p in moved.parameters()]).norm()
    for parameter in moved.parameters():
        parameter.data += 0.5 * parameter.grad / length
    moved.zero_grad()
    backward(moved)
    for own, worst in zip(twin.parameters(), moved.parameters(), strict=True):
        own.grad = worst.grad
    make_optimizer(base, twin.parameters(), {"lr": 0.1}).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("moun", {}, "Did you mean 'muon'"),
        ("muon", {"momentun": 0.9}, "Did you mean 'momentum'"),
        ("sam", {"base": "adamw", "momentum": 0.9}, "unknown option of adamw"),
        ("muon", {"polar": "qubic"}, "Did you mean 'cubic'"),
        ("sgd", {"momentum": "high"}, "takes a number"),
        ("muon", {"momentum": 1.5}, "momentum in"),
    ],
)
def test_bad_options_are_refused(name, options, cause):
    with pytest.raises(MuonbenchError, match=cause):
        make_optimizer(name, [nn.Parameter(noise(2, 2))], options)


def test_a_group_keeps_its_own_rate_and_can_opt_out_of_muon():
    matrix, other, bias = (torch.zeros(shape, requires_grad=True) for shape in ((3, 3), (3, 3), (3,)))
    groups = [{"params": [matrix], "lr": 0.5}, {"params": [other], "use_muon": False, "lr": 0.01}]
    optimizer = Muon([*groups, {"params": [bias], "lr": 1e-5}], polar="svd")
    (matrix.trace() + other.sum() + bias.sum()).backward()
    optimizer.step()
    torch.testing.assert_close(
        [matrix, other, bias],
        [-0.5 * torch.eye(3), torch.full((3, 3), -0.01), torch.full((3,), -1e-5)],
        atol=1e-7,
        rtol=1e-4,
    )


@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_polar_express_converges_to_the_exact_factor(in_bfloat16):
    matrix = torch.randn(24, 60, generator=torch.Generator().manual_seed(0))
    error = polar_factor(matrix, "express", 8, in_bfloat16) - polar_factor(matrix, "svd")
    assert torch.linalg.matrix_norm(error, 2) < (0.1 if in_bfloat16 else 1e-4)
