"""A block of samples under one threat, and the one verifier that decides whether a point fools the model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from muonbench.attacks.apgd_step import finite
from muonbench.attacks.losses import Loss, rivals
from muonbench.attacks.target import Target
from muonbench.norms.base import Norm, get_norm
from muonbench.runtime.randomness import uniform_rows
from muonbench.specs.threat import Threat

TOLERANCE = 1e-7
"""x + radius may round outwards in float32, by half of this."""


class Surrogate(Protocol):
    def examples(self, ids: Tensor, threat: Threat, recipe: str, craft: Callable[["Arena"], Tensor]) -> Tensor:
        """What `craft`, which `recipe` describes, makes of these samples on the surrogate model."""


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


class Arena:
    """`x` is (samples, pixels), and `shape` unflattens a row. `rows` index the samples, with repeats."""

    def __init__(
        self,
        target: Target,
        threat: Threat,
        ids: Tensor,
        images: Tensor,
        labels: Tensor,
        seed: int,
        surrogates: Sequence[Surrogate] = (),
    ) -> None:
        self.target, self.threat, self.ids, self.seed, self.surrogates = target, threat, ids, seed, surrogates
        self.norm, self.radius, self.shape = get_norm(threat.norm), float(threat.radius), target.shape
        self.x, self.labels = images.flatten(1), labels
        self.rows = torch.arange(len(ids), device=labels.device)
        self.counterexamples = torch.zeros_like(self.x)
        self.fooled = torch.zeros_like(labels, dtype=torch.bool)
        self.errored = torch.zeros_like(self.fooled)
        """An attack proposed a NaN, or the model gave one."""
        self.blind = torch.zeros_like(self.fooled)
        """A gradient was zero or not finite."""
        self.masked = torch.zeros_like(self.fooled)
        """Random search did better than the gradients."""
        self.closest = torch.full_like(self.x[:, 0], torch.inf)
        """The lowest margin seen inside the ball."""

    def clean_logits(self) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.target.logits(part) for part in self.x.split(self.target.batch_size)])

    def likely_targets(self, count: int) -> Tensor:
        """For each sample, the wrong classes with the highest logits."""
        logits = self.clean_logits()
        return rivals(logits, self.labels).topk(min(count, logits.shape[1] - 1)).indices

    def noise(self, rows: Tensor, width: int, *key: int | str, salt: Tensor | int = 0) -> Tensor:
        """Uniform noise that depends on the seed, the key, the sample and its salt, and not on the batch."""
        ids = self.ids[rows.cpu()] + torch.as_tensor(salt).cpu() * 2**32
        return uniform_rows(ids, width, self.seed, *key).to(self.x.device)

    def random_start(self, rows: Tensor, *key: int | str, salt: Tensor | int = 0, reach: float = 1) -> Tensor:
        noise = self.noise(rows, self.x.shape[1], *key, salt=salt)
        return self.norm.random_start(self.x[rows], reach * self.radius, noise)

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        """Positions in `rows`, a full batch at a time, leaving out the samples that have fallen by then."""
        waiting = torch.arange(len(rows), device=rows.device)
        while len(waiting := waiting[~self.fooled[rows[waiting]]]):
            yield waiting[: self.target.batch_size]
            waiting = waiting[self.target.batch_size :]

    def look(
        self, rows: Tensor, points: Tensor, loss: Loss, extra: Tensor, gradient: bool = True, inside: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient. It submits points with broken logits and, if `inside`, misclassified ones."""
        values, margins, slope = self.target.look(points, self.labels[rows], loss, extra, gradient)
        if gradient:
            steepness = torch.linalg.vector_norm(slope, 1, dim=1)
            useless = ~((steepness > 0) & steepness.isfinite())
            if useless.any():
                self.blind[rows[useless]] = True
                slope = finite(values, slope)[1]
        if inside:
            self.closest.scatter_reduce_(0, rows, margins.nan_to_num(0.0), "amin")
            suspect = ~((margins > self.target.slack) & margins.isfinite())
        else:
            suspect = ~margins.isfinite()
        self.submit(rows[suspect], points[suspect])
        return values.nan_to_num(-torch.inf, torch.inf, -torch.inf), slope

    @torch.no_grad()
    def submit(self, rows: Tensor, points: Tensor) -> None:
        """The verifier. A point counts if, put inside ball ∩ box, it is misclassified by the model as given."""
        if not len(rows):
            return
        points = points.detach().to(self.x).reshape(len(rows), -1)
        sound = points.isfinite().all(1)
        self.errored[rows[~sound]] = True
        wanted = sound & ~self.fooled[rows]
        rows, points = rows[wanted], points[wanted]
        if not len(rows):
            return
        points = into_ball(self.norm, self.x[rows], points, self.radius)
        logits = self.target.true_logits(points)
        sound = logits.isfinite().all(1)
        self.errored[rows[~sound]] = True
        wrong = sound & (logits.argmax(1) != self.labels[rows])
        # One by one: a sample may be here twice, and a batched write could mix two points.
        for row, point in zip(rows[wrong].tolist(), points[wrong], strict=True):
            self.counterexamples[row] = point
        self.fooled[rows[wrong]] = True
