"""Models that compute the plain model's function, or nearly, with other gradients."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from muonbench import evaluate
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")
HARMLESS = {
    "clamp": lambda x: x.clamp(0, 1),
    "clamp in place": lambda x: x.clamp_(0, 1),
    "clamp after normalising": lambda x: ((x - 0.4) / 0.25).clip(-1.6, 2.4) * 0.25 + 0.4,
    "hardtanh": nn.Hardtanh(0, 1),
    "relu in place": nn.ReLU(inplace=True),
    "minimum": lambda x: torch.minimum(x, torch.ones_like(x)),
    "checkpointing": lambda x: checkpoint(torch.clone, x, use_reentrant=True),
    "new checkpointing": lambda x: checkpoint(torch.exp, x, use_reentrant=False).log(),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("attack", ["race", "apgd:steps=5,restarts=1"])
@pytest.mark.parametrize("step", HARMLESS)
def test_a_step_that_changes_no_value_changes_no_verdict(step, attack):
    plain, result = (evaluate(m, X, Y, RADII, attacks=[attack]) for m in (MODEL, Wrapped(MODEL, HARMLESS[step])))
    assert result.record.masks == plain.record.masks and not result.record.flags
    assert any("clamps" in note for note in result.record.notes) or not step.startswith("clamp")
    assert any("checkpointing" in note for note in result.record.notes) == (step == "checkpointing")


def test_pyautoattack_gets_gradients_through_checkpointing_and_a_clamp():
    model = Wrapped(MODEL, lambda x: checkpoint(torch.clamp, x, 0, 1, use_reentrant=True))
    plain, result = (evaluate(each, X, Y, {"linf": 0.06}, "autoattack").record for each in (MODEL, model))
    assert result.masks == plain.masks and result.protocol.autoattack and not result.flags


def half(hide):
    other = linear(seed=1)
    return lambda x: MODEL(x) + hide(other, x)


@pytest.mark.parametrize(
    "model",
    [
        half(lambda other, x: torch.no_grad()(other)(x)),
        half(lambda other, x: torch.no_grad()(other)(x) / 3),
        half(lambda other, x: other(torch.from_numpy(x.detach().numpy()))),
        lambda x: MODEL(x + 1e-3 * torch.sin(1e4 * x)),
        lambda x: MODEL(x + 1e-5 * torch.sin(3e5 * x)),
    ],
    ids=["no_grad", "a small part", "numpy", "ripples", "fine ripples"],
)
@pytest.mark.parametrize("options", [{}, {"attacks": ["pgd:steps=3"]}])
def test_gradients_that_are_not_the_functions_are_flagged(model, options):
    result = evaluate(model, *labelled(model), {"linf": 0.02}, **options)
    assert result.record.unreliable and any("finite differences" in warning for warning in result.warnings)


def test_a_detached_part_gets_its_gradient_back_and_the_record_says_so():
    whole, detached = half(lambda other, x: other(x)), half(lambda other, x: other(x).detach())
    plain, result = (evaluate(each, *labelled(whole), RADII).record for each in (whole, detached))
    assert result.masks == plain.masks and not result.flags and "straight through" in result.notes[0]


@pytest.mark.parametrize(
    "change", [lambda m: m, lambda m: m.double(), lambda m: Wrapped(m, after=lambda z: z.softmax(1))]
)
def test_sound_gradients_pass(change):
    model = convnet().eval()
    x, y = labelled(model, 8, (3, 8, 8))
    assert not evaluate(change(model), x, y, {"linf": 1e-3}, attacks=["pgd:steps=1"]).record.flags


def test_an_error_in_the_backward_pass_is_named():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            raise NotImplementedError("no backward here")

    result = evaluate(Wrapped(MODEL, Broken.apply), X, Y, {"linf": 0.06})
    assert "NotImplementedError: no backward here" in result.warnings[0] and "zero" not in result.warnings[0]
    assert torch.equal(result.robust["linf"], exactly_robust(MODEL, X, Y, "linf", 0.06))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_rounding_of_half_precision_weights_is_no_masking(dtype):
    model = convnet().eval()
    x, y = labelled(model, 16, (3, 8, 8))
    assert "masking" not in evaluate(model.to(dtype), x, y, {"linf": 1e-3}, attacks=["pgd:steps=1"]).record.flags


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trains_head", [True, False])
def test_the_advice_for_a_backbone_under_no_grad_names_it_and_no_twin(block, trains_head):
    head = nn.Linear(5, 5).requires_grad_(trains_head)
    model = Wrapped(head, lambda x: block()(MODEL)(x).clone())
    result = evaluate(model, *labelled(model), {"linf": 0.02})
    assert result.record.flags == ["gradients"]
    assert all("no_grad" in warning and "twin" not in warning for warning in result.warnings)
