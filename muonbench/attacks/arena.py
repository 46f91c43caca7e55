"""What an attack sees: a block of samples under one threat, noise, and a way to query the model and propose points."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from muonbench.attacks.apgd_step import finite
from muonbench.attacks.attacked_model import AttackedModel
from muonbench.attacks.ledger import Ledger
from muonbench.attacks.losses import Loss, rivals
from muonbench.attacks.verifier import Verifier
from muonbench.norms.base import get_norm
from muonbench.runtime.randomness import uniform_rows
from muonbench.specs.threat import Threat


class Surrogate(Protocol):
    def examples(self, ids: Tensor, threat: Threat, recipe: str, craft: Callable[["Arena"], Tensor]) -> Tensor:
        """What `craft`, which `recipe` describes, makes of these samples on the surrogate model."""


def _ledger_column(name: str) -> Any:
    return property(lambda arena: getattr(arena.ledger, name), lambda arena, value: setattr(arena.ledger, name, value))


class Arena:
    """A block of correctly classified samples, and the ball around each in which an attack may search.

    Images are flat: `x` is (samples, pixels), and `x.view(-1, *shape)` gives the images back. Methods take `rows`, a
    tensor of positions in the block in which a sample may appear several times; `arena.rows` has each sample once.
    """

    fooled: Tensor = _ledger_column("fooled")
    """True for each sample that has a verified counterexample, and so needs no more work."""
    errored: Tensor = _ledger_column("errored")
    masked: Tensor = _ledger_column("masked")
    no_gradient: Tensor = _ledger_column("no_gradient")
    lowest_margin: Tensor = _ledger_column("lowest_margin")
    # Earlier names, which plug-ins may use.
    blind, closest = no_gradient, lowest_margin

    def __init__(
        self,
        target: AttackedModel,
        threat: Threat,
        ids: Tensor,
        images: Tensor,
        labels: Tensor,
        seed: int,
        surrogates: Sequence[Surrogate] = (),
    ) -> None:
        self.model = self.target = target
        self.threat, self.ids, self.seed, self.surrogates = threat, ids, seed, surrogates
        self.norm, self.radius, self.shape = get_norm(threat.norm), float(threat.radius), target.shape
        self.x, self.labels = images.flatten(1), labels
        self.rows = torch.arange(len(ids), device=labels.device)
        self.ledger = Ledger.blank(len(ids), labels.device)
        self._verifier = Verifier(target, threat, self.x, labels, self.ledger)
        self.counterexamples = self._verifier.counterexamples
        self.proposed = False
        """Whether the attack has offered the verifier anything. One that has not shows nothing about robustness."""

    def clean_logits(self) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.model.logits(part) for part in self.x.split(self.model.batch_size)])

    def likely_targets(self, count: int) -> Tensor:
        """For each sample, the wrong classes with the highest logits."""
        logits = self.clean_logits()
        return rivals(logits, self.labels).topk(min(count, logits.shape[1] - 1)).indices

    def noise(self, rows: Tensor, width: int, *key: int | str, salt: Tensor | int = 0) -> Tensor:
        """`width` uniform numbers a row. They depend on the seed, the key, the sample and its salt, not on the batch.

        Give each use its own `key`, and give a sample that is in `rows` several times a different `salt` each time.
        """
        ids = self.ids[rows.cpu()] + torch.as_tensor(salt).cpu() * 2**32
        return uniform_rows(ids, width, self.seed, *key).to(self.x.device)

    def random_start(self, rows: Tensor, *key: int | str, salt: Tensor | int = 0, reach: float = 1) -> Tensor:
        """For each row, a random point within `reach` times the radius."""
        noise = self.noise(rows, self.x.shape[1], *key, salt=salt)
        return self.norm.random_start(self.x[rows], reach * self.radius, noise)

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        """Positions in `rows`, a full batch at a time, leaving out the samples that are fooled by then."""
        waiting = torch.arange(len(rows), device=rows.device)
        while len(waiting := waiting[~self.fooled[rows[waiting]]]):
            yield waiting[: self.model.batch_size]
            waiting = waiting[self.model.batch_size :]

    def look(
        self,
        rows: Tensor,
        points: Tensor,
        loss: Loss,
        extra: Tensor | None = None,
        gradient: bool = True,
        inside: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The value of `loss(logits, labels, extra)` at each point, and its gradient with respect to the point.

        `extra` has a row for each point, and only the loss reads it; a targeted loss takes its target classes there.
        Points that look misclassified are submitted, unless `inside` is False, which says that they may lie outside
        the ball. A point whose logits are not finite is always submitted.
        """
        labels = self.labels[rows]
        values, margins, slope = self.model.look(points, labels, loss, labels if extra is None else extra, gradient)
        if gradient:
            steepness = torch.linalg.vector_norm(slope, 1, dim=1)
            useless = ~((steepness > 0) & steepness.isfinite())
            if useless.any():
                self.no_gradient[rows[useless]] = True
                slope = finite(values, slope)[1]
        if inside:
            self.proposed = True
            self.lowest_margin.scatter_reduce_(0, rows, margins.nan_to_num(0.0), "amin")
            suspect = ~((margins > self.model.slack) & margins.isfinite())
        else:
            suspect = ~margins.isfinite()
        self._verifier.verify(rows[suspect], points[suspect])
        return values.nan_to_num(-torch.inf, torch.inf, -torch.inf), slope

    def submit(self, rows: Tensor, points: Tensor) -> None:
        """Propose a point for each row. The verifier moves it into the ball and the box, and then judges it."""
        self.proposed = True
        self._verifier.verify(rows, points)
