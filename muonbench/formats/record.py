"""The record of one evaluation. Per-sample outcomes are the stored truth; every accuracy derives from them."""

import base64
import struct
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import reduce
from operator import and_
from statistics import median_low
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from muonbench.errors import Contradictory
from muonbench.formats.documents import Document
from muonbench.formats.identity import question
from muonbench.formats.manifest import Citation, Training
from muonbench.formats.threat import Threat, in_order
from muonbench.store import digest

MAX_SAMPLES = 10**7
MAX_LISTED = 200_000
"""A record of more samples has no labels or file names, which would make it too large to read."""
UNRELIABLE = frozenset({"masking", "gradients", "saturated", "randomised", "leak"})
"""The flags that say that a figure may be above the truth."""


def _decode(value: Any) -> Any:
    return int.from_bytes(base64.b64decode(value, validate=True), "little") if isinstance(value, str) else value


def _encode(mask: int) -> str:
    return base64.b64encode(mask.to_bytes((mask.bit_length() + 7) // 8, "little")).decode()


Mask = Annotated[
    int, Field(ge=0), BeforeValidator(_decode), PlainSerializer(_encode), WithJsonSchema({"type": "string"})
]
"""A set of samples: bit i stands for sample i. Stored as base64 of its little-endian bytes."""


def _decode_floats(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    packed = base64.b64decode(value, validate=True)
    if len(packed) % 4:
        raise ValueError("its distances are cut short")
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def _encode_floats(values: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


Distances = Annotated[
    list[float], BeforeValidator(_decode_floats), PlainSerializer(_encode_floats), WithJsonSchema({"type": "string"})
]
"""One for each sample. Stored as base64 of little-endian float32 values."""


def within(distances: Iterable[float], radius: float | Fraction) -> int:
    """The mask of the distances that are at most `radius`, which is rounded to float32 as they are."""
    (limit,) = struct.unpack("f", struct.pack("f", radius))
    return to_mask(distance <= limit for distance in distances)


def to_mask(flags: Iterable[bool]) -> int:
    return int("".join("1" if flag else "0" for flag in flags)[::-1] or "0", 2)


def members(mask: int) -> list[int]:
    return [index for index, bit in enumerate(bin(mask)[:1:-1]) if bit == "1"]


class StageSummary(BaseModel):
    """One stage of one attack. `new_breaks` are the samples that nothing before it had broken."""

    attack: str
    name: str
    status: Literal["ran", "not run", "errored"] = "ran"
    black_box: bool | None = None
    """Whether it works without the model's gradients. Version 1 does not say."""
    attacked: int = 0
    broken: int = 0
    new_breaks: int = 0
    forwards: int = 0
    backwards: int = 0
    seconds: float = 0.0


class Outcomes(BaseModel):
    """Under one threat, each correctly classified sample is in exactly one mask. Only `survived` is robust."""

    norm: str
    radius: str
    survived: Mask
    fooled: Mask
    errored: Mask = 0
    not_tried: Mask = 0
    attacks: dict[str, Mask] = {}
    """The survivors of each attack alone."""
    stages: list[StageSummary] = []
    distance: Distances | None = None
    """With --curve, at a norm's largest radius: 0 for a misclassified sample, and ∞ for one that was not fooled."""

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.radius)

    def contradiction(self, correct: int, smaller: list["Outcomes"], distance: list[float] | None) -> str | None:
        """How the masks disagree with the stages, the `smaller` radii of this norm or its distances, if they do."""
        if distance is not None and within(distance, self.threat.radius) & correct != self.fooled:
            return "its distances and its masks disagree"
        if not self.stages:
            return None
        if any(each.fooled & ~self.fooled for each in smaller):
            return "samples that were fooled at a smaller radius are not fooled"
        breaks = sum(stage.new_breaks for each in (*smaller, self) for stage in each.stages)
        # A curve is made at the largest radius, and may then fool more samples at the smaller ones.
        added_by_curve = distance is not None and self.distance is None and breaks < self.fooled.bit_count()
        if breaks != self.fooled.bit_count() and not added_by_curve:
            return f"its stages broke {breaks} samples, but its masks have {self.fooled.bit_count()} fooled"
        for stage in self.stages:
            if not 0 <= stage.new_breaks <= stage.broken <= min(stage.attacked, breaks):
                return f"the counts of the stage {stage.name} do not add up"
        for name, own in self.attacks.items():
            if self.survived & ~own or own & ~correct:
                return f"its survivors are not among those of the attack {name}"
        if self.survived.bit_count() > sum(stage.attacked for stage in self.stages):
            return "more samples survived than its stages attacked"
        if not (self.errored or self.fooled) and any(stage.status == "errored" for stage in self.stages):
            return "a stage failed, but no sample is marked for it"
        return None


class ModelInfo(BaseModel):
    name: str
    weights_sha256: str
    """Of the module's tensors in memory, input normalisation included; for a function, of its first logits."""
    identity: str | None = None
    """A hash of what the model computes. Version 1 has none, and is compared by its weights."""
    architecture: str
    checkpoint: str | None = None
    parameters: int = 0
    extra_data: bool = False
    citation: Citation | None = None
    source: str | None = None
    """The model's folder as it was given, by which `show` finds it again."""


class DataInfo(BaseModel):
    name: str
    split: str = "test"
    sha256: str
    samples: int = Field(ge=1, le=MAX_SAMPLES)
    classes: int
    source: str | None = None
    """What --dataset named, by which `show` and `verify` find the images again."""
    class_names: list[str] | None = None
    labels: list[int] | None = None
    files: list[str] | None = None
    """The file of each sample, relative to the data set."""

    @model_validator(mode="after")
    def _one_for_each_sample(self) -> Self:
        if any(each is not None and len(each) != self.samples for each in (self.labels, self.files)):
            raise ValueError("its labels or file names are not one for each sample")
        if self.labels and not 0 <= min(self.labels) <= max(self.labels) < self.classes:
            raise ValueError("it has a label that is out of range")
        return self

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names and label < len(self.class_names) else f"class {label}"

    def sample_name(self, sample: int) -> str:
        """Its file or its number, with its class, as far as they are known."""
        name = self.files[sample] if self.files else str(sample)
        return f"{name} ({self.class_name(self.labels[sample])})" if self.labels else name


class Protocol(BaseModel):
    suite: str
    attacks: dict[str, dict[str, Any]]
    surrogates: list[str] = []
    seed: int = 0
    revision: int = 1
    eot: int | None = None
    """For a randomised model, the passes that each gradient averaged. Verdicts are then by majority."""
    reject_class: int | None = None
    gradients_from: str | None = None
    """The identity of the model that gave the gradients, if it was another."""
    curve: bool = False
    plugin_code: str | None = None
    """A hash of the code of the user's own attacks and norms; empty without any. Version 1 has none."""
    autoattack: bool = False
    """Whether pyautoattack's standard version ran whole. Nothing else may be called AutoAttack."""

    @property
    def sha256(self) -> str:
        """Leaves out the seed and the revision: neither changes the question that was asked."""
        return digest([self.suite, self.attacks, self.surrogates, *self.verdict_rule])

    @property
    def verdict_rule(self) -> tuple[int | None, ...]:
        """Empty for the plain rule, under which any one wrong answer counts."""
        return () if self.eot is None and self.reject_class is None else (self.eot, self.reject_class)


class Cost(BaseModel):
    seconds: float = 0.0
    forwards: int = 0
    backwards: int = 0


class Record(Document):
    FORMAT: ClassVar[str] = "muonbench.record"
    VERSION: ClassVar[int] = 2

    warnings: list[str] = []
    flags: list[str] = []
    notes: list[str] = []
    identity: str = ""
    """A hash of all that `muonbench attack` was asked, by which it knows its own finished work."""
    model: ModelInfo
    data: DataInfo
    protocol: Protocol
    cost: Cost = Cost()
    environment: dict[str, Any] = {}
    correct: Mask
    outcomes: list[Outcomes] = Field(min_length=1)
    counterexamples: str | None = None
    """The name of the folder of counterexamples beside this file."""
    training: Training | None = None

    @model_validator(mode="after")
    def _every_sample_once(self) -> Self:
        if self.correct >> self.samples:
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
    def headline(self) -> dict[str, Outcomes]:
        """Each norm at its largest radius; the smaller ones are its curve."""
        return {entry.norm: entry for entry in self.outcomes}

    @property
    def threats(self) -> tuple[Threat, ...]:
        return tuple(entry.threat for entry in self.headline.values())

    @property
    def masks(self) -> dict[str, int]:
        """The samples that count under `clean`, each norm and `union`, which is a per-sample AND."""
        norms = {norm: entry.survived for norm, entry in self.headline.items()}
        return {"clean": self.correct, **norms, "union": reduce(and_, norms.values())}

    @property
    def clean_accuracy(self) -> float:
        return self.correct.bit_count() / self.samples

    @property
    def robust_accuracy(self) -> dict[str, float]:
        return {name: mask.bit_count() / self.samples for name, mask in self.masks.items() if name != "clean"}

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
        stages = [stage for entry in self.outcomes for stage in entry.stages if stage.status == "ran"]
        older = ("sentinel", "square", "transfer")
        return {s.name.startswith(older) if s.black_box is None else s.black_box for s in stages} == {True, False}

    @property
    def question(self) -> dict[str, Any]:
        """Two records are comparable when this is equal."""
        return question(self.data.sha256, self.threats, self.protocol)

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
        return {"format": self.FORMAT, "version": self.VERSION} | self._summary() | content

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: object) -> Self:
        record = super().from_dict(content, source)
        for key, value in record._summary().items():
            if content.get(key) != value:
                raise Contradictory(f"{source} is damaged: its {key} does not match its per-sample outcomes")
        for place, entry in enumerate(record.outcomes):
            smaller = [each for each in record.outcomes[:place] if each.norm == entry.norm]
            if cause := entry.contradiction(record.correct, smaller, record.distance.get(entry.norm)):
                raise Contradictory(f"{source} is damaged: under {entry.threat}, {cause}")
        return record
