"""The certifiers prove on an accelerator what they prove on the CPU."""

import pytest
import torch
from torch import nn
from torchvision import transforms

from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.models.adapter import adapt
from muonbench.runtime.backends import true_fp32
from muonbench.threats.norm import get_norm
from tests.toys import labelled, seeded

pytestmark = pytest.mark.gpu

RADII = {"linf": 0.4, "l2": 0.1, "l1": 0.01}


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalize = transforms.Normalize([0.5, 0.4], [0.2, 0.3])
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 2, padding="same"), nn.BatchNorm2d(3), nn.PReLU(3), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ELU(inplace=True), nn.Conv2d(3, 3, 1))
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(20, 1), nn.Sigmoid())

    def forward(self, x):
        x = self.stem(self.normalize(x.clamp(0, 1))[:, [1, 0]])
        x = x + self.body(x)
        x[:, 0] *= 2
        return self.head(torch.cat([x, x[:, 1:]], 1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_every_kind_of_operation(device):
    def proofs(where):
        x = labelled(nn.Flatten(), 3, (2, 16, 16))[0].to(where)
        model = adapt(seeded(Assorted).eval().to(where), x[:1]).model
        y = model(x).argmax(1)
        by_lines = LinearBounds(model, x)
        proved = [by_lines.certify(x, y, get_norm(norm), radius).tolist() for norm, radius in RADII.items()]
        return proved, Lipschitz(model, x).radii(x, y, get_norm("l2")).tolist()

    with true_fp32(torch.device(device)):
        proved, radii = proofs(device)
    expected, expected_radii = proofs("cpu")
    assert proved == expected and not any(proved[0]) and all(proved[2])
    assert radii == pytest.approx(expected_radii, rel=1e-3)
