"""The options of an evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from muonbench.formats.columns import Columns
from muonbench.formats.criterion import NamedMistakes
from muonbench.formats.documents import parse_pairs
from muonbench.formats.threat import norm_name
from muonbench.options import Flag, Options, listed


def _by_name(threats: Any) -> dict[str, Any]:
    """`patch` and `patch:side=5` as a table of sizes by name."""
    if isinstance(threats, Mapping):
        return dict(threats)
    named = [str(text).strip().partition(":") for text in listed(threats)]
    if len({norm_name(name) for name, _, _ in named}) < len(named):
        raise ValueError("name each threat once. Only a norm takes several sizes, through --eps")
    return {name: parse_pairs(text.split(",")) if text else None for name, _, text in named}


class AttackOptions(Options):
    """The flags of `attack`, the keywords of `evaluate`, and the keys of a study's `[[attack]]` table."""

    threats: Annotated[dict[str, Any], BeforeValidator(_by_name), Flag("NAME[:KEY=VALUE,...]", "threat", True)] = {}
    """A threat to attack under, from `muonbench list threats`. With it, only the norms that --norms or --eps names are
    attacked."""
    mask: Annotated[Any, Flag("FILE|FOLDER")] = None
    """Only the pixels that are white in this picture may change. A folder has one for each image, under its name."""
    errors: Annotated[NamedMistakes, Flag("TRUE:PREDICTED,...", repeats=True)] = None
    """Only these mistakes count, by name or number. * is any class, so *:stop is a targeted attack."""
    suite: Annotated[str | None, Flag("fast|apgd|autoattack|full")] = None
    """The set of attacks to run.  [default: fast, unless --attack is given]"""
    attacks: Annotated[list[Any], BeforeValidator(listed), Flag("NAME[:KEY=VALUE,...]", "attack", repeats=True)] = []
    """An attack to run, from `muonbench list attacks`."""
    batch_size: int | None = None
    """The number of images in one pass.  [default: from the image size and the device]"""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the attacks' random numbers."""
    curve: bool = False
    """Also find each sample's smallest perturbation: up to --eps or, without it, until most images have fallen."""
    certify: bool = False
    """Also prove images robust, which bounds each ball's accuracy from below."""
    eot: Annotated[int | None, Flag("N")] = Field(None, ge=1, le=10_000)
    """For a randomised model: average each gradient over N passes, and take verdicts by majority."""
    queries: Annotated[int | None, Flag("N")] = Field(None, ge=1, le=10**6)
    """For a black box: the most queries for each image, under all threats together.  [default: 10000]"""
    reject_class: Annotated[int | None, Flag("K")] = Field(None, ge=0)
    """The output that means "rejected". An attack must avoid it, and a rejected clean image is an error."""

    surrogates: Annotated[list[Path], BeforeValidator(listed), Flag("MODEL", "surrogate", repeats=True)] = []
    """Transfer from this model."""
    gradients_from: Annotated[Path | None, Flag("MODEL")] = None
    """For a model without usable gradients: take them from this differentiable twin."""
    dataset: str | None = None
    """A name from `muonbench list datasets`, a folder of class folders, a .csv or an .npz.  [default: the model's]"""
    columns: Columns = {}
    """A table's headings. split=NAME:VALUE tests on the rows with that value; first=1 counts the classes from 1."""
    data_dir: Path | None = None
    """The data set's folder or its parent.  [default: data]"""
    samples: int | None = Field(None, ge=1)
    """The first N test images.  [default: all]"""
    norms: str | list[str] | None = None
    """Some of linf,l2,l1.  [default: all that have a radius]"""
    eps: Annotated[str | list[str] | dict[str, Any], Flag("NORM=RADIUS[,RADIUS...]", repeats=True)] = []
    """The radius of a norm. Several radii give the accuracy at each.  [default: the model's]"""
    save_adversarial: bool = False
    """Keep the counterexamples beside the record."""
    overwrite: bool = False
    """Attack again, and replace the record at --out."""
    trust_code: bool = False
    """Run the Python code that a model needs."""

    @field_validator("suite")
    @classmethod
    def _in_any_case(cls, name: str | None) -> str | None:
        return name and name.strip().lower()

    @field_validator("batch_size")
    @classmethod
    def _positive(cls, size: int | None) -> int | None:
        if size is not None and size < 1:
            raise ValueError(f"the batch size must be at least 1, not {size}")
        return size
