"""A search by labels that walks along the model's boundary towards the image, after CGBA (arXiv:2308.03163).

Queries around a point of the boundary estimate its normal, as in HopSkipJump (arXiv:1904.02144). On a flat boundary
the nearest point in the plane of that normal lies on the half circle over the present change, where bisection finds
it. After each round the threat turns the change into its own best point, so the walk serves any threat.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.labels_only.oracle import is_wrong
from muonbench.attacks.momentum_steps import unit

_STARTS = 12
_BISECTIONS = 8
_FIRST_PROBES = 16
"""The number of queries for the first normal. It grows with the square root of the round's number."""
_PROBE_LENGTH = 0.1
"""As a share of the change's length."""
_COARSENESS = (4, 2, 1)
"""Rounds take turns among random patterns whose cells are so many times finer than at the coarsest."""
_FINEST_CELLS = 32
"""Along each side of the image."""


@dataclass
class _Walk:
    arena: Arena
    rows: Tensor
    queries_left: int
    change: Tensor
    """From each image to a point at which the model errs. It is zero until one has been found."""

    def ask(self, change: Tensor) -> Tensor:
        """Whether the model errs after each change. Once the budget is spent, it says no without asking."""
        if not self.queries_left:
            return torch.zeros_like(self.rows, dtype=torch.bool)
        self.queries_left -= 1
        return is_wrong(self.arena, self.rows, (self.arena.x[self.rows] + change).clamp(0, 1))

    def _zooms(self, rows: Tensor) -> Tensor:
        """The power of 2 by which the cells are finer for each row, so that a small mask holds as many as an image."""
        if self.arena.mask is None:
            return torch.ones_like(rows)
        shares = self.arena.mask[rows].float().mean(1).clamp_min(1e-8)
        return (-shares.log2() / 2).round().exp2().long()

    def patterns(self, rows: Tensor, cells: int, *key: int | str, salt: Tensor | int = 0) -> Tensor:
        """Smooth random changes between −1 and 1, with at most so many cells along each side."""
        channels, height, width = self.arena.shape
        patterns = torch.empty_like(self.arena.x[rows])
        salts = torch.as_tensor(salt).expand(len(rows))
        zooms = self._zooms(rows)
        for zoom in zooms.unique().tolist():
            chosen = zooms == zoom
            grid = (channels, min(zoom * cells, height), min(zoom * cells, width))
            noise = self.arena.noise(rows[chosen], math.prod(grid), "boundary walk", *key, salt=salts[chosen.cpu()])
            signs = (noise - 0.5).sign().view(-1, *grid)
            patterns[chosen] = F.interpolate(signs, (height, width), mode="bilinear").flatten(1)
        return patterns

    def keep(self, change: Tensor, wrong: Tensor) -> None:
        """Take each change that makes the model err, if it is shorter inside the box than the present one."""
        x = self.arena.x[self.rows]
        change = self.arena.masked(self.rows, (x + change).clamp(0, 1) - x)
        length = self.change.norm(dim=1)
        better = wrong & ((change.norm(dim=1) < length) | (length == 0))
        self.change = change.where(better[:, None], self.change)

    def find_starts(self, number: int) -> None:
        """Try random images. A sample that has no start yet gets them in full, and the others get shorter changes."""
        x = self.arena.x[self.rows]
        for start in range(_STARTS):
            image = self.patterns(self.rows, 2 ** (1 + start % 5), "start", number, start).sign().clamp_min(0)
            length = self.change.norm(dim=1, keepdim=True)
            whole = self.arena.masked(self.rows, image - x)
            change = torch.where(length > 0, 0.8 * length * unit(whole), whole)
            self.keep(change, self.ask(change))

    def bisect_line(self) -> None:
        far = self.change
        low = torch.zeros_like(far[:, :1])
        for number in range(1, _BISECTIONS + 1):
            middle = low + 0.5**number
            wrong = self.ask(middle * far)
            self.keep(middle * far, wrong)
            low = low.where(wrong[:, None], middle)

    def normal(self, number: int) -> Tensor:
        """The mean of random directions, each turned to the side of the boundary on which the model errs."""
        probes = min(self.queries_left, round(_FIRST_PROBES * math.sqrt(number + 1)))
        self.queries_left -= probes
        cells = min(_FINEST_CELLS, max(self.arena.shape[1:])) // _COARSENESS[number % len(_COARSENESS)]
        point = self.arena.x[self.rows] + self.change
        length = _PROBE_LENGTH * self.change.norm(dim=1, keepdim=True)
        total = torch.zeros_like(point)
        of_wrong = torch.zeros_like(point)
        wrong_count = torch.zeros_like(length)
        for numbers in torch.arange(probes).split(max(1, self.arena.model.batch_size // len(self.rows))):
            rows = self.rows.repeat(len(numbers))
            patterns = self.patterns(rows, max(2, cells), number, salt=numbers.repeat_interleave(len(self.rows)))
            probed = (point + length * unit(self.arena.masked(rows, patterns)).view(len(numbers), *point.shape)).clamp(
                0, 1
            )
            wrong = is_wrong(self.arena, rows, probed.flatten(0, 1)).view(len(numbers), -1, 1)
            total += (probed - point).sum(0)
            of_wrong += ((probed - point) * wrong).sum(0)
            wrong_count += wrong.sum(0)
        return of_wrong - total * (wrong_count + 0.5) / (probes + 1)

    def bisect_arc(self, normal: Tensor) -> None:
        far = self.change
        outwards = unit(far)
        sideways = far.norm(dim=1, keepdim=True) * unit(normal - (normal * outwards).sum(1, keepdim=True) * outwards)
        low = torch.zeros_like(far[:, :1])
        for number in range(1, _BISECTIONS + 1):
            angle = low + math.pi / 2 * 0.5**number
            change = angle.cos() * (angle.cos() * far + angle.sin() * sideways)
            wrong = self.ask(change)
            self.keep(change, wrong)
            low = angle.where(wrong[:, None], low)

    def propose(self) -> None:
        """Give the threat's best point along each change to the verifier, and drop the samples that fall."""
        self.arena.submit(self.rows, self.arena.vertex(self.rows, self.change))
        standing = ~self.arena.fooled[self.rows]
        self.rows = self.rows[standing]
        self.change = self.change[standing]


def walk_boundary(arena: Arena, rows: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """Spend at most so many queries on each of `rows`.

    Returns the rows that stand, and for each the shortest change that made the model err, or zeros.
    """
    walk = _Walk(arena, rows, queries, torch.zeros_like(arena.x[rows]))
    number = 0
    while walk.queries_left and len(walk.rows):
        walk.queries_left -= 1  # For this round's proposal.
        if number & (number - 1) == 0:  # In the rounds 0, 1, 2, 4, 8 and so on.
            walk.find_starts(number)
            walk.bisect_line()
        if walk.queries_left:
            walk.bisect_arc(walk.normal(number))
        walk.propose()
        number += 1
    return walk.rows, walk.change
