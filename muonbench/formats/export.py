"""What an exported file says about its model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, PlainSerializer, PlainValidator

from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import Interpolation, Manifest, Preprocessing, Resize, Side

FORMAT = "muonbench.export"
"""Also the name under which the description lies inside the exported file."""


def _read_manifest(content: Any) -> Manifest | None:
    if content is None or isinstance(content, Manifest):
        return content
    if not isinstance(content, dict):
        raise MuonbenchError("its manifest is not a table")
    return Manifest.from_dict(content, "its manifest")


class Description(BaseModel):
    """How to prepare an image for the exported file, and how to read its answer."""

    format: Literal["muonbench.export"] = "muonbench.export"
    muonbench: str
    model: str
    weights_sha256: str
    """The hash of the model folder's weights."""
    file_sha256: str | None = None
    """The hash of the exported file. Only the copy that lies beside that file has it."""
    input: str = "float32 (batch, channels, height, width) in [0,1]. The normalisation is inside the model."
    output: str = "logits (batch, classes)"
    shape: tuple[Side, Side, Side]
    crop_fraction: float
    interpolation: Interpolation
    resize: Resize
    crop_rounds_down: bool
    resize_to: list[int]
    classes: int
    class_names: list[str] | None
    manifest: Annotated[
        Manifest | None, PlainValidator(_read_manifest), PlainSerializer(lambda manifest: manifest.to_dict())
    ] = None
    """All that is known of the model. Only the copy inside the file has it, and only since format version 4."""

    @classmethod
    def of(cls, manifest: Manifest, class_names: list[str] | None, version: str) -> Self:
        preprocessing = manifest.preprocessing
        return cls(
            muonbench=version,
            model=manifest.name,
            weights_sha256=manifest.weights_sha256,
            **preprocessing.model_dump(include=_OUTSIDE_THE_MODEL),
            resize_to=preprocessing.resize_to,
            classes=manifest.classes,
            class_names=class_names,
            manifest=manifest,
        )

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The settings of `Preprocessing` that are left to whoever runs the file."""
        return self.model_dump(include=_OUTSIDE_THE_MODEL)


_OUTSIDE_THE_MODEL = set(Description.model_fields) & set(Preprocessing.model_fields)
