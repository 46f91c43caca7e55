"""The few facts to which every kind of source is reduced."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from muonbench.architectures import zoo
from muonbench.findings import Findings
from muonbench.formats.documents import validate
from muonbench.formats.export import Description
from muonbench.formats.manifest import Manifest, Preprocessing
from muonbench.importing.layouts import Weights
from muonbench.importing.pipeline import Pipeline
from muonbench.models.user_code import OwnNetwork

Shape = tuple[int, int, int]


@dataclass
class Source:
    architecture: str
    build: Callable[[int | None, Shape], nn.Module | OwnNetwork]
    """Takes the number of classes, if that is known, and the shape of an image."""
    options: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    """Where its preprocessing, its shape and its class names are from, as in "from timm's configuration"."""
    preprocessing: Preprocessing | None = None
    """As its library publishes it."""
    normalised_like_the_data: bool = False
    """Whether it takes the data set's usual mean and std, unless others are given."""
    takes_bytes: bool = False
    """Whether the type of its input shows that it takes pixels from 0 to 255."""
    unstated_pixels: bool = False
    """Whether it is a shipped file, and neither it nor the user has said what pixels it takes."""
    shape: Shape | None = None
    dataset: str | None = None
    """The one that it is for, unless --dataset names another."""
    class_names: list[str] | None = None
    classes: int | None = None
    entry: zoo.Entry | None = None
    weights: Path | None = None
    """Its own, unless --weights names others."""
    backbone: Callable[[], Weights] | None = None
    """Gets its pretrained weights, for a checkpoint that holds only a head."""
    missing: list[str] = field(default_factory=list)
    """The weights that it was published without, as a bare backbone lacks those of a head."""
    pipeline: Pipeline | None = None
    """Its library's own way from an image to the network's input, which ours must match."""
    manifest: Manifest | None = None
    """That of the model which was exported to make it."""
    findings: Findings = field(default_factory=Findings)
    other_options: str = ""
    """Where those of its constructor's options are from that `options` does not have."""
    clue: str = ""
    """How the source was read, if that may be the cause of a refusal."""

    def take_description(self, description: Description | None, path: Path) -> None:
        """What the exported file at `path` says of its model."""
        if description is None:
            return
        self.origin = "the export's description"
        self.preprocessing = validate(Preprocessing, description.preprocessing, f"the description of {path}")
        self.shape = description.shape
        self.class_names = description.class_names
        self.manifest = description.manifest
        if manifest := self.manifest:
            self.class_names = manifest.class_names
            self.dataset = manifest.dataset
            self.findings.adopt(Findings(manifest.warnings, manifest.flags, manifest.notes))

    def describe_options(self, built: OwnNetwork) -> str:
        """The options that the network was built with. Its weights need not show a wrong one."""
        options = {name: value for name, value in (self.options | dict(built.options)).items() if name != "config"}
        listed = ", ".join(
            f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in options.items()
        )
        others = f"{'the others ' if listed else ''}from {self.other_options}" if self.other_options else ""
        return f"{'; '.join(filter(None, [listed, others]))} (--arch-opt)" if listed or others else "none"
