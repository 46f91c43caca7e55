"""An `.npz` of `x` and `y`, or of `x_train`, `y_train`, `x_test` and `y_test`."""

import math
import os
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
    """Of the header itself, in bytes."""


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


def read_npz(path: Path, split: str) -> Split:
    with reading(path) as archive:
        names = {name.lower(): name for name in archive.files}
        suffix = f"_{split}" if f"x_{split}" in names else ""
        if not {f"x{suffix}", f"y{suffix}"} <= set(names):
            raise MuonbenchError(f"it needs the arrays x and y, or x_{split} and y_{split}, but has {list(names)}")
        images = checked_arrays(
            channels_first(read_array(archive, names[f"x{suffix}"])),
            read_array(archive, names[f"y{suffix}"]),
            bytes_allowed=True,
        )
        labels = (read_array(archive, names[name]) for name in ("y", "y_train", "y_test") if name in names)
        classes = 1 + max(int(each.max()) for each in labels)
        check_labels(0, classes - 1)
    return Split(path.stem, images, classes, split if suffix or {"x_train", "x_test"} & set(names) else "all")
