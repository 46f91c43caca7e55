"""What `muonbench.evaluate` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, reduce
from itertools import islice
from operator import and_
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from muonbench.data.images import Arrays, Images
from muonbench.errors import MuonbenchError, unknown
from muonbench.evaluation.engine import Evaluation
from muonbench.formats.masks import members
from muonbench.formats.metrics import Metric
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat, format_radius, norm_name
from muonbench.reporting.rows import sample_rows
from muonbench.reporting.summary import accuracy_table, explained

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Blocks = Iterable[tuple[Threat, Tensor, Tensor]]
"""Counterexamples, a block at a time: their threat, their sample ids and their images."""


@dataclass
class Counterexamples:
    """The images of an evaluation, and what the attacks made of them."""

    images: Images
    source: list[tuple[Threat, Tensor, Tensor]] | Callable[[Threat], Blocks]
    """All the blocks, or a function that reads those of one threat from the disk."""
    scratch: object = None
    """The temporary folder that the function reads, which lasts as long as this does."""

    @classmethod
    def of(cls, evaluation: Evaluation, scratch: object) -> "Counterexamples":
        """Images in memory are copied, so that the result depends on neither the caller's tensors nor the model."""
        images = evaluation.data.images
        if isinstance(images, Arrays):
            return cls(Arrays(images.pixels.clone(), images.labels.clone()), list(evaluation.counterexamples()))
        return cls(images, evaluation.counterexamples, scratch)

    def under(self, threat: Threat) -> Iterator[tuple[Tensor, Tensor]]:
        blocks = self.source(threat) if callable(self.source) else self.source
        return ((ids, points) for found, ids, points in blocks if found == threat)

    def in_place(self, threat: Threat) -> Tensor:
        """All the images, with each fooled one replaced by its counterexample."""
        images = self.images
        pixels = images.pixels.clone() if isinstance(images, Arrays) else images.take(torch.arange(len(images)))
        for ids, points in self.under(threat):
            clean = pixels[ids]
            moved = points.to(pixels.device)
            if clean.dtype == torch.float64:
                # The attack saw the images rounded to float32. Its change, not its point, is what lies in the ball.
                moved = (clean + (moved.double() - clean.float())).clamp(0, 1)
            pixels[ids] = moved.to(clean.dtype)
        return pixels


class _Adversarial(Mapping[str, Tensor]):
    """Builds a threat's images when they are asked for. Streamed images may be too many to keep."""

    def __init__(self, counterexamples: Counterexamples, threats: Mapping[str, Threat]) -> None:
        self._counterexamples = counterexamples
        self._threats = threats
        self._built: dict[str, Tensor] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._threats)

    def __len__(self) -> int:
        return len(self._threats)

    def __getitem__(self, name: str) -> Tensor:
        if name in self._built:
            return self._built[name]
        images = self._counterexamples.in_place(self._threats[name])
        if isinstance(self._counterexamples.images, Arrays):
            self._built[name] = images
        return images


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The figures of one evaluation. Each norm is at its largest radius, unless `at` chose another."""

    record: Record
    _counterexamples: Counterexamples
    _chosen: Mapping[str, Outcomes] = field(default_factory=dict)

    @property
    def _outcomes(self) -> dict[str, Outcomes]:
        return {**self.record.headline, **self._chosen}

    @property
    def _metrics(self) -> dict[str, Metric]:
        metrics = self.record.metrics_of(self._outcomes.values())
        return {name: metric for name, metric in metrics.items() if metric.kind not in ("clean", "certified")}

    def _bools(self, mask: int) -> Tensor:
        return torch.isin(torch.arange(self.record.samples), torch.tensor(members(mask)))

    @property
    def radii(self) -> dict[str, list[Fraction]]:
        """By norm, the radii that were attacked, from the smallest up."""
        balls = [threat for threat in self.record.all_threats if threat.is_ball]
        return {ball.norm: [each.radius for each in balls if each.norm == ball.norm] for ball in balls}

    def at(self, **radii: object) -> "Result":
        """The same result at other radii among those that were attacked, as in `result.at(l2=0.25)`."""
        attacked = {entry.threat: entry for entry in self.record.outcomes}
        chosen = dict(self._chosen)
        for norm, radius in radii.items():
            threat = Threat.parse(norm, radius)
            if threat not in attacked:
                raise MuonbenchError(f"{threat} was not attacked. The result has {', '.join(map(str, attacked))}")
            chosen[threat.norm] = attacked[threat]
        return replace(self, _chosen=chosen)

    @property
    def clean_accuracy(self) -> float:
        return self.record.clean_accuracy

    @property
    def robust_accuracy(self) -> dict[str, float]:
        """By threat, and under `union`, as a fraction of 1."""
        return {name: metric.share for name, metric in self._metrics.items()}

    @property
    def robust(self) -> dict[str, Tensor]:
        """By threat, and under `union`: one bool a sample. Under an average, it is right in every version."""
        return {name: self._bools(metric.mask) for name, metric in self._metrics.items()}

    @cached_property
    def adversarial(self) -> Mapping[str, Tensor]:
        """By threat, an image for each of `kept`: the counterexample where one was found, and else the input."""
        return _Adversarial(self._counterexamples, {name: entry.threat for name, entry in self._outcomes.items()})

    @property
    def kept(self) -> Tensor:
        """The place of each sample among the given images. Only `errors` leaves any out."""
        return torch.tensor(self.record.data.positions or range(self.record.samples))

    @property
    def _proved(self) -> dict[str, int]:
        masks = {name: entry.certified for name, entry in self._outcomes.items() if entry.certified is not None}
        if masks and len(masks) == len(self._outcomes):
            masks["union"] = reduce(and_, masks.values())
        return masks

    @property
    def certified(self) -> dict[str, Tensor]:
        """With `certify`, by norm and under `union`: one bool a sample. Empty if no certifier takes the model."""
        return {name: self._bools(mask) for name, mask in self._proved.items()}

    @property
    def certified_accuracy(self) -> dict[str, float]:
        return {name: mask.bit_count() / self.record.samples for name, mask in self._proved.items()}

    @property
    def distance(self) -> dict[str, Tensor]:
        """With `curve`, by norm: each sample's smallest verified perturbation.

        It is 0 for a misclassified sample, and ∞ where none was found within the radius.
        """
        return {norm: torch.tensor(distances) for norm, distances in self.record.distance.items()}

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A row of plain values for each image, with a column for every radius. `pandas.DataFrame` takes them."""
        return sample_rows(self.record, self._counterexamples.images.labels.tolist())

    @property
    def warnings(self) -> list[str]:
        return self.record.warnings

    def save(self, path: str | Path) -> None:
        """Writes the whole record, with every radius."""
        self.record.save(path)

    def plot_curves(self) -> "Figure":
        """Accuracy against the radius, with a panel for each norm. `curve=True` or several radii give it its shape."""
        from muonbench.reporting.figures.accuracy import curves_of  # matplotlib takes a second to load.

        if not self.radii:
            raise MuonbenchError("a curve is over the radius of a norm, and this result has none")
        return curves_of(self.record, self.radii).figure()

    def plot_counterexamples(self, threat: str | None = None, count: int = 8) -> "Figure":
        """Up to `count` fooled images under each threat, or under the one named, with their counterexamples."""
        from muonbench.reporting.figures.counterexamples import Example, Sheet

        threats = {name: entry.threat for name, entry in self._outcomes.items()}
        if threat is not None and norm_name(threat) not in threats:
            raise unknown("threat of this result", threat, threats)
        if not 1 <= count <= 64:
            raise MuonbenchError(f"count must be from 1 to 64, not {count}")

        def examples(threat: Threat) -> Iterator[Example]:
            for ids, points in self._counterexamples.under(threat):
                clean = self._counterexamples.images.take(ids[:count]).cpu().numpy()
                yield from map(Example, ids.tolist(), clean, points[:count].float().cpu().numpy())

        wanted = threats.values() if threat is None else [threats[norm_name(threat)]]
        found = {each: shown for each in wanted if (shown := list(islice(examples(each), count)))}
        if not found:
            raise MuonbenchError("no attack fooled the model on any image, so there is no counterexample to show")
        return Sheet(self.record, found).figure()

    def __repr__(self) -> str:
        shown = [f"clean_accuracy={self.clean_accuracy}", f"robust_accuracy={self.robust_accuracy}"]
        if several := [norm for norm, radii in self.radii.items() if len(radii) > 1]:
            by_radius = {
                norm: {format_radius(each): self.at(**{norm: each}).robust_accuracy[norm] for each in self.radii[norm]}
                for norm in several
            }
            shown.append(f"by_radius={by_radius}")
        return f"Result({', '.join(shown)}, warnings={self.warnings})"

    def _repr_html_(self) -> str:
        from muonbench.reporting.formats.html import table_fragment

        return table_fragment(explained(accuracy_table(self.record), self.record), self.warnings)
