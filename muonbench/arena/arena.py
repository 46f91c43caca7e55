"""What an attack sees: a block of samples under one threat, noise, and a way to query the model and propose points."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel, Look
from muonbench.arena.criterion import counted, is_break, judged_logits, most_targets
from muonbench.arena.interior import Interior
from muonbench.arena.ledger import Ledger
from muonbench.arena.losses import Loss, carlini_wagner, finite, margin, rivals
from muonbench.arena.lowest_points import LowestPoints
from muonbench.arena.verifier import READ_ONLY, Verifier
from muonbench.errors import MuonbenchError
from muonbench.formats.threat import Threat
from muonbench.runtime.randomness import uniform_rows
from muonbench.threats.masked import with_mask
from muonbench.threats.norm import Norm, Radius, get_norm, may_stop_early
from muonbench.threats.sparse import redrawn_within


class Surrogate(Protocol):
    def examples(self, ids: Tensor, threat: Threat, recipe: str, craft: Callable[["Arena"], Tensor]) -> Tensor:
        """What `craft`, which `recipe` describes, makes of these samples on the surrogate model."""


def _ledger_column(name: str) -> Any:
    return property(lambda arena: getattr(arena.ledger, name), lambda arena, value: setattr(arena.ledger, name, value))


class Arena:
    """A block of correctly classified samples, and the threat under which an attack may search.

    Images are flat: `x` is (samples, pixels), and `x.view(-1, *shape)` gives the images back. Methods take `rows`, a
    tensor of positions in the block in which a sample may appear several times; `arena.rows` has each sample once.

    The arena holds every attack to the question. Under a mask, the model gets the image's own pixels outside it, so no
    gradient, vertex or random start leaves it. In the logits, the label stands for every answer that is no break.
    """

    errored: Tensor = _ledger_column("errored")
    no_gradient: Tensor = _ledger_column("no_gradient")
    lowest_margin: Tensor = _ledger_column("lowest_margin")

    def __init__(
        self,
        model: AttackedModel,
        threat: Threat,
        ids: Tensor,
        images: Tensor,
        labels: Tensor,
        seed: int,
        surrogates: Sequence[Surrogate] = (),
        interior: Interior | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """`mask` is (samples, 1, height, width), and True where a pixel may change."""
        self.model = model
        self.interior = interior or Interior()
        self.threat, self.ids, self.seed, self.surrogates = threat, ids, seed, surrogates
        self.radius, self.shape = float(threat.radius), model.shape
        self.x, self.labels = images.flatten(1), labels
        self.rows = torch.arange(len(ids), device=labels.device)
        self.ledger = Ledger.blank(len(ids), labels.device)
        self._pixel_mask = mask
        self.mask = None if mask is None else mask.expand(-1, *self.shape).flatten(1)
        """In the shape of `x`."""
        self._verifier = Verifier(model, threat, self.x, labels, self.ledger, mask)
        self.threat_model = self._verifier.threat
        self.counterexamples = self._verifier.counterexamples
        self._lowest_points = LowestPoints(self.x) if model.eot or model.runtime.precision == "bf16" else None
        self._clean_logits: Tensor | None = None
        self.own_radii: Tensor | None = None
        """(samples, 1), in an arena that `narrowed` has made."""
        self.proposed = False
        """Whether the attack has offered the verifier anything. One that has not shows nothing about robustness."""

    @cached_property
    def norm(self) -> Norm:
        """With `radius`, for a ball."""
        return get_norm(self.threat.norm)

    @cached_property
    def change_of_a_pixel(self) -> float:
        """In a ball: the root mean square of a usual perturbation of the whole radius."""
        grey = torch.full((1, self.x.shape[1]), 0.5)
        change = self.norm.vertex(grey, torch.linspace(1, 2, grey.shape[1])[None], self.radius) - grey
        return float(change.square().mean().sqrt())

    def radii(self, rows: Tensor) -> Radius:
        """`radius`, or a column of radii in a narrowed arena."""
        return self.radius if self.own_radii is None else self.own_radii[rows]

    def mask_of(self, rows: Tensor) -> Tensor | None:
        """(rows, 1, height, width), if there is a mask."""
        return None if self._pixel_mask is None else self._pixel_mask[rows]

    def masked(self, rows: Tensor, change: Tensor) -> Tensor:
        """A flat change or gradient, with zeros outside the mask."""
        return change if self.mask is None else change.where(self.mask[rows], 0)

    def confined(self, rows: Tensor, points: Tensor) -> Tensor:
        """Flat points, with the image's own pixels outside the mask."""
        return points if self.mask is None else points.reshape(len(rows), -1).where(self.mask[rows], self.x[rows])

    def pixels_in_mask(self, rows: Tensor, pixels: Tensor, dice: Tensor) -> Tensor:
        """`pixels` count row by row. Each that is outside the mask is drawn again inside it, by one of `dice`."""
        mask = self.mask_of(rows)
        return pixels if mask is None else redrawn_within(mask.flatten(1), pixels, dice)

    def part(self, rows: Tensor, model: AttackedModel | None = None) -> "Arena":
        """A fresh arena with these samples, under the same threat and mask. It may have another view of the model."""
        samples = self.ids[rows.cpu()], self.x[rows], self.labels[rows]
        return Arena(model or self.model, self.threat, *samples, self.seed, mask=self.mask_of(rows))

    def narrowed(self, rows: Tensor, radii: Tensor) -> "Arena":
        """A fresh arena, in which the race searches each of these samples within a smaller radius of its own."""
        arena = self.part(rows)
        arena.own_radii = radii[:, None]
        return arena

    @property
    def fooled(self) -> Tensor:
        """True for each sample that has a verified counterexample, and so needs no more work."""
        return self.ledger.fooled

    @fooled.setter
    def fooled(self, _: Tensor) -> None:
        raise MuonbenchError(READ_ONLY)

    @property
    def falls(self) -> int:
        """The counterexamples so far. While it stays the same, so does `fooled`, and reading it waits for no device."""
        return self._verifier.accepted

    def logits(self, rows: Tensor, points: Tensor) -> Tensor:
        """As the losses see them, without gradients. Nothing is submitted."""
        points = self.confined(rows, points)
        with torch.no_grad():
            logits = torch.cat([self.model.logits(part) for part in points.split(self.model.batch_size)])
        return judged_logits(self.model.criterion, logits, self.labels[rows])

    def clean_logits(self) -> Tensor:
        if self._clean_logits is None:
            self._clean_logits = self.logits(self.rows, self.x)
            self.ledger.clean_margin = margin(self._clean_logits, self.labels)
        return self._clean_logits.clone()

    def likely_targets(self, count: int) -> Tensor:
        """For each sample, the classes with the highest logits among those that would be a break.

        A sample that has fewer such classes than another gets harmless ones last, which `is_target` tells apart.
        """
        logits = self.clean_logits()
        count = min(count, most_targets(self.model.criterion, logits.shape[1]))
        return rivals(logits, self.labels).topk(count).indices

    def is_target(self, rows: Tensor, classes: Tensor) -> Tensor:
        """Whether each class would be a break for its row."""
        outputs = (self.clean_logits() if self._clean_logits is None else self._clean_logits).shape[1]
        return is_break(self.model.criterion, self.labels[rows], classes, outputs)

    def noise(self, rows: Tensor, width: int, *key: int | str, salt: Tensor | int = 0) -> Tensor:
        """`width` uniform numbers a row. They depend on the seed, the key, the sample and its salt, not on the batch.

        Give each use its own `key`, and give a sample that is in `rows` several times a different `salt` each time.
        """
        ids = self.ids[rows.cpu()] + torch.as_tensor(salt).cpu() * 2**32
        return uniform_rows(ids, width, self.seed, *key, device=self.x.device)

    def random_start(self, rows: Tensor, *key: int | str, salt: Tensor | int = 0, reach: float = 1) -> Tensor:
        """For each row, a random admissible point; in a ball, one within `reach` times the radius."""
        noise = self.noise(rows, self.x.shape[1], *key, salt=salt)
        x = self.x[rows]
        if not self.threat.is_ball:
            threat = with_mask(self.threat_model, self.mask_of(rows))
            return threat.random_start(x.view(-1, *self.shape), noise.view(-1, *self.shape)).flatten(1)
        if self.mask is not None:  # The middle of the noise's range moves nothing, so the mask gets the whole radius.
            noise = noise.where(self.mask[rows], 0.5)
        radii = reach * self.radii(rows)
        if not isinstance(radii, Tensor):
            return self.confined(rows, self.norm.random_start(x, radii, noise))
        return self.norm.project(x, self.confined(rows, self.norm.random_start(x, float(radii.max()), noise)), radii)

    def vertex(self, rows: Tensor, gradient: Tensor) -> Tensor:
        """For each row, the admissible point at which a linear function with this flat gradient is largest."""
        x = self.x[rows]
        if self.threat.is_ball:
            return self.norm.vertex(x, self.masked(rows, gradient), self.radii(rows))
        threat = with_mask(self.threat_model, self.mask_of(rows))
        return threat.vertex(x.view(-1, *self.shape), gradient.reshape(-1, *self.shape)).flatten(1)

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
        points = self.confined(rows, points)
        look = self.model.look(points, labels, loss, labels if extra is None else extra, gradient)
        slope = self._usable(rows, look.loss, look.gradient) if gradient else look.gradient
        suspect = ~(look.margin.abs() < torch.inf)  # `isfinite` is four operations.
        if inside:
            self.proposed = True
            self._note_lowest(rows, points, look)
            suspect |= look.margin <= self.model.slack
        if len(places := suspect.nonzero()[:, 0]):  # A step's one wait for the device.
            self._verify(rows[places], points[places], clearly=True)
        return look.loss.nan_to_num(-torch.inf, torch.inf, -torch.inf), slope

    def _usable(self, rows: Tensor, loss: Tensor, slope: Tensor) -> Tensor:
        slope = self.masked(rows, slope)
        steepness = torch.linalg.vector_norm(slope, 1, dim=1)
        useless = ~((steepness > 0) & (steepness < torch.inf))
        self.no_gradient.index_put_((rows,), useless, accumulate=True)
        return finite(loss, slope)[1] if not may_stop_early(useless) or useless.any() else slope

    def slopes(self, rows: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """At the images of one batch of rows, for each column of `targets`: that class's lead over the true one, and
        its gradient. The columns share a forward pass."""
        for lead, slope in self.model.slopes(self.x[rows], self.labels[rows], targets):
            yield lead.nan_to_num(-torch.inf, torch.inf, -torch.inf), self._usable(rows, lead, slope)

    def leads_over_harmless(self, rows: Tensor, points: Tensor, targets: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """At one batch of points: each target's leads (rows, classes) over the highest of the classes that are no
        break, and their gradients (rows, classes, pixels). A row that has fewer such classes repeats its first."""
        criterion = self.model.criterion
        points = self.confined(rows, points)
        with self.model.counting_every_mistake():
            logits = self.logits(rows, points).nan_to_num(0.0)
            counts = counted(criterion, self.labels[rows], logits.shape[1])
            count = min(most, int((~counts).sum(1).max()))
            classes = logits.masked_fill(counts, -torch.inf).topk(count).indices
            classes = classes[:, :1].where(counts.gather(1, classes), classes)
            found = [finite(-lead, -slope) for lead, slope in self.model.slopes(points, targets, classes)]
        leads = torch.stack([lead for lead, _ in found], 1)
        return leads.nan_to_num(0.0, 0.0, 0.0), torch.stack([self.masked(rows, slope) for _, slope in found], 1)

    def _note_lowest(self, rows: Tensor, points: Tensor, look: Look) -> None:
        margins = look.margin.nan_to_num(0.0)
        if self._lowest_points and self.model.in_bf16:
            self._lowest_points.note(rows, points, margins)
            return
        self.lowest_margin.scatter_reduce_(0, rows, margins, "amin")
        if self._lowest_points and self.model.eot:
            lowest = margins <= self.lowest_margin[rows]
            self._lowest_points.note(rows, points, margins.where(lowest, torch.inf))

    def submit(self, rows: Tensor, points: Tensor, nearer: bool = False) -> Tensor:
        """Propose a point for each row. The verifier makes it admissible, and then judges it.

        Returns which points fool the model. Those of samples that are fooled already are not judged, unless a `nearer`
        counterexample is wanted.
        """
        self.proposed = True
        return self._verify(rows, points, nearer)

    def _verify(self, rows: Tensor, points: Tensor, nearer: bool = False, clearly: bool = False) -> Tensor:
        return self._verifier.verify(rows, points, nearer, clearly)

    def affordable(self, rows: Tensor, wanted: int) -> int:
        """How many of these queries each of `rows` can still have. Only a black box has a limit."""
        return wanted

    def finish(self) -> None:
        """After the attack, take a second look at the point where each survivor's margin seemed lowest.

        On a randomised model, `look` ends the attack on a sample only for a clear majority of errors, so that point
        gets one vote in which any majority counts. The lowest of many margins in bf16 is lower than the truth, and
        would hide what a later search gains, so the ledger gets that point's margin in fp32.
        """
        if self._lowest_points:
            rows, points = self._lowest_points.found()
            with self.model.in_fp32():
                for batch in self.batches(rows):
                    if self.model.eot:
                        self.submit(rows[batch], points[batch])
                    else:
                        self.look(rows[batch], points[batch], carlini_wagner, gradient=False)
        self._verifier.require_untouched()
