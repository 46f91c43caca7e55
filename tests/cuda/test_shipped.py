"""ONNX files and black boxes answer on the CPU, while the searches run on the accelerator."""

import numpy as np
import pytest
import torch

from muonbench import BlackBox, evaluate, load_model
from tests.evaluation.test_black_box import MODEL, X, Y, labels, logits, rounded
from tests.toys import RADII, linear

pytestmark = pytest.mark.gpu

MASK = torch.ones(4, 4).tril().bool()


def verdicts(model, x, y, device, **options):
    on_cpu, on_device = (evaluate(model, x, y, device=where, **options).record for where in ("cpu", device))
    assert on_device.complete, on_device.warnings
    assert (on_device.flags, on_device.protocol.access) == (on_cpu.flags, on_cpu.protocol.access)
    return on_cpu.masks, on_device.masks


@pytest.mark.parametrize(
    ("predict", "threat", "options"),
    [
        (logits, {"linf": 0.06}, {"mask": MASK}),
        (rounded, {"l2": 0.2}, {}),
        (labels, {"linf": 0.06}, {"queries": 70, "gradients_from": linear()}),
        pytest.param(logits, {"l0": 1}, {}, marks=pytest.mark.slow),
        pytest.param(logits, {"l1": RADII["l1"]}, {"errors": "*:1"}, marks=pytest.mark.slow),
        pytest.param(logits, {"linf": 0.06}, {"attacks": ["finite-differences"], "mask": MASK}, marks=pytest.mark.slow),
        pytest.param(lambda x: np.eye(5)[labels(x)], {"linf": 0.06}, {"queries": 600}, marks=pytest.mark.slow),
        pytest.param(labels, {"l2": 0.2}, {"queries": 2500, "surrogates": [MODEL]}, marks=pytest.mark.slow),
    ],
)
def test_a_black_box_gets_the_cpus_verdicts(predict, threat, options, device):
    on_cpu, on_device = verdicts(BlackBox(predict), X[:3], Y[:3], device, threats=threat, **{"queries": 300} | options)
    assert on_device == on_cpu


@pytest.mark.slow
def test_tiles_of_a_large_image_are_flipped(device):
    box = BlackBox(lambda images: (images.mean((1, 2, 3))[:, None] - 0.52) * [0, 100])
    x = torch.tensor([0.4, 0.5]).view(-1, 1, 1, 1).expand(-1, 3, 72, 72)
    on_cpu, on_device = verdicts(box, x, [0, 0], device, threats={"linf": 0.03}, queries=300)
    assert on_device == on_cpu and on_device["linf"] == 0b01


@pytest.mark.parametrize("form", ["a batch of 7", pytest.param("uint8", marks=pytest.mark.slow)])
def test_an_onnx_file_gets_the_cpus_verdicts(form, device, brief):
    from tests.models import test_onnx

    written, options = test_onnx.FORMS[form]
    model = load_model(test_onnx.linear_file(**written), **options)
    on_cpu, on_device = verdicts(model, test_onnx.X[:6], test_onnx.Y[:6], device, threats={"linf": test_onnx.RADIUS})
    assert on_device == on_cpu


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float", "qdq", "qoperator", "dynamic"])
def test_a_convolutional_file_and_its_int8_versions_keep_their_gradients(form, device, brief, tmp_path):
    from tests.models import test_onnx

    source, path = test_onnx.convolutional_file(tmp_path)
    x = test_onnx.X[:6]
    path = path if form == "float" else test_onnx.quantised(path, form, test_onnx.X)
    on_cpu, on_device = verdicts(str(path), x, source(x).argmax(1), device, threats={"linf": 0.02})
    assert on_device == on_cpu
