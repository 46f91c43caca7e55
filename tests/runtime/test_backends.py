"""torch has an older and a newer switch for TF32. A caller may have set either, and a model may read either."""

import pytest
import torch

from muonbench import evaluate
from muonbench.runtime.backends import true_fp32, without_tf32
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

backends = torch.backends
SETTINGS = {
    "nothing": lambda: None,
    "older, on": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "older, off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "newer, all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "newer, products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, convs": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


def switches():
    parts = (backends, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    return [part.fp32_precision for part in parts]


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_switch_reads_off_inside_and_is_put_back(setting):
    with without_tf32():  # Undoes the setting after the test.
        backends.cudnn.allow_tf32 = True
        SETTINGS[setting]()
        before = switches()
        with true_fp32(torch.device("cpu")):
            assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
            assert set(switches()) <= {"none", "ieee"}
        assert switches() == before


def test_a_model_may_use_cudnns_flags():
    def flagged(images):
        with backends.cudnn.flags(enabled=False, allow_tf32=backends.cudnn.allow_tf32):
            return images + 0

    model = linear()
    x, y = labelled(model, 8)
    result = evaluate(Wrapped(model, flagged), x, y, {"linf": RADII["linf"]}, attacks=["race"])
    assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))
