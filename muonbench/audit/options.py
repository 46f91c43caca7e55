"""The options of `muonbench show` and `muonbench verify`, which open a record's model and images again."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from muonbench.formats.columns import Columns
from muonbench.gate.thresholds import Thresholds
from muonbench.options import Flag, Options


class ReopenOptions(Options):
    model: Annotated[Path | None, Flag("MODEL")] = None
    """The record's model.  [default: where the record says that it was]"""
    dataset: str | None = None
    """The record's images.  [default: the record's, or the model's]"""
    columns: Columns = {}
    """The headings of a table's columns.  [default: the record's]"""
    data_dir: Path | None = None
    """The data set's folder or its parent.  [default: data]"""
    mask: Annotated[Path | None, Flag("FILE|FOLDER")] = None
    """The record's mask, if it has one.  [default: where the record says that it was]"""
    gradients_from: Annotated[Path | None, Flag("MODEL")] = None
    """The twin that gave the record's gradients, if one did."""
    batch_size: int | None = Field(None, ge=1)
    """Images in one pass.  [default: from the image size and the device]"""
    trust_code: bool = False
    """Run the Python code that the model needs."""


class ShowOptions(ReopenOptions, Thresholds):
    """With the thresholds of `check`, whose verdict the page opens with."""

    baseline: Annotated[Path | None, Flag("RECORD")] = None
    """Compare with this record, and put the samples first that it has robust."""
    limit: Annotated[int | None, Flag("N")] = Field(None, ge=1)
    """Show at most so many samples.  [default: 300, or as many as keep the page under 10 MB]"""


class VerifyOptions(ReopenOptions):
    samples: int | None = Field(None, ge=1)
    """The survivors to attack again under each threat.  [default: enough to catch 2 points]"""
    suite: Annotated[str | None, Flag("fast|apgd|autoattack|full")] = None
    """Attack with this suite alone.  [default: fast and the record's own attacks]"""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """To repeat a verification. A submitter must not know it beforehand.  [default: a fresh one]"""
