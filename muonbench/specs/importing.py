"""The options of `muonbench import`."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from muonbench.specs.documents import parse_pairs
from muonbench.specs.options import Flag, Options, listed


def _numbers(texts: Any) -> list[str]:
    return [word for text in listed(texts) for word in re.findall(r"[^\s,()\[\]]+", str(text))]


PerChannel = Annotated[list[float], BeforeValidator(_numbers), Flag("R,G,B", repeats=True)]


class ImportOptions(Options):
    weights: Annotated[Path | None, Flag("FILE")] = None
    """A .safetensors or PyTorch file."""
    dataset: str | None = None
    """A name from `muonbench list datasets`, a folder of class folders, or an .npz."""
    data_dir: Path | None = None
    """The data set's folder or its parent.  [default: data]"""
    mean: PerChannel = []
    """Subtracted from pixels in [0,1]."""
    std: PerChannel = []
    """Divides them after that."""
    image_size: int | None = Field(None, ge=1)
    """[default: the library's or the data's]"""
    channels: int | None = Field(None, ge=1)
    """1 reads an image folder as grey."""
    classes: int | None = Field(None, ge=2, le=10**6)
    """[default: the data set's]"""
    arch_opt: Annotated[dict[str, Any], BeforeValidator(parse_pairs), Flag("KEY=VALUE", repeats=True)] = {}
    """An option of the architecture."""
    eps: Annotated[list[str], Flag("NORM=RADIUS", repeats=True)] = []
    """The radii that `attack` will default to."""
    samples: int | None = Field(None, ge=1)
    """Images for the clean accuracy.  [default: up to 10000]"""
    threat: str = "linf"
    """RobustBench's threat model."""
    model_dir: Path = Path("models")
    """RobustBench's checkpoint folder."""
    extra_data: bool = False
    """Mark the model as trained with extra data."""
    trust_code: bool = False
    """Run the Python code that the model needs."""
