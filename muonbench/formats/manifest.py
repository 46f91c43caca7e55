"""What a model folder and a run folder say about themselves."""

import base64
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, field_validator, model_validator

from muonbench.formats.documents import Document
from muonbench.formats.places import Arguments, Described, Message, Place

MANIFEST, WEIGHTS, CODE = "manifest.json", "model.safetensors", "code"
RUN, METRICS, STATE = "run.json", "metrics.jsonl", "state.safetensors"
MAX_SIDE, MAX_CLASSES = 4096, 10**6

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
Resize = Literal["shorter-side", "squash", "none"]
Status = Literal["running", "finished", "diverged"]


def _is_base64(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


class Preprocessing(BaseModel):
    """Files are resized and cropped to `shape` before any attack.

    Inside the model, `bgr`, `network_size`, `mean` and `std` then apply, in that order.
    """

    shape: tuple[Side, Side, Side]
    mean: list[FiniteFloat] = [0.0]
    std: list[Annotated[FiniteFloat, Field(gt=0)]] = [1.0]
    crop_fraction: float = Field(1.0, gt=0, le=2)
    interpolation: Interpolation = "bilinear"
    resize: Resize = "shorter-side"
    crop_rounds_down: bool = False
    """Whether an odd margin is split as transformers splits it, and not as torchvision does."""
    bgr: bool = False
    """Whether the network takes the channels in reverse order."""
    network_size: tuple[Side, Side] | None = None
    """The height and width to which each image is scaled for the network, if that takes another size than `shape`."""

    @property
    def network_shape(self) -> tuple[int, int, int]:
        return (self.shape[0], *self.network_size) if self.network_size else self.shape

    @property
    def resize_to(self) -> list[int]:
        """The height and width that an image file is resized to cover, before its centre is cropped."""
        return [int(side / self.crop_fraction + 1e-6) for side in self.shape[1:]]

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if {len(self.mean), len(self.std)} - {1, self.shape[0]}:
            raise ValueError(f"mean and std need one value, or one for each of the {self.shape[0]} channels")
        return self


class Code(BaseModel):
    """The user's Python files or exported model, copied into the model's `code/` folder, with the SHA-256 of each."""

    entry: str
    function: str
    """Empty for an exported model."""
    files: dict[str, str]
    arguments: Arguments = {}
    """The keywords that `function` is called with."""

    @property
    def is_onnx(self) -> bool:
        """Such a file is only a graph, so opening it runs no code of its author's."""
        return not self.function and self.entry.lower().endswith(".onnx")

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, str]) -> dict[str, str]:
        for name in files:
            if name.startswith("/") or ".." in PurePosixPath(name).parts or set(name) & {"\\", ":"}:
                raise ValueError(f"{name!r} leaves the model's folder")
        return files

    @model_validator(mode="after")
    def _entry_is_listed(self) -> Self:
        if self.entry not in self.files:
            raise ValueError(f"{self.entry!r} is not among the files")
        return self


class RunSettings(BaseModel):
    """All that decides the result of a run."""

    recipe: Described
    """Every option, with its value resolved."""
    data_sha256: str
    init_sha256: str | None = None
    code_sha256: str | None = None
    """The hash of the files of an --arch FILE.py:FUNCTION."""
    extra_sha256: str | None = None
    """The hash of the --extra-data."""
    mask_sha256: str | None = None
    """The hash of the masks of --mask."""
    files_sha256: str | None = None
    """The hash of the contents of the image files, which the other hashes know by name and size. Not known before
    version 4."""
    plugins: dict[str, str] | None = None
    """The hash of the files of each plug-in, by the part that it plays. Not known before version 3."""


class Training(RunSettings):
    """How a model came to be."""

    seed: int
    epoch: int
    steps: int
    seconds: float
    libraries: dict[str, str] = {}
    """The version of the optimizer's library."""
    validation: str | None = None
    """What the validation figures come from. Not known before version 3."""
    parameter_split: dict[str, int]
    status: Status = "running"
    history: dict[str, list[float | None]] = {}
    """One column a metric, one row an epoch."""
    ceilings: dict[str, float] = {}
    """Theorem 2.1's bound on the spectral norm of each matrix that Muon updated."""

    @property
    def optimizer(self) -> str:
        return str(self.recipe.get("optimizer", ""))

    @property
    def norms(self) -> list[str]:
        return list(self.recipe.get("norms", []))


def is_web_address(link: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s/]\S*", link, re.IGNORECASE)) and link.isprintable()


class Citation(BaseModel):
    """Where a model was published."""

    title: str = ""
    authors: str = ""
    venue: str = ""
    link: str = ""

    @field_validator("link")
    @classmethod
    def _on_the_web(cls, link: str) -> str:
        if link and not is_web_address(link):
            raise ValueError("a link must start with http:// or https://, and have no spaces")
        return link


class Manifest(Document):
    FORMAT: ClassVar[str] = "muonbench.manifest"

    name: str
    checkpoint: Literal["best", "last"] | None = None
    architecture: str
    architecture_options: Arguments = {}
    code: Code | None = None
    classes: int = Field(ge=2, le=MAX_CLASSES)
    single_output: bool = False
    """Whether the network has one output for its two classes."""
    class_names: list[str] | None = None
    new_head: bool = False
    """Whether the last layer is replaced by one for `classes`, after the network is built."""
    preprocessing: Preprocessing
    unstated_pixels: bool = False
    """Whether the model is an ONNX file that gets pixels in [0,1] only because nothing gave its mean and std."""
    dataset: Place | None = None
    columns: dict[str, str] = {}
    """The --columns of `dataset`."""
    radii: dict[str, str] = {}
    extra_data: bool = False
    citation: Citation | None = None
    clean_accuracy: float | None = None
    warnings: list[Message] = []
    """With `flags` and `notes`: what `import` chose or doubted. Every record of the model repeats them."""
    flags: list[str] = []
    notes: list[Message] = []
    parameters: int = 0
    weights_sha256: str = ""
    """The hash of the file `model.safetensors`."""
    training: Training | None = None
    environment: dict[str, Any] = {}
    training_images: Annotated[str, AfterValidator(_is_base64)] | None = None
    """The fingerprints of the images that trained or selected the model, those of its --init included."""
    exported_from: str | None = None
    """For a model that was imported from an export: the `weights_sha256` of the model that was exported."""

    @property
    def outputs(self) -> int:
        """The number of the network's own outputs."""
        return 1 if self.single_output else self.classes

    @property
    def is_imported(self) -> bool:
        """Whether `import` wrote this folder, and so could write it again."""
        return self.training is None or self.exported_from is not None


class RunInfo(Document, RunSettings):
    FORMAT: ClassVar[str] = "muonbench.run"

    precision: Literal["fp32", "bf16"] | None = None
    """At which the run began, and goes on. Version 1 has it only in the manifests of the run's models."""
    status: Status = "running"
    epoch: int = 0
    seconds: float = 0.0
