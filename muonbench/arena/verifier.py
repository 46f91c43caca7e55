"""The only code that marks a sample as fooled."""

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.ledger import Ledger
from muonbench.errors import MuonbenchError
from muonbench.formats.threat import Threat
from muonbench.threats.lookup import threat_model

READ_ONLY = (
    "an attack wrote to arena.fooled, arena.x or arena.labels. Only the verifier may mark an image as fooled:"
    " give points to arena.submit, and change only copies of the images"
)
VOTES = (15, 41, 101)
"""After so many passes of a randomised model, its votes on a point are counted."""
_CLEAR = 3.0
"""A majority is clear when it is this many standard deviations from a tie."""


class Verifier:
    """Judges the points that attacks propose for one block of samples, and writes its verdicts in `ledger`."""

    def __init__(self, model: AttackedModel, threat: Threat, x: Tensor, labels: Tensor, ledger: Ledger) -> None:
        self.model, self.threat, self.x, self.labels, self.ledger = model, threat_model(threat), x, labels, ledger
        self._fooled = ledger.fooled.clone()
        """The verdicts themselves. Attacks see the ledger's copy."""
        self._versions = self._present_versions()
        self.counterexamples = torch.zeros_like(x)
        """The rows of samples that are not fooled mean nothing."""
        self.accepted = 0

    def _present_versions(self) -> list[int]:
        """torch counts the writes to a tensor."""
        return [tensor._version for tensor in (self.ledger.fooled, self.x, self.labels)]

    def _mark(self, rows: Tensor) -> None:
        before = self.ledger.fooled._version
        self._fooled[rows] = self.ledger.fooled[rows] = True
        self._versions[0] += self.ledger.fooled._version - before

    def require_untouched(self) -> None:
        if self._present_versions() != self._versions or not torch.equal(self._fooled, self.ledger.fooled):
            raise MuonbenchError(READ_ONLY)

    @torch.no_grad()
    def classify(self) -> None:
        """The clean verdicts: a sample is fooled by its own image if the model misclassifies it, or rejects it."""
        rows = torch.arange(len(self.x), device=self.x.device)
        self._mark(rows[self._fools(rows, self.x, reject_class=None, clearly=False)])

    @torch.no_grad()
    def verify(self, rows: Tensor, points: Tensor, nearer: bool = False, clearly: bool = False) -> Tensor:
        """A point counts if, once the threat has made it admissible, the model as given misclassifies it.

        A sample that is fooled already is skipped, unless a `nearer` counterexample is wanted and this would be one.
        A randomised model must misclassify it in most passes, or `clearly` so. Returns which of the points counted.
        """
        counted, ledger = torch.zeros_like(rows, dtype=torch.bool), self.ledger
        if not len(rows):
            return counted
        points = points.detach().to(self.x).reshape(len(rows), -1)
        finite = points.isfinite().all(1)
        ledger.errored[rows[~finite]] = True
        places = (finite & (nearer | ~self._fooled[rows])).nonzero()[:, 0]
        if not len(places):
            return counted
        rows = rows[places]
        x = self.x[rows].view(-1, *self.model.shape)
        images = self.threat.admit(x.clone(), points[places].view_as(x).clamp(0, 1)).reshape(x.shape).clamp(0, 1)
        wrong = self._fools(rows, images.flatten(1), self.model.reject_class, clearly)
        rows, points, distances = rows[wrong], images.flatten(1)[wrong], self.threat.size(x, images)[wrong].float()
        # A sample may be here twice, and one write of both points could mix them. So only its nearest is written.
        known = ledger.distance[rows].tolist()
        nearest: dict[int, tuple[float, int]] = {}
        for place, (row, distance) in enumerate(zip(rows.tolist(), distances.tolist(), strict=True)):
            if distance <= nearest.get(row, (known[place],))[0]:
                nearest[row] = distance, place
        kept = torch.tensor([place for _, place in nearest.values()], dtype=torch.long, device=rows.device)
        self.counterexamples[rows[kept]], ledger.distance[rows[kept]] = points[kept], distances[kept]
        self.accepted += len(rows)
        self._mark(rows)
        counted[places[wrong]] = True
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
