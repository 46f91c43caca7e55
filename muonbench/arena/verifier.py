"""The only code that marks a sample as fooled."""

from itertools import pairwise

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.criterion import is_break
from muonbench.arena.ledger import Ledger
from muonbench.errors import MuonbenchError
from muonbench.formats.criterion import Criterion
from muonbench.formats.threat import Threat
from muonbench.threats.lookup import threat_model
from muonbench.threats.masked import with_mask

READ_ONLY = (
    "an attack wrote to arena.fooled, arena.x or arena.labels. Only the verifier may mark an image as fooled:"
    " give points to arena.submit, and change only copies of the images"
)
VOTES = (15, 41, 101)
"""After so many passes of a randomised model, its votes on a point are counted."""
_CLEAR = 3.0
"""A majority is clear when it is this many standard deviations from a tie."""
_HARMLESS = -1


class Verifier:
    """Judges the points that attacks propose for one block of samples, and writes its verdicts in `ledger`."""

    def __init__(
        self,
        model: AttackedModel,
        threat: Threat,
        x: Tensor,
        labels: Tensor,
        ledger: Ledger,
        mask: Tensor | None = None,
    ) -> None:
        """`mask` is (samples, 1, height, width), and True where a pixel may change."""
        self.model = model
        self.threat = threat_model(threat)
        self.x = x
        self.labels = labels
        self.ledger = ledger
        self._mask = None if mask is None else mask.clone()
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
    def classify(self, criterion: Criterion) -> None:
        """The clean verdicts: a sample is fooled by its own image if the model's answer is a break."""
        rows = torch.arange(len(self.x), device=self.x.device)
        self._mark(rows[self._mistakes(rows, self.x, criterion, clearly=False) != _HARMLESS])

    @torch.no_grad()
    def verify(self, rows: Tensor, points: Tensor, nearer: bool = False, clearly: bool = False) -> Tensor:
        """A point counts if, once the threat and the mask have made it admissible, the model's own answer is a break.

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
        threat = with_mask(self.threat, None if self._mask is None else self._mask[rows])
        images = threat.admit(x.clone(), points[places].view_as(x).clamp(0, 1)).reshape(x.shape).clamp(0, 1)
        predicted = self._mistakes(rows, images.flatten(1), self.model.criterion, clearly)
        wrong = predicted != _HARMLESS
        rows, points, distances = rows[wrong], images.flatten(1)[wrong], self.threat.size(x, images)[wrong].float()
        # A sample may be here twice, and one write of both points could mix them. So only its nearest is written.
        known = ledger.distance[rows].tolist()
        nearest: dict[int, tuple[float, int]] = {}
        for place, (row, distance) in enumerate(zip(rows.tolist(), distances.tolist(), strict=True)):
            if distance <= nearest.get(row, (known[place],))[0]:
                nearest[row] = distance, place
        kept = torch.tensor([place for _, place in nearest.values()], dtype=torch.long, device=rows.device)
        self.counterexamples[rows[kept]], ledger.distance[rows[kept]] = points[kept], distances[kept]
        ledger.predicted[rows[kept]] = predicted[wrong][kept]
        self.accepted += len(rows)
        self._mark(rows)
        counted[places[wrong]] = True
        return counted

    def _mistakes_once(self, rows: Tensor, points: Tensor, criterion: Criterion) -> Tensor:
        logits = self.model.true_logits(points)
        finite = logits.isfinite().all(1)
        predicted = logits.argmax(1)
        self.ledger.errored[rows[~finite]] = True
        return predicted.where(finite & is_break(criterion, self.labels[rows], predicted, logits.shape[1]), _HARMLESS)

    def _mistakes(self, rows: Tensor, points: Tensor, criterion: Criterion, clearly: bool) -> Tensor:
        """The class that the model gives each point if that is a break, and else `_HARMLESS`.

        For a randomised model, fresh passes vote, until the majority is clear or all rounds are over.
        """
        if not self.model.eot:
            return self._mistakes_once(rows, points, criterion)
        answers = rows.new_full((len(rows), VOTES[-1]), _HARMLESS)
        lead = torch.zeros_like(rows)
        undecided = torch.arange(len(rows), device=rows.device)
        for before, votes in pairwise((0, *VOTES)):
            for number in range(before, votes):
                answer = self._mistakes_once(rows[undecided], points[undecided], criterion)
                answers[undecided, number] = answer
                lead[undecided] += 2 * (answer != _HARMLESS) - 1
            undecided = undecided[lead[undecided].abs() <= _CLEAR * votes**0.5]
            if not len(undecided):
                break
        fools = lead > 0
        fools[undecided] &= not clearly
        agreeing = (answers[:, :, None] == answers[:, None]).sum(2).masked_fill(answers == _HARMLESS, 0)
        return answers.gather(1, agreeing.argmax(1, keepdim=True))[:, 0].where(fools, _HARMLESS)
