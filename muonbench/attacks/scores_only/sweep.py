"""A search on gradients that it estimates from scores, while it moves.

One query along a pattern shows that pattern's slope for every class. After each handful of patterns, the search tries
the threat's linear optimum for the estimate so far, and measures the next handful on the way there. When it has been
through all patterns, it begins again. The estimate serves any threat that has a linear optimum.
"""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.scores_only.cosines import CosineBasis

_HANDFULS = 24
"""In one pass through the patterns."""
_LEAST_HANDFUL = 32
_TARGETS = 9
_TRIED = 2
"""The number of classes whose optima are tried after each handful."""
_STEPS = (0.001, 0.004, 0.016, 0.06)
"""The most that a query moves a pixel. Kinks spoil long steps, and rounding in the model short ones."""
_STEP_TRIALS = 4
_COARSE_STEP = 0.03
"""For a model that rounds its scores, whose noise would decide those trials."""
_FIRST_SHARE = 0.6
_LATER_SHARE = 0.9
"""The shares of the way to the best optimum at which the first pass and the later ones measure."""
_NEW_WEIGHT = 0.5
"""The weight of the new value when a slope is measured again."""
_UNDERFLOW = 80.0
"""A logit so far under the highest is the logarithm of a probability of 0."""
_VISIBLE_MARGIN = 2.0
_WIDEST_CHANGE = 0.5
_BISECTIONS = 6
"""Where probabilities are rounded to 0, a ray is bisected until the margin is under `_VISIBLE_MARGIN`."""


class Sweep:
    """The search for one sample. It goes on from where it stopped."""

    def __init__(self, arena: Arena, row: Tensor, patterns: int) -> None:
        """`row` has one entry. The estimate is made of at most so many `patterns`."""
        self.row = row
        mask = arena.mask_of(row)
        self.basis = CosineBasis(arena.shape, None if mask is None else mask[0, 0], patterns, row.device)
        self.handful = min(len(self.basis), max(_LEAST_HANDFUL, len(self.basis) // _HANDFULS))
        self.targets = arena.likely_targets(_TARGETS)[row][0]
        self.slopes = arena.x.new_zeros(len(self.targets), len(self.basis))
        self.measured = 0
        self.queries = 0
        self.step: float | None = None
        self.heading = arena.x[row]
        """The latest optimum."""
        self.best = arena.x[row]
        self.best_loss = -arena.ledger.clean_margin[row]
        self.gradient = torch.zeros_like(self.best)
        clean = arena.clean_logits()[row][0]
        rivals = clean[self.targets]
        self.is_coarse = arena.model.probabilities and bool(rivals.min() < clean.max() - _UNDERFLOW)
        """Whether small probabilities are rounded to 0. It then measures near the boundary, where they are not."""

    def _leads(self, arena: Arena, points: Tensor) -> Tensor:
        """The lead of each target over the true class."""
        self.queries += len(points)
        logits = arena.logits(self.row.expand(len(points)), points)
        if arena.model.probabilities:  # A probability that was rounded to 0 is just under the least one that is not.
            is_shown = logits > logits.amax(1, keepdim=True) - _UNDERFLOW
            logits = logits.where(is_shown, logits[is_shown].min() - 1)
        return (logits[:, self.targets] - logits[:, arena.labels[self.row]]).nan_to_num(0.0, 0.0, 0.0)

    def _moves(self, numbers: Tensor, step: float) -> Tensor:
        return self.basis.patterns(numbers) * (step / self.basis.peak)

    def _straightest_step(self, arena: Arena, centre: Tensor) -> float:
        """The step over which the scores are most like a straight line, both ways along a few patterns."""
        numbers = torch.linspace(0, len(self.basis) // 4, _STEP_TRIALS, device=centre.device).long()
        bends = []
        for step in _STEPS:
            inside = centre.clamp(step, 1 - step)
            moves = self._moves(numbers, step)
            leads = self._leads(arena, torch.cat([inside, inside + moves, inside - moves]).clamp(0, 1))
            forth, back = (leads[1:] - leads[:1]).chunk(2)
            rise = float((forth - back).norm())
            bends.append(float((forth + back).norm()) / rise if rise else torch.inf)
        # Of steps that are equally straight, the longest is the least moved by rounding.
        return max(step for step, bend in zip(_STEPS, bends, strict=True) if bend <= max(min(bends), 0.05))

    def _visible_point(self, arena: Arena) -> Tensor:
        """A point along the present change, however far out, at which a rival has a score."""
        x = arena.x[self.row]
        change = self.heading - x
        if not change.any():
            dice = arena.noise(self.row, len(self.basis), "sweep", self.queries) - 0.5
            change = self.basis.images(dice / (1 + torch.arange(len(self.basis), device=x.device)).sqrt())
        change = change * (_WIDEST_CHANGE / change.square().mean().sqrt().clamp_min(1e-30))
        near = 1 / 256
        far = 1.0
        for _ in range(_BISECTIONS):
            middle = (near * far) ** 0.5
            point = (x + middle * change).clamp(0, 1)
            self.queries += 1
            logits = arena.logits(self.row, point)
            lead = float(carlini_wagner(logits, arena.labels[self.row], arena.labels[self.row]))
            if abs(lead) < _VISIBLE_MARGIN:
                break
            near, far = (middle, far) if lead < 0 else (near, middle)
        return point

    def _centre(self, arena: Arena) -> Tensor:
        if self.is_coarse and self.best_loss < -_VISIBLE_MARGIN:
            return self._visible_point(arena)
        return arena.x[self.row].lerp(self.heading, _FIRST_SHARE if self.measured < len(self.basis) else _LATER_SHARE)

    def _measure(self, arena: Arena, centre: Tensor, step: float, count: int) -> Tensor:
        """Takes the slopes of the next patterns into the estimate, and returns the leads at `centre`."""
        numbers = torch.arange(self.measured, self.measured + count, device=centre.device)
        weights = torch.where(numbers < len(self.basis), 1.0, _NEW_WEIGHT)
        numbers %= len(self.basis)
        # With random signs, the model's curvature adds noise to the estimate, and no bias.
        signs = (arena.noise(self.row, count, "sweep signs", self.measured)[0] - 0.5).sign()
        points = torch.addcmul(centre, signs[:, None], self._moves(numbers, step)).clamp_(0, 1)
        leads = self._leads(arena, torch.cat([centre, points]))
        # Their mean is a steadier base than one query, if the model rounds.
        base = leads.mean(0) if self.is_coarse else leads[0]
        slopes = (leads[1:] - base).T * signs * (self.basis.peak / step)
        self.slopes[:, numbers] = self.slopes[:, numbers].lerp(slopes, weights)
        self.measured += count
        if self.measured < len(self.basis):
            self.basis.reorder(self.slopes[:, : self.measured].square().mean(0))
        return leads[0]

    def _try_optima(self, arena: Arena, centre: Tensor, leads: Tensor) -> None:
        gradients = self.basis.images(self.slopes)
        optima = arena.vertex(self.row.expand(len(gradients)), gradients)
        forecasts = leads + torch.linalg.vecdot(gradients, optima - centre)
        chosen = forecasts.topk(min(_TRIED, len(forecasts))).indices
        losses, _ = arena.look(self.row.expand(len(chosen)), optima[chosen], carlini_wagner, gradient=False)
        self.queries += len(chosen)
        winner = chosen[losses.argmax()]
        self.heading = optima[winner, None]
        self.gradient = gradients[winner, None]
        if losses.max() >= self.best_loss:
            self.best = self.heading
            self.best_loss = losses.max()[None]

    def run(self, arena: Arena, queries: int) -> None:
        """Spend up to so many more queries."""
        end = self.queries + queries
        choosing = 0 if self.step else len(_STEPS) * (1 + 2 * _STEP_TRIALS)
        if queries < 4 * choosing or self.is_coarse:
            self.step = self.step or (_COARSE_STEP if self.is_coarse else _STEPS[1])
        overhead = 1 + _TRIED + _BISECTIONS * self.is_coarse
        while end - self.queries > overhead and not arena.fooled[self.row]:
            room = end - self.queries - overhead
            centre = self._centre(arena)
            if self.step is None:
                self.step = self._straightest_step(arena, centre)
                room -= choosing
            centre = centre.clamp(self.step, 1 - self.step)
            self._try_optima(arena, centre, self._measure(arena, centre, self.step, min(self.handful, room)))
