"""An arena that holds any attack to a number of queries for each sample."""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import Loss
from muonbench.arena.repeats import earlier_repeats


class RationedArena(Arena):
    """Past a sample's ration the model is not asked: the attack sees the clean logits again, and no point counts."""

    def __init__(self, plain: Arena, ration: int, searches_a_twin: bool) -> None:
        """An attack that `searches_a_twin` spends queries only on verdicts."""
        samples = plain.ids, plain.x, plain.labels
        mask = plain.mask_of(plain.rows)
        super().__init__(plain.model, plain.threat, *samples, plain.seed, plain.surrogates, plain.interior, mask)
        self.left = torch.full_like(self.labels, ration)
        self._searches_a_twin = searches_a_twin

    def _pay(self, rows: Tensor) -> Tensor:
        """Takes a query for each of `rows`, in which a sample may be many times. Returns which of them got one."""
        is_paid = earlier_repeats(rows) < self.left[rows]
        self.left -= rows[is_paid].bincount(minlength=len(self.left))
        return is_paid

    def affordable(self, rows: Tensor, wanted: int) -> int:
        return min(wanted, int(self.left[rows].min())) if len(rows) else wanted

    def _verify(self, rows: Tensor, points: Tensor, nearer: bool = False, clearly: bool = False) -> Tensor:
        is_paid = self._pay(rows)
        counted = torch.zeros_like(is_paid)
        counted[is_paid] = super()._verify(rows[is_paid], points.to(rows.device)[is_paid], nearer, clearly)
        return counted

    def logits(self, rows: Tensor, points: Tensor) -> Tensor:
        if self._searches_a_twin:
            return super().logits(rows, points)
        is_paid = self._pay(rows)
        if is_paid.all():
            return super().logits(rows, points)
        logits = self.clean_logits()[rows]
        if is_paid.any():
            logits[is_paid] = super().logits(rows[is_paid], points[is_paid])
        return logits

    def clean_logits(self) -> Tensor:
        """Their query is paid for in advance, as they stand in for every answer past the ration."""
        if self._clean_logits is None and not self._searches_a_twin:
            self.left += 1
        return super().clean_logits()

    def look(
        self,
        rows: Tensor,
        points: Tensor,
        loss: Loss,
        extra: Tensor | None = None,
        gradient: bool = True,
        inside: bool = True,
    ) -> tuple[Tensor, Tensor]:
        if self._searches_a_twin:
            return super().look(rows, points, loss, extra, gradient, inside)
        # A sample keeps its last query for the verifier, which must see a point that looks like a break.
        self.left -= 1
        is_paid = self._pay(rows)
        self.left += 1
        self.proposed |= inside
        values = points.new_full((len(rows),), -torch.inf)
        if is_paid.any():
            paid_extra = None if extra is None else extra[is_paid]
            values[is_paid] = super().look(rows[is_paid], points[is_paid], loss, paid_extra, False, inside)[0]
        return values, torch.zeros_like(points) if gradient else points.new_empty(0)
