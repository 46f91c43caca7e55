import sys

import pytest
import torch


@pytest.fixture
def device():
    """The kind of this machine's accelerator."""
    return "cuda" if torch.cuda.is_available() else "mps"


@pytest.fixture
def cuda_only(device):
    if device != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture
def simulator():
    """The simulated device's module, with its counts at zero."""
    module = sys.modules.get("tests.cuda.simulator")
    if module is None:
        pytest.skip("needs the simulated device")
    module.COUNTS.clear()
    return module
