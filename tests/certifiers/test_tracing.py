"""What is certified is the model as it runs, in whatever form it is given."""

import io
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms

from muonbench import evaluate
from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.formats.manifest import Preprocessing
from muonbench.models.adapter import adapt
from muonbench.models.classifier import Classifier
from muonbench.threats.norm import get_norm
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear, seeded

SHAPE = (3, 6, 6)
MEAN = [0.49, 0.48, 0.45]
STD = [0.2, 0.25, 0.1]


@pytest.fixture(autouse=True)
def _quiet_and_without_gradients():
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        yield


def to_8_bits(x):
    return (x * 255).round() / 255


def through_numpy_if_possible(x):
    try:
        return torch.from_numpy(np.round(x.numpy() * 255) / 255)
    except Exception:
        return x


def rounded_behind_autograd(x):
    x = x.clone()
    x.data.mul_(255).round_().div_(255)
    return x


def scripted_with_tolist():
    class Gate(nn.Module):
        def forward(self, x):
            darkest: float = x.min().tolist()
            return x if darkest >= 0 else -x

    return torch.jit.script(Gate())


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (lambda x: x.round(), "round"),
        (lambda x: x * x, "mul"),
        (lambda x: 1 / (x + 1), "reciprocal"),
        (lambda x: x.softmax(3), "softmax"),
        (lambda x: F.softplus(x, threshold=0.5), "softplus"),
        (lambda x: x + 1e-6 * torch.randn_like(x), "randn_like"),
        (lambda x: x + 1e-6 * torch.randn(4), "randn"),
        (lambda x: F.dropout(x, 1e-9), "bernoulli"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: (x.view(torch.int32) | 1).view(torch.float32), "int32"),
        (lambda x: x - x.mean(0), "other logits"),
        (lambda x: F.batch_norm(x, None, None, training=True), "batch_norm"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: x if x.min().tolist() >= 0 else -x, "tolist"),
        (lambda x: x if len(x[x > 2]) == 0 else -x, "index"),
        (lambda x: x + 1e-9 * torch.tensor([x.max()]), "out of torch"),
        (lambda x: x if torch.equal(x, x.clamp(0, 1)) else -x, "equal"),
        (lambda x: x if torch.compiler.is_exporting() else to_8_bits(x), "round"),
        (lambda x: x if torch.compiler.is_compiling() or torch.jit.is_tracing() else to_8_bits(x), "round"),
        (lambda x: to_8_bits(x) if type(x) is torch.Tensor else x, "round"),
        (through_numpy_if_possible, "numpy"),
        (rounded_behind_autograd, "round"),
        (torch.zeros_like, "do not depend on the image"),
    ],
)
def test_what_has_no_bound_is_declined_by_name(before, cause):
    with pytest.raises(NotAvailable, match=cause):
        Lipschitz(Wrapped(linear(), before), to_8_bits(labelled(linear())[0]))


def test_torchscript_that_reads_values_is_declined():
    with pytest.raises(NotAvailable, match="tolist"):
        Lipschitz(nn.Sequential(scripted_with_tolist(), linear()), labelled(linear())[0])


@pytest.mark.parametrize("kind", [Lipschitz, LinearBounds])
@pytest.mark.parametrize("is_traced", [lambda x: len(x) == 1, lambda x: torch.overrides.has_torch_function((x,))])
def test_a_model_that_agrees_with_its_trace_only_at_the_images_gets_no_certificate(kind, is_traced):
    model = Wrapped(linear(), lambda x: x if is_traced(x) else (x * 8).round() / 8, lambda logits: logits + 30)
    x = (labelled(linear())[0] * 8).round() / 8
    certifier = kind(model, x)
    for norm, radius in RADII.items():
        with pytest.raises(NotAvailable, match="other logits"):
            certifier.certify(x[:8], model(x[:8]).argmax(1), get_norm(norm), radius / 10)


def test_a_disagreement_in_the_ball_withdraws_every_certificate_and_keeps_the_attack():
    def before(x):
        return x if len(x) == 1 else x + ((x * 8).round() / 8 - x).detach()

    model = Wrapped(linear(), before)
    x = (labelled(linear())[0] * 8).round() / 8
    result = evaluate(model, x, model(x).argmax(1), {"l2": 0.1}, attacks=["pgd:steps=2"], certify=True)
    assert result.certified == {} and "no certificate" in result.record.flags and result.robust["l2"].any()


def small_cnn(outputs):
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(36, outputs)).eval()
    model[-1].bias -= model(labelled(nn.Flatten(), 64, SHAPE)[0]).mean(0)
    return model


def normalised(x):
    return (x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def normalised_in_place(x):
    for channel in range(3):
        x[:, channel] = (x[:, channel] - MEAN[channel]) / STD[channel]
    return x


def normalised_by_cat(x):
    return torch.cat([(x[:, [channel]] - MEAN[channel]) / STD[channel] for channel in range(3)], 1)


def exported(model, batch):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.rand(batch, *SHAPE),)), file)
    return torch.export.load(file).module()


class InTurn(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def in_double(model):
    return nn.Sequential(transforms.Normalize(MEAN, STD), model).double()


def behind_two_adapters(model):
    return Classifier(exported(model, 2), Preprocessing(shape=SHAPE, mean=MEAN, std=STD))


def with_masked_classes(logits):
    return F.pad(logits, (0, 2), value=-math.inf)


FORMS = {
    "Normalize": lambda model: nn.Sequential(transforms.Normalize(MEAN, STD), model),
    "Normalize in place": lambda model: nn.Sequential(transforms.Normalize(MEAN, STD, inplace=True), model),
    "each channel in place": lambda model: Wrapped(model, normalised_in_place),
    "cat of channels": lambda model: Wrapped(model, normalised_by_cat),
    "clamp": lambda model: Wrapped(model, lambda x: normalised(x.clamp(0, 1))),
    "there and back": lambda model: Wrapped(model, lambda x: normalised(x).permute(0, 2, 3, 1).clone().movedim(3, 1)),
    "squeeze": lambda model: Wrapped(model, normalised, lambda logits: logits[:, :, None].squeeze()),
    "batch of 1": lambda model: Wrapped(model, lambda x: normalised(x.view(1, *SHAPE))),
    "exported batch of 4": lambda model: exported(Wrapped(model, normalised), 4),
    "two adapters": behind_two_adapters,
    "TorchScript": lambda model: torch.jit.trace(Wrapped(model, normalised), torch.rand(2, *SHAPE)),
    "scripted list": lambda model: Wrapped(torch.jit.script(InTurn(model)), normalised),
    "float64": in_double,
    "dict": lambda model: Wrapped(model, normalised, lambda logits: {"logits": logits, "class": logits.argmax(1)}),
    "softmax": lambda model: Wrapped(model, normalised, lambda logits: logits.softmax(1)),
    "log_softmax": lambda model: Wrapped(model, normalised, lambda logits: logits.log_softmax(-1)),
    "masked": lambda model: Wrapped(model, normalised, with_masked_classes),
    "masked softmax": lambda model: Wrapped(model, normalised, lambda logits: with_masked_classes(logits).softmax(1)),
}


def proofs(model, x, y):
    adapter = adapt(model, x[:1]).model
    by_lines = LinearBounds(adapter, x).certify(x, y, get_norm("linf"), 0.01)
    return by_lines, Lipschitz(adapter, x).radii(x, y, get_norm("l2"))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_is_certified_as_the_plain_one_is(form):
    network = seeded(lambda: small_cnn(3))
    plain = Wrapped(network, normalised)
    x, y = labelled(plain, 12, SHAPE)
    expected, expected_radii = proofs(plain, x, y)
    found, radii = proofs(FORMS[form](network), x, y)
    assert 2 < expected.sum() < 12 and torch.equal(found, expected)
    assert radii.tolist() == pytest.approx(expected_radii.tolist(), rel=0.01, abs=1e-5)


@pytest.mark.parametrize("after", [lambda z: z, torch.sigmoid, lambda z: z[:, 0].sigmoid(), torch.squeeze])
def test_one_output_is_certified_as_two_are(after):
    network = seeded(lambda: small_cnn(1))
    plain = Wrapped(network, after=lambda z: torch.cat([-z, z], 1) / 2)
    x, y = labelled(plain, 12, SHAPE)
    expected = LinearBounds(plain, x).certify(x, y, get_norm("linf"), 0.01)
    adapter = adapt(Wrapped(network, after=after), x[:1]).model
    assert 2 < expected.sum() < 12
    assert torch.equal(LinearBounds(adapter, x).certify(x, y, get_norm("linf"), 0.01), expected)


def test_a_linear_model_with_one_output_behind_normalize_is_certified_exactly():
    plain = linear(2, SHAPE)
    model = nn.Sequential(
        transforms.Normalize(MEAN, STD),
        Wrapped(plain, lambda x: x * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1)),
        Wrapped(nn.Identity(), after=lambda logits: logits[:, 1] - logits[:, 0]),
    )
    x, y = labelled(plain, 20, SHAPE)
    result = evaluate(model, x, y, {"linf": 0.02}, attacks=["pgd:steps=1"], certify=True)
    assert torch.equal(result.certified["linf"], exactly_robust(plain, x, y, "linf", 0.02))
    assert 3 < result.certified["linf"].sum() < 17


def test_a_fixed_batch_whose_images_are_mixed_or_treated_differently_is_declined():
    scales = torch.tensor([1.0, 1.0001]).view(2, 1, 1, 1)
    for before in (lambda x: x.view(2, 1, 4, 4) * scales, lambda x: x.view(2, 1, 4, 4) + 1e-6 * x.flip(0)):
        x = labelled(linear())[0]
        with pytest.raises(NotAvailable, match="images of a batch"):
            Lipschitz(adapt(Wrapped(linear(), before), x[:1]).model, x)


@pytest.mark.parametrize("kind", [Lipschitz, LinearBounds])
def test_a_lead_that_a_softmax_rounds_to_a_tie_is_not_certified(kind):
    model = Wrapped(linear(), after=lambda logits: (1e-9 * logits).softmax(1))
    x, y = labelled(linear())
    assert not kind(model, x).certify(x, y, get_norm("l2"), 0.01).any()


def test_max_and_min_of_unequal_parts_count_what_is_broadcast():
    def sort(x):
        a, b = x.flatten(1).split([15, 1], 1)
        return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)

    assert Lipschitz(Wrapped(nn.Identity(), sort), torch.rand(2, 1, 4, 4)).bound == pytest.approx(15**0.5)
