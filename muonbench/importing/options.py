"""The options of `muonbench import`."""

import os
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from muonbench.data.class_names import read_class_names
from muonbench.formats.columns import Columns
from muonbench.formats.documents import parse_pairs
from muonbench.formats.manifest import Interpolation
from muonbench.formats.sizes import ImageSize
from muonbench.options import Flag, Options, listed


def _numbers(texts: Any) -> list[Any]:
    """A fraction such as 1/255 is a number too."""
    words = [word for text in listed(texts) for word in re.findall(r"[^\s,()\[\]]+", str(text))]
    return [float(Fraction(word)) if re.fullmatch(r"[0-9]{1,9}/[1-9][0-9]{0,8}", word) else word for word in words]


def _names(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    if os.path.isfile(value) or (Path(value).suffix and "," not in str(value)):
        return read_class_names(Path(value))
    return [name.strip() for name in str(value).split(",") if name.strip()]


def _pairs(value: Any) -> Any:
    return parse_pairs([value] if isinstance(value, str) else value)


PerChannel = Annotated[list[float], BeforeValidator(_numbers), Flag("R,G,B", repeats=True)]


class ImportOptions(Options):
    weights: Annotated[Path | None, Flag("FILE")] = None
    """A .safetensors or PyTorch file."""
    weights_key: Annotated[str | None, Flag("KEY")] = None
    """Which weights to take from a checkpoint that has several, such as state_dict_ema."""
    dataset: str | None = None
    """A name from `muonbench list datasets`, a folder of class folders, a .csv or an .npz."""
    columns: Columns = {}
    """A table's headings. split=NAME:VALUE tests on the rows with that value; first=1 counts the classes from 1."""
    data_dir: Path | None = None
    """The data set's folder or its parent.  [default: data]"""
    mean: PerChannel = []
    """Per-channel mean, which is subtracted from pixels in [0,1]."""
    std: PerChannel = []
    """Per-channel standard deviation, by which pixels are divided."""
    bgr: bool | None = None
    """The network takes blue, green and red, in that order, as do its --mean and --std."""
    image_size: ImageSize = None
    """The size of the images that the model takes.  [default: the checkpoint's, the library's or the data's]"""
    network_size: ImageSize = None
    """Scale each image to this size inside the model, as for CIFAR images and a network that was trained at 224."""
    resize: Annotated[int | Literal["shorter-side", "squash", "none"] | None, Flag("SIDE|shorter-side|squash|none")] = (
        None
    )
    """How files are resized before their centre is cropped; a number is the shorter side.  [default: the library's]"""
    crop_fraction: float | None = Field(None, gt=0, le=2)
    """The share of the resized side that the crop keeps, such as 0.875."""
    interpolation: Interpolation | None = None
    """How pixels are sampled when a file is resized.  [default: the library's]"""
    class_names: Annotated[list[str] | None, BeforeValidator(_names), Flag("A,B,...|FILE")] = None
    """The classes in the order of the outputs. A file has one on each line, or JSON.  [default: its own, or sorted]"""
    channels: int | None = Field(None, ge=1)
    """1 reads an image folder as grey."""
    classes: int | None = Field(None, ge=2, le=10**6)
    """The number of classes.  [default: the weights', or the data set's]"""
    arch_opt: Annotated[dict[str, Any], BeforeValidator(_pairs), Flag("KEY=VALUE", repeats=True)] = {}
    """An option of the architecture, of its library's constructor, of an ONNX file, or of your function."""
    eps: Annotated[list[str], Flag("NORM=RADIUS", repeats=True)] = []
    """The radii that `attack` will default to."""
    samples: int | None = Field(None, ge=1)
    """The number of images on which clean accuracy is measured.  [default: up to 10000]"""
    threat: str = "linf"
    """RobustBench's threat model."""
    model_dir: Path = Path("models")
    """RobustBench's checkpoint folder."""
    extra_data: bool = False
    """Mark the model as trained with extra data."""
    title: str = ""
    """The title of the model's paper, for reports."""
    authors: str = ""
    """The authors of that paper."""
    venue: str = ""
    """Where that paper was published."""
    link: Annotated[str, Flag("URL")] = ""
    """The web address of that paper."""
    overwrite: bool = False
    """Replace an imported model at --out."""
    trust_code: bool = False
    """Run the Python code that the model needs."""
