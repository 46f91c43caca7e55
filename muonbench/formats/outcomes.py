"""What became of each sample under one threat."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt

from muonbench.formats.masks import Distances, Mask, members, within
from muonbench.formats.places import Described
from muonbench.formats.threat import Threat, label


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
    """The name of the threat, which for a ball is its norm."""
    radius: str | None = None
    options: Described | None = None
    """The options of a threat that is not a ball."""
    survived: Mask
    fooled: Mask
    errored: Mask = 0
    not_tried: Mask = 0
    certified: Mask | None = None
    """The survivors for which a certifier has proved that no counterexample exists."""
    attacks: dict[str, Mask] = {}
    """The survivors of each attack alone."""
    stages: list[StageSummary] = []
    distance: Distances | None = None
    """With --curve, at a norm's largest radius: 0 for a misclassified sample, and ∞ for one that was not fooled."""
    curve_radius: str | None = None
    """How far the distances were searched, if that is beyond `radius`."""
    predicted: list[NonNegativeInt] | None = None
    """The class that the model gave each counterexample, in the order of the fooled samples."""

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.radius) if self.options is None else Threat(self.norm, options=self.options)

    @property
    def predicted_by_sample(self) -> dict[int, int]:
        """The class that each fooled sample got. It is empty unless the record has one for each."""
        fooled = members(self.fooled)
        if self.predicted is None or len(self.predicted) != len(fooled):
            return {}
        return dict(zip(fooled, self.predicted, strict=True))

    @property
    def curve_end(self) -> Threat:
        return Threat.parse(self.norm, self.curve_radius) if self.curve_radius else self.threat

    def contradiction(self, correct: int, smaller: list["Outcomes"], distance: list[float] | None) -> str | None:
        """How the masks disagree with the stages, the `smaller` radii of this norm or its distances, if they do."""
        if distance is not None and within(distance, self.threat.radius) & correct != self.fooled:
            return "its distances and its masks disagree"
        if (self.certified or 0) & ~self.survived:
            return "samples are certified that did not survive"
        if not self.stages:
            return None
        if any(each.fooled & ~self.fooled for each in smaller):
            return "samples that were fooled at a smaller radius are not fooled"
        breaks = sum(stage.new_breaks for each in (*smaller, self) for stage in each.stages)
        # A curve is made at the largest radius, and may then fool more samples at the smaller ones.
        added_by_curve = (
            distance is not None and (self.distance is None or self.curve_radius) and breaks < self.fooled.bit_count()
        )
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


class Average(BaseModel):
    """Accuracy over fixed versions of the images, such as corrupted ones. Nothing is searched."""

    name: str
    options: Described
    source: str
    """Where the versions come from, such as `CIFAR-10-C` or `generated`."""
    sha256: str
    """The hash of all the versions."""
    parts: dict[str, Mask] = Field(min_length=1)
    """The correctly classified samples of each version, by its name."""

    @property
    def threat(self) -> Threat:
        return Threat(self.name, options=self.options)

    @property
    def title(self) -> str:
        return f"{label(self.name)} ({self.source})"
