"""An `.npz` of images and labels, such as `x` and `y`, `x_test` and `y_test`, or `val_images` and `val_labels`."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from muonbench.data.images import Split, check_labels, checked_arrays
from muonbench.errors import MuonbenchError, brief
from muonbench.formats.manifest import MAX_SIDE
from muonbench.formats.splits import choose_split, exact_split

_ROLES = {"x": "images|image|imgs|data|x", "y": "labels|label|targets|target|y"}
_SMALLER = "Save a part of it, or save the images as files, which are streamed"


def channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[1] not in (1, 3) and x.shape[3] in (1, 3):
        return x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.shape[1] > 4 and x.shape[3] in (2, 4):
        raise MuonbenchError(
            f"x has the shape {x.shape}, which looks like images with an alpha channel last (RGBA). Drop it, as in"
            " x[..., :3], or put the channels first if the model takes them all"
        )
    return x


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    length: int
    """The length of the header itself, in bytes."""


def array_header(archive: np.lib.npyio.NpzFile, name: str) -> Header:
    with archive.zip.open(f"{name}.npy") as member:  # type: ignore[union-attr]
        first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        return Header(*read_header(member), member.tell())


def read_array(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    """Its header is checked first, so that an array past a limit is refused before it is read."""
    shape, _, dtype, _ = array_header(archive, name)
    if max(shape[1:], default=0) > MAX_SIDE:
        raise MuonbenchError(f"{name} has the shape {shape}, and the limit is {MAX_SIDE:,} pixels a side: resize it")
    # Windows has no sysconf, and needs no check: it refuses at once to allocate more than it has.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if (size := math.prod(shape) * dtype.itemsize) > memory:
        raise MuonbenchError(f"{name} takes {size / 2**30:,.0f} GiB, which is more than the memory. {_SMALLER}")
    return archive[name]


@contextmanager
def reading(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Whatever goes wrong inside becomes one refusal that names the file."""
    if not path.is_file():
        raise MuonbenchError(f"there is no data file at {path}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            yield archive
    except MemoryError:
        raise MuonbenchError(f"{path} does not fit in memory. {_SMALLER}") from None
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MuonbenchError(
            f"{path} is damaged or is not an .npz of numbers ({brief(error)}). Data is an .npz, a .csv or a folder"
        ) from error
    except MuonbenchError as error:
        raise MuonbenchError(f"{path}: {error}") from None


def _arrays_by_split(names: list[str]) -> dict[str, dict[str, str]]:
    """By the word for its split, or by "" without one: the array of images `x` and that of labels `y`."""
    found: dict[str, dict[str, str]] = {}
    for name in names:
        for role, words in _ROLES.items():
            forms = (rf"(?:{words})[_-]?([a-z]*)", rf"([a-z]+?)[_-]?(?:{words})")
            for match in filter(None, (re.fullmatch(form, name.lower()) for form in forms)):
                found.setdefault(match[1], {}).setdefault(role, name)
    return {split: pair for split, pair in found.items() if len(pair) == 2 and (not split or exact_split(split))}


def read_npz(path: Path, split: str) -> Split:
    with reading(path) as archive:
        arrays = _arrays_by_split(archive.files)
        needs = f"needs the arrays x and y, or x_{split} and y_{split}, but has {archive.files}"
        if not arrays:
            raise MuonbenchError(f"it {needs}")
        try:
            chosen = arrays[choose_split(filter(None, arrays), split, "it", f"It {needs}")]
        except MuonbenchError:
            if "" not in arrays:
                raise
            chosen = arrays[""]
        pixels = channels_first(read_array(archive, chosen["x"]))
        images = checked_arrays(pixels, read_array(archive, chosen["y"]), bytes_allowed=True)
        classes = 1 + max(int(read_array(archive, each["y"]).max(initial=0)) for each in arrays.values())
        check_labels(0, classes - 1)
        account = f"Read the arrays {chosen['x']} and {chosen['y']}."
        if unused := [name for name in archive.files if name not in chosen.values()]:
            account += f" Not used: {', '.join(unused)}."
    return Split(path.stem, images, classes, split if any(arrays) else "all", account=account)
