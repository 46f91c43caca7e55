"""A model that still holds state from a batch of another size is refused for that."""

from pathlib import Path

import pytest
import torch
from torch import nn

from muonbench import MuonbenchError, evaluate


class Neuron(nn.Module):
    """It adds each input to a potential, and has been run on a batch of `batch` images."""

    def __init__(self, batch, keep):
        super().__init__()
        self.linear = nn.Linear(16, 3)
        keep(self, torch.ones(batch, 3))

    def forward(self, x):
        potential = self.potential if torch.is_tensor(self.potential) else self.potential[0][0]
        return potential.mul_(0.5).add_(self.linear(x.flatten(1)).detach()) + self.linear(x.flatten(1))


KEEP = {
    "attribute": lambda module, value: setattr(module, "potential", value),
    "buffer": lambda module, value: module.register_buffer("potential", value),
    "recurrent": lambda module, value: setattr(module, "potential", (value[None], value[None])),
}


def refusal(model):
    with pytest.raises(MuonbenchError) as caught:
        evaluate(model, torch.rand(5, 1, 4, 4), [0] * 5, {"linf": 0.1})
    return str(caught.value)


@pytest.mark.parametrize("batch", [1, 2, 3, 37])
@pytest.mark.parametrize("keep", KEEP)
def test_the_state_is_named_and_not_the_shape_of_the_images(batch, keep):
    message = refusal(Neuron(batch, KEEP[keep]))
    assert "state" in message and "shape" not in message and (batch < 3 or "tensor potential" in message)


def test_state_behind_a_function_is_found_at_a_usual_batch_size():
    model = Neuron(32, KEEP["attribute"])
    assert "state from a batch" in refusal(lambda x: model(x))


def test_images_of_the_wrong_shape_are_still_refused_for_that():
    assert "cannot take images of shape" in refusal(nn.Sequential(nn.Flatten(), nn.Linear(9, 3), nn.BatchNorm1d(3)))


def test_state_in_a_checkpoint_is_named(refused):
    code = "import torch\ndef build():\n    network = torch.nn.Linear(4, 3)\n"
    Path("net.py").write_text(code + "    network.register_buffer('potential', torch.zeros(1, 3))\n    return network")
    torch.save(nn.Linear(4, 3).state_dict() | {"potential": torch.ones(32, 3)}, "w.pt")
    words = ["import", "net.py:build", "--weights", "w.pt", "--trust-code", "--image-size", 4, "--out", "m"]
    refused("state from a batch of 32 images, in the buffer potential", *words)
