"""The only code that marks a sample as fooled."""

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.ledger import Ledger
from muonbench.formats.threat import Threat
from muonbench.runtime.device import with_float64
from muonbench.threats.norm import Norm, get_norm

TOLERANCE = 1e-7
"""x + radius may round outwards in float32, by half of this."""
VOTES = (15, 41, 101)
"""After so many passes of a randomised model, its votes on a point are counted."""
_CLEAR = 3.0
"""A majority is clear when it is this many standard deviations from a tie."""


def into_ball(norm: Norm, x: Tensor, points: Tensor, radius: float) -> Tensor:
    """`points` inside ball ∩ box by float64 arithmetic. Those that are inside already stay as they are."""
    home, x = x.device, with_float64(x)
    points, centre = with_float64(points).clamp(0, 1), x.double()
    outside = norm.size(points.double() - centre) > radius + TOLERANCE
    if outside.any():
        x, centre = x[outside], centre[outside]
        delta = norm.project(x, points[outside], radius).double() - centre
        delta *= (radius / norm.size(delta).clamp_min(1e-300)).clamp_max(1)[:, None]
        rounded = (centre + delta).float()
        points[outside] = torch.where((rounded.double() - centre).abs() > delta.abs(), rounded.nextafter(x), rounded)
    return points.to(home)


class Verifier:
    """Judges the points that attacks propose for one block of samples, and writes its verdicts in `ledger`."""

    def __init__(self, model: AttackedModel, threat: Threat, x: Tensor, labels: Tensor, ledger: Ledger) -> None:
        self.model, self.x, self.labels, self.ledger = model, x, labels, ledger
        self.norm, self.radius = get_norm(threat.norm), float(threat.radius)
        self.counterexamples = torch.zeros_like(x)
        """The rows of samples that are not fooled mean nothing."""
        self.accepted = 0

    @torch.no_grad()
    def classify(self) -> None:
        """The clean verdicts: a sample is fooled by its own image if the model misclassifies it, or rejects it."""
        rows = torch.arange(len(self.x), device=self.x.device)
        self.ledger.fooled |= self._fools(rows, self.x, reject_class=None, clearly=False)

    @torch.no_grad()
    def verify(self, rows: Tensor, points: Tensor, nearer: bool = False, clearly: bool = False) -> Tensor:
        """A point counts if, once it is put inside the ball and the box, the model as given misclassifies it.

        A sample that is fooled already is skipped, unless a `nearer` counterexample is wanted and this would be one.
        A randomised model must misclassify it in most passes, or `clearly` so. Returns which of the points counted.
        """
        counted, ledger = torch.zeros_like(rows, dtype=torch.bool), self.ledger
        if not len(rows):
            return counted
        points = points.detach().to(self.x).reshape(len(rows), -1)
        finite = points.isfinite().all(1)
        ledger.errored[rows[~finite]] = True
        places = (finite & (nearer | ~ledger.fooled[rows])).nonzero()[:, 0]
        if not len(places):
            return counted
        rows = rows[places]
        points = into_ball(self.norm, self.x[rows], points[places], self.radius)
        wrong = self._fools(rows, points, self.model.reject_class, clearly)
        rows, points = rows[wrong], points[wrong]
        change = with_float64(points).double() - with_float64(self.x[rows]).double()
        distances = self.norm.size(change).clamp_max(self.radius).float().to(rows.device)
        # A sample may be here twice, and one write of both points could mix them. So only its nearest is written.
        known = ledger.distance[rows].tolist()
        nearest: dict[int, tuple[float, int]] = {}
        for place, (row, distance) in enumerate(zip(rows.tolist(), distances.tolist(), strict=True)):
            if distance <= nearest.get(row, (known[place],))[0]:
                nearest[row] = distance, place
        kept = torch.tensor([place for _, place in nearest.values()], dtype=torch.long, device=rows.device)
        self.counterexamples[rows[kept]], ledger.distance[rows[kept]] = points[kept], distances[kept]
        self.accepted += len(rows)
        ledger.fooled[rows], counted[places[wrong]] = True, True
        return counted

    def _fools_once(self, rows: Tensor, points: Tensor, reject_class: int | None) -> Tensor:
        logits = self.model.true_logits(points)
        finite, predicted = logits.isfinite().all(1), logits.argmax(1)
        self.ledger.errored[rows[~finite]] = True
        return finite & (predicted != self.labels[rows]) & (predicted != (-1 if reject_class is None else reject_class))

    def _fools(self, rows: Tensor, points: Tensor, reject_class: int | None, clearly: bool) -> Tensor:
        """For a randomised model, fresh passes vote, until the majority is clear or all rounds are over."""
        if not self.model.eot:
            return self._fools_once(rows, points, reject_class)
        lead, cast = torch.zeros_like(rows), 0
        undecided = torch.arange(len(rows), device=rows.device)
        for votes in VOTES:
            for _ in range(votes - cast):
                lead[undecided] += 2 * self._fools_once(rows[undecided], points[undecided], reject_class) - 1
            cast, undecided = votes, undecided[lead[undecided].abs() <= _CLEAR * votes**0.5]
            if not len(undecided):
                break
        fools = lead > 0
        fools[undecided] &= not clearly
        return fools
