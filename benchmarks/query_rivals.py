"""Other libraries' attacks by queries, held to a number of queries for each image."""

import foolbox
import torch
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from muonbench.formats.threat import Threat


@torch.no_grad()
def square(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, queries: int) -> int:
    """The number of images that pyautoattack's Square leaves standing."""
    norm = {"linf": "Linf", "l2": "L2"}[threat.norm]
    attack = SquareAttack(model, norm, queries, float(threat.radius), device="cpu", resc_schedule=True)
    return int((model(attack.perturb(x.clone(), y)).argmax(1) == y).sum())


class _OutOfQueries(Exception):
    pass


def hop_skip_jump(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, queries: int) -> int:
    """The same for foolbox's HopSkipJump. Every point that it asks about counts, once projected onto the ball."""
    distance = {"linf": foolbox.distances.linf, "l2": foolbox.distances.l2}[threat.norm]
    standing = torch.ones(len(x), dtype=torch.bool)
    asked = 0

    class Counted(nn.Module):
        def forward(self, points: Tensor) -> Tensor:
            nonlocal asked
            if asked >= queries:
                raise _OutOfQueries
            asked += 1
            logits = model(points)
            standing[(logits.argmax(1) != y) & (distance(x, points) <= float(threat.radius) + 1e-6)] = False
            return logits

    torch.manual_seed(0)
    attack = foolbox.attacks.HopSkipJumpAttack(constraint=threat.norm, steps=1000)
    try:
        with torch.no_grad():
            attack.run(foolbox.PyTorchModel(Counted().eval(), (0, 1), "cpu"), x, y)
    except _OutOfQueries:
        pass
    return int(standing.sum())
