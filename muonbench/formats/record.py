"""The record of one evaluation. Per-sample outcomes are the stored truth; every accuracy derives from them."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, reduce
from operator import and_
from statistics import median_low
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from muonbench.errors import Contradictory
from muonbench.formats.criterion import Criterion
from muonbench.formats.documents import Document
from muonbench.formats.identity import ImagesKey, evaluation_settings, question
from muonbench.formats.manifest import Citation, Training
from muonbench.formats.masks import Mask, members
from muonbench.formats.metrics import MEASURES, Metric
from muonbench.formats.outcomes import Average, Outcomes
from muonbench.formats.places import Described, Message, Place
from muonbench.formats.threat import Threat, in_order
from muonbench.store import digest

MAX_SAMPLES = 10**7
MAX_LISTED = 200_000
"""A record of more samples has no labels or file names, which would make it too large to read."""
UNRANKED = frozenset({"randomised", "leak", "clean", "labels", "untrained"})
"""The flags that say that the figures may not be those of this model on this task at all."""
UNRELIABLE = UNRANKED | {"masking", "gradients", "saturated", "jumps", "scores-only", "labels-only"}
"""The flags that say that a figure may be above the truth. The gate fails each, unless the user accepts it."""


class Behaviour(BaseModel):
    """What a model answers on a few fixed images."""

    logits: list[FiniteFloat]
    spread: FiniteFloat = 0.0
    """For a randomised model, the largest standard deviation of a logit. `logits` are then means."""


class ModelInfo(BaseModel):
    name: str
    weights_sha256: str
    """The hash of the module's tensors in memory, input normalisation included. Empty for a function."""
    content_sha256: str | None = None
    """The hash of the weights, the declared options and the code files."""
    behaviour: Behaviour | None = None
    identity: str | None = None
    """A name for the content and the rounded behaviour. `identity.same_model` compares those two themselves."""
    architecture: str
    checkpoint: str | None = None
    parameters: int = 0
    extra_data: bool = False
    citation: Citation | None = None
    source: Place | None = None
    """The model's folder as it was given, by which `show` finds it again."""
    radii: dict[str, str] = {}
    """The model's own threats, which `attack` takes by default and a floor is about. Empty for a bare module."""


class DataInfo(BaseModel):
    name: str
    split: str = "test"
    sha256: str
    samples: int = Field(ge=1, le=MAX_SAMPLES)
    classes: int
    input_size: tuple[int, int, int] | None = None
    """For image files, which can be read at any size: the channels, height and width at which they were attacked."""
    source: Place | None = None
    """What --dataset named, by which `show` and `verify` find the images again."""
    columns: dict[str, str] = {}
    class_names: list[str] | None = None
    labels: list[int] | None = None
    files: list[str] | None = None
    """The file of each sample, relative to the data set."""
    left_out_images: Mask = 0
    """Those of the given images against which no mistake counts. The samples are the rest, and `sha256` is of all."""

    @model_validator(mode="after")
    def _one_for_each_sample(self) -> Self:
        if any(each is not None and len(each) != self.samples for each in (self.labels, self.files)):
            raise ValueError("its labels or file names are not one for each sample")
        if self.labels and not 0 <= min(self.labels) <= max(self.labels) < self.classes:
            raise ValueError("it has a label that is out of range")
        if self.left_out_images >> self.given:
            raise ValueError("it leaves out images that it was not given")
        return self

    @property
    def left_out(self) -> int:
        return self.left_out_images.bit_count()

    @property
    def given(self) -> int:
        """The number of images before any were left out."""
        return self.samples + self.left_out

    @cached_property
    def positions(self) -> list[int] | None:
        """The place of each sample among the given images, if some of those were left out."""
        return members(~self.left_out_images & (2**self.given - 1)) if self.left_out else None

    def position(self, sample: int) -> int:
        return self.positions[sample] if self.positions else sample

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names and label < len(self.class_names) else f"class {label}"

    def sample_name(self, sample: int) -> str:
        """Its file or its number, with its class, as far as they are known."""
        name = self.files[sample] if self.files else str(self.position(sample))
        return f"{name} ({self.class_name(self.labels[sample])})" if self.labels else name


class MaskInfo(BaseModel):
    """The pixels that an adversary may change."""

    sha256: str
    source: Place | None = None
    """The picture or the folder, by which `show` and `verify` find it again."""


class Protocol(BaseModel):
    suite: str
    attacks: dict[str, Described]
    surrogates: list[str] = []
    """The hashes of their weights."""
    surrogate_identities: list[str] | None = None
    seed: int = 0
    revision: int = 1
    eot: int | None = None
    """For a randomised model, the passes that each gradient averaged. Verdicts are then by majority."""
    reject_class: int | None = None
    gradients_from: str | None = None
    """The identity of the model that gave the gradients, if it was another."""
    default_options: dict[str, Described] = {}
    """By threat, the options that it has when none is given. A gate that leaves one out means that value."""
    curve: bool = False
    curve_radii: dict[str, str] = {}
    """By norm, the end of each curve for which no radius was given."""
    certifiers: list[str] = []
    """With --certify, all that were asked."""
    plugin_code: str | None = None
    """A hash of the files of the user's own attacks, certifiers, norms and threats. Empty without any."""
    autoattack: bool = False
    """Whether pyautoattack's standard version ran whole. Nothing else may be called AutoAttack."""
    access: Literal["gradients", "scores", "labels"] = "gradients"
    """What the attacks could see of the model."""
    queries: int | None = None
    """The most queries that the attacks could spend on one image."""
    mask: MaskInfo | None = None
    errors: list[tuple[int | None, int | None]] | None = None
    """If only some mistakes counted: pairs of a true and a predicted class, in which None stands for any."""
    search: dict[str, Any] = {}
    """The usual parameters of the scheduler. `attacks` has any that were changed."""

    @property
    def sha256(self) -> str:
        """Leaves out the seed and the revision: neither changes the question that was asked."""
        return digest([self.suite, self.attacks, self.surrogates, *self.verdict_rule])

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(self.errors, self.reject_class)

    @property
    def suits_autoattack(self) -> bool:
        """Whether it asks what AutoAttack answers: if any change in the ball makes one pass give any wrong answer."""
        return self.criterion.is_plain and self.mask is None and self.eot is None

    @property
    def verdict_rule(self) -> tuple[int | None, ...]:
        """Empty for a model that neither votes nor rejects."""
        return () if self.eot is None and self.reject_class is None else (self.eot, self.reject_class)


class Cost(BaseModel):
    seconds: float = 0.0
    forwards: int = 0
    backwards: int = 0


class Record(Document):
    FORMAT: ClassVar[str] = "muonbench.record"

    warnings: list[Message] = []
    flags: list[str] = []
    notes: list[Message] = []
    effort_notes: list[Message] = []
    """Those of the notes that say only how hard the search or the proof was."""
    checks: list[str] = []
    """The checks for misleading gradients that ran. Files before version 4 do not say."""
    identity: str = ""
    """A hash of all that was asked."""
    model: ModelInfo
    data: DataInfo
    protocol: Protocol
    cost: Cost = Cost()
    environment: dict[str, Any] = {}
    correct: Mask
    outcomes: list[Outcomes]
    averages: list[Average] = []
    counterexamples: str | None = None
    """The name of the folder of counterexamples beside this file."""
    training: Training | None = None

    @model_validator(mode="after")
    def _every_sample_once(self) -> Self:
        if not (self.outcomes or self.averages):
            raise ValueError("it has no outcomes")
        if max([self.correct, *(mask for each in self.averages for mask in each.parts.values())]) >> self.samples:
            raise ValueError("it has outcomes for more samples than it names")
        for entry in self.outcomes:
            parts = (entry.survived, entry.fooled, entry.errored, entry.not_tried)
            if sum(parts) != self.correct or sum(part.bit_count() for part in parts) != self.correct.bit_count():
                raise ValueError(f"the outcomes under {entry.threat} do not add up")
            if entry.distance is not None and (len(entry.distance) != self.samples or not min(entry.distance) >= 0):
                raise ValueError(f"the distances under {entry.threat} are not one length for each sample")
        norms = in_order(entry.norm for entry in self.outcomes)
        self.outcomes.sort(key=lambda entry: (norms.index(entry.norm), entry.threat.radius))
        return self

    @property
    def samples(self) -> int:
        return self.data.samples

    @property
    def restrictions(self) -> list[str]:
        """Phrases for a title, which say how the question is narrower than any change and any mistake."""
        mask = self.protocol.mask
        phrases = [self.protocol.criterion.describe(self.data.class_name), f"mask {mask.sha256[:8]}" if mask else ""]
        return [phrase for phrase in phrases if phrase]

    @property
    def headline(self) -> dict[str, Outcomes]:
        """Each worst-case threat at its largest size. A norm's smaller radii are its curve."""
        return {entry.norm: entry for entry in self.outcomes}

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (*(entry.threat for entry in self.headline.values()), *(each.threat for each in self.averages))

    @property
    def all_threats(self) -> list[Threat]:
        """With the smaller radii."""
        return [entry.threat for entry in self.outcomes] + [each.threat for each in self.averages]

    def metrics_of(self, entries: Collection[Outcomes]) -> dict[str, Metric]:
        """By name, every metric under these outcomes, of which there is at most one for each threat."""
        return {metric.name: metric for each in MEASURES for metric in each(self, list(entries))}

    @property
    def metrics(self) -> dict[str, Metric]:
        return self.metrics_of(self.headline.values())

    @property
    def score(self) -> Metric:
        """What the record is ranked by: the union or, without a worst-case threat, the first average."""
        return self.metrics["union" if self.outcomes else self.averages[0].name]

    @property
    def masks(self) -> dict[str, int]:
        return {name: metric.mask for name, metric in self.metrics.items()}

    @property
    def clean_accuracy(self) -> float:
        return self.correct.bit_count() / self.samples

    @property
    def robust_accuracy(self) -> dict[str, float]:
        return {name: each.share for name, each in self.metrics.items() if each.kind not in ("clean", "certified")}

    @property
    def certified(self) -> dict[str, int]:
        """By norm, the samples that are proved robust; and under `union`, if every threat of that has a proof."""
        masks = {norm: entry.certified for norm, entry in self.headline.items() if entry.certified is not None}
        return masks | {"union": reduce(and_, masks.values())} if masks and len(masks) == len(self.headline) else masks

    @property
    def distance(self) -> dict[str, list[float]]:
        """By norm, each sample's smallest verified perturbation. Empty without --curve."""
        return {norm: entry.distance for norm, entry in self.headline.items() if entry.distance is not None}

    @property
    def median_distance(self) -> dict[str, float]:
        """Over all samples, so the radius at which accuracy falls to a half; ∞ if that is beyond the attacked one."""
        return {norm: median_low(distances) for norm, distances in self.distance.items()}

    @property
    def complete(self) -> bool:
        return not any(entry.errored or entry.not_tried for entry in self.outcomes)

    @property
    def unreliable(self) -> bool:
        return not UNRELIABLE.isdisjoint(self.flags)

    @property
    def unreliable_flags(self) -> list[str]:
        return sorted(UNRELIABLE.intersection(self.flags))

    @property
    def tested_for_masking(self) -> bool:
        """Whether attacks with and without gradients were both set on the model, so that they could disagree."""
        if self.checks:
            return "labels-only" in self.checks
        stages = [stage for entry in self.outcomes for stage in entry.stages if stage.status == "ran"]
        older = ("sentinel", "square", "transfer")
        return {s.name.startswith(older) if s.black_box is None else s.black_box for s in stages} == {True, False}

    @property
    def question(self) -> dict[str, Any]:
        """Two records are comparable when this is equal."""
        return question(self._images, self.threats, self.protocol)

    @property
    def settings(self) -> dict[str, Any]:
        """An evaluation of the same model need not be made again when this is equal."""
        return evaluation_settings(self._images, self.all_threats, self.protocol)

    @property
    def _images(self) -> ImagesKey:
        return ImagesKey(self.data.sha256, self.data.input_size, tuple(e.sha256 for e in self.averages))

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        """The masks would fill pages."""
        subject = {"model": self.model.name, "data": self.data.name, "threats": list(map(str, self.all_threats))}
        return (subject | self._summary() | {"flags": self.flags}).items()

    def _summary(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "complete": self.complete,
        }

    def to_dict(self) -> dict[str, Any]:
        content = super().to_dict()
        content["protocol"]["sha256"] = self.protocol.sha256
        metrics = [
            {"name": m.name, "title": m.title, "kind": m.kind, "accuracy": m.share} for m in self.metrics.values()
        ]
        return {"format": self.FORMAT, "version": self.VERSION} | self._summary() | {"metrics": metrics} | content

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: object) -> Self:
        record = super().from_dict(content, source)
        for key, value in record._summary().items():
            if content.get(key) != value:
                raise Contradictory(f"{source} is damaged: its {key} does not match its per-sample outcomes")
        protocol = record.protocol
        if protocol.autoattack and not ("autoattack" in protocol.attacks and protocol.suits_autoattack):
            raise Contradictory(f"{source} is damaged: it claims AutoAttack, which its protocol rules out")
        for place, entry in enumerate(record.outcomes):
            smaller = [each for each in record.outcomes[:place] if each.norm == entry.norm]
            if cause := entry.contradiction(record.correct, smaller, record.distance.get(entry.norm)):
                raise Contradictory(f"{source} is damaged: under {entry.threat}, {cause}")
        return record
