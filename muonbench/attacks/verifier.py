"""The only code that marks a sample as fooled."""

import torch
from torch import Tensor

from muonbench.attacks.attacked_model import AttackedModel
from muonbench.attacks.ledger import Ledger
from muonbench.norms.base import Norm, get_norm
from muonbench.specs.threat import Threat

TOLERANCE = 1e-7
"""x + radius may round outwards in float32, by half of this."""


def into_ball(norm: Norm, x: Tensor, points: Tensor, radius: float) -> Tensor:
    """`points` inside ball ∩ box by float64 arithmetic. Those that are inside already stay as they are."""
    points, centre = points.clamp(0, 1), x.double()
    outside = norm.size(points.double() - centre) > radius + TOLERANCE
    if outside.any():
        x, centre = x[outside], centre[outside]
        delta = norm.project(x, points[outside], radius).double() - centre
        delta *= (radius / norm.size(delta).clamp_min(1e-300)).clamp_max(1)[:, None]
        rounded = (centre + delta).float()
        points[outside] = torch.where((rounded.double() - centre).abs() > delta.abs(), rounded.nextafter(x), rounded)
    return points


class Verifier:
    """Judges the points that attacks propose for one block of samples, and writes its verdicts in `ledger`."""

    def __init__(self, model: AttackedModel, threat: Threat, x: Tensor, labels: Tensor, ledger: Ledger) -> None:
        self.model, self.x, self.labels, self.ledger = model, x, labels, ledger
        self.norm, self.radius = get_norm(threat.norm), float(threat.radius)
        self.counterexamples = torch.zeros_like(x)
        """The rows of samples that are not fooled mean nothing."""

    @torch.no_grad()
    def verify(self, rows: Tensor, points: Tensor) -> None:
        """A point counts if, once it is put inside the ball and the box, the model as given misclassifies it."""
        if not len(rows):
            return
        points, ledger = points.detach().to(self.x).reshape(len(rows), -1), self.ledger
        finite = points.isfinite().all(1)
        ledger.errored[rows[~finite]] = True
        wanted = finite & ~ledger.fooled[rows]
        rows, points = rows[wanted], points[wanted]
        if not len(rows):
            return
        points = into_ball(self.norm, self.x[rows], points, self.radius)
        logits = self.model.true_logits(points)
        finite = logits.isfinite().all(1)
        ledger.errored[rows[~finite]] = True
        wrong = finite & (logits.argmax(1) != self.labels[rows])
        # One by one: a sample may be here twice, and a batched write could mix two points.
        for row, point in zip(rows[wrong].tolist(), points[wrong], strict=True):
            self.counterexamples[row] = point
        ledger.fooled[rows[wrong]] = True
