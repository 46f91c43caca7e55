"""An `.npz` of `x` and `y`, or of `x_train`, `y_train`, `x_test` and `y_test`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from muonbench.data.images import Split, checked_arrays
from muonbench.errors import MuonbenchError, brief


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[1] not in (1, 3) and x.shape[3] in (1, 3):
        return x.transpose(0, 3, 1, 2)
    return x


def read_npz(path: Path, split: str) -> Split:
    if not path.is_file():
        raise MuonbenchError(f"there is no data file at {path}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = {name.lower(): name for name in archive.files}
            suffix = f"_{split}" if f"x_{split}" in names else ""
            if not {f"x{suffix}", f"y{suffix}"} <= set(names):
                raise MuonbenchError(f"it needs the arrays x and y, or x_{split} and y_{split}, but has {list(names)}")
            images = checked_arrays(
                _channels_first(archive[names[f"x{suffix}"]]), archive[names[f"y{suffix}"]], bytes_allowed=True
            )
            classes = 1 + max(int(archive[names[name]].max()) for name in ("y", "y_train", "y_test") if name in names)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MuonbenchError(f"{path} is damaged or is not an .npz of numbers ({brief(error)})") from error
    except MuonbenchError as error:
        raise MuonbenchError(f"{path}: {error}") from None
    return Split(path.stem, images, classes, split if suffix or {"x_train", "x_test"} & set(names) else "all")
