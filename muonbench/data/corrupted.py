"""Corrupted versions of a test set, published or generated. None is held in memory."""

import warnings
from collections.abc import Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muonbench.data.download import fetch_folder
from muonbench.data.images import Images
from muonbench.errors import MuonbenchError, brief, from_extra
from muonbench.formats.corruptions import COMMON, SEVERITIES
from muonbench.formats.manifest import Preprocessing
from muonbench.runtime import ranks
from muonbench.runtime.randomness import all_forked, derive_seed
from muonbench.store import digest

_SMALLEST_SIDE = 32
"""The library refuses a smaller image, so one is padded to this."""


class Archive(NamedTuple):
    folder: str
    url: str
    checksum: str


ARCHIVES = {
    "cifar10": Archive(
        "CIFAR-10-C", "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar", "md5:56bf5dcef84df0e2308c6dcbcbbd8499"
    ),
    "cifar100": Archive(
        "CIFAR-100-C",
        "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar",
        "md5:11f0ed0f1191edbf9fa23466ae6021d3",
    ),
}


def _locate(name: str, data_dir: Path) -> Path:
    """`data_dir` may be the folder of the clean images, and the corrupted ones lie beside it."""
    return next(
        (each for each in (data_dir / name, data_dir.resolve().parent / name) if each.is_dir()), data_dir / name
    )


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise MuonbenchError(f"{path} is missing, truncated or damaged ({brief(error)})") from error


class _Rows(Images):
    """From row `start` of a `.npy` file of channels-last bytes. The file is mapped only while a block is read."""

    def __init__(self, path: Path, start: int, clean: Images) -> None:
        self.path = path
        self.start = start
        self.labels = clean.labels
        self.shape = clean.shape

    def take(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(_mapped(self.path)[self.start + ids.numpy()]).permute(0, 3, 1, 2).contiguous() / 255


def cifar_c(archive: Archive, clean: Images, data_dir: Path) -> dict[str, Images]:
    """Each file has the whole test set at severity 1, then at severity 2, and so on."""
    folder = _locate(archive.folder, data_dir)
    if not any(folder.glob("*.npy")):
        ranks.on_first(lambda: fetch_folder(archive.url, archive.checksum, folder))
    labels = _mapped(folder / "labels.npy")
    parts = dict[str, Images]()
    size = len(labels) // len(SEVERITIES)
    channels, *sides = clean.shape
    for name, severity in product(COMMON, SEVERITIES):
        path = folder / f"{name}.npy"
        pixels = _mapped(path)
        start = (severity - 1) * size
        if pixels.shape != (size * len(SEVERITIES), *sides, channels) or pixels.dtype != np.uint8 or size < len(clean):
            raise MuonbenchError(
                f"{path} holds {pixels.dtype} of the shape {pixels.shape}, and not five severities of at least"
                f" {len(clean):,} images of bytes, one for each of the labels"
            )
        # The model may have the classes in another order, but each label here must stand for one of its own.
        pairs = set(zip(labels[start : start + len(clean)].tolist(), clean.labels.tolist(), strict=True))
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            raise MuonbenchError(f"the labels in {folder} are not those of the clean test images, in their order")
        parts[f"{name}/{severity}"] = _Rows(path, start, clean)
    return parts


def imagenet_c(folder_name: str, names: Sequence[str], clean: Images, data_dir: Path) -> dict[str, Images]:
    """The same files under each `CORRUPTION/SEVERITY/`. As in RobustBench, they are resized whole, with no crop."""
    from muonbench.data.files import Files

    folder = _locate(folder_name, data_dir)
    parts = dict[str, Images]()
    for part in (f"{name}/{severity}" for name, severity in product(names, SEVERITIES)):
        paths = [folder / part / file for file in clean.names or ()]
        if missing := next((path for path in paths if not path.is_file()), None):
            raise MuonbenchError(
                f"{missing} is missing. {folder_name} is not downloaded for you: unpack it in {data_dir}"
            )
        files = Files(paths, clean.names or [], clean.labels, Preprocessing(shape=clean.shape, resize="squash"))
        files.keeps_decoded = False
        parts[part] = files
    return parts


class _Generated(Images):
    """Each image's noise follows from the seed and its place, so the batch size changes nothing."""

    def __init__(self, clean: Images, key: str, name: str, severity: int, seed: int) -> None:
        self.clean = clean
        self.labels = clean.labels
        self.shape = clean.shape
        self.key = key
        self.name = name
        self.severity = severity
        self.seed = seed

    def digest(self, quick: bool = False) -> str:
        return digest([self.key, self.name, self.severity, self.seed])

    def _corrupt(self, image: Tensor, sample: int) -> Tensor:
        channels, height, width = self.shape
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        missing = [(0, max(0, _SMALLEST_SIDE - side)) for side in (height, width)]
        key = (self.seed, self.name, self.severity, sample)
        # These two have generators of their own.
        seeding = {"seed": derive_seed(*key) % 2**31} if self.name in ("impulse_noise", "glass_blur") else {}
        with all_forked(torch.device("cpu"), *key):
            padded = np.pad(pixels, [*missing, (0, 0)], "reflect")
            result = _library().corrupt(padded, self.severity, self.name, **seeding)
        colour = torch.from_numpy(np.atleast_3d(result)[:height, :width].copy()).permute(2, 0, 1).float()
        return (colour.mean(0, keepdim=True).round() if channels == 1 else colour) / 255

    def take(self, ids: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # The library's own dependencies warn.
            return torch.stack([*map(self._corrupt, self.clean.take(ids).cpu(), ids.tolist())])


def _library() -> Any:
    return from_extra("imagecorruptions", "corruptions", "generated corruptions need")


def generated(clean: Images, seed: int) -> dict[str, Images]:
    if clean.shape[0] not in (1, 3):
        raise MuonbenchError(
            f"corruptions are defined for grey and colour images, and these have {clean.shape[0]} channels"
        )
    _library()
    key = digest([clean.digest(), version("imagecorruptions-imaug")])
    return {f"{name}/{level}": _Generated(clean, key, name, level, seed) for name, level in product(COMMON, SEVERITIES)}
