"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the binary release or from torchvision's folder."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from muonbench.data.download import fetch_folder
from muonbench.data.images import Arrays, Split
from muonbench.errors import MuonbenchError, brief
from muonbench.runtime import ranks

_PIXELS = 3 * 32 * 32


class _ArraysOnly(pickle.Unpickler):
    """torchvision's files are pickles. These names build a NumPy array and can do nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}
        if (module.split(".")[0] == "numpy" and name in allowed) or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for the code {module}.{name}")


@dataclass(frozen=True)
class Cifar:
    name: str
    classes: int
    url: str
    checksum: str
    binary_folder: str
    python_folder: str
    binary_files: dict[str, list[str]]
    rows: dict[str, int]
    """By split, the number of images in each of its files."""
    label_bytes: int
    label_key: str

    def read(self, data_dir: Path, split: str) -> Split:
        folder = ranks.on_first(lambda: self._locate(data_dir))
        files = [folder / name for name in self.binary_files[split]]
        binary = any(folder.glob("*.bin"))
        parts = [self._read_file(file if binary else file.with_suffix(""), self.rows[split]) for file in files]
        pixels, labels = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
        return Split(self.name, Arrays(pixels.view(-1, 3, 32, 32), labels), self.classes, split)

    def find(self, data_dir: Path) -> Path | None:
        """The folder of its files, if they are there."""
        names = [Path(name) for files in self.binary_files.values() for name in files]
        for folder in (data_dir / self.binary_folder, data_dir / self.python_folder, data_dir):
            if any((folder / name).is_file() or (folder / name.stem).is_file() for name in names):
                return folder
        return None

    def _locate(self, data_dir: Path) -> Path:
        if folder := self.find(data_dir):
            return folder
        fetch_folder(self.url, self.checksum, data_dir / self.binary_folder)
        return data_dir / self.binary_folder

    def _read_file(self, path: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
        if not path.is_file():
            raise MuonbenchError(f"{path} is missing; the whole set is at {self.url}")
        try:
            if path.suffix == ".bin":
                table = np.fromfile(path, np.uint8).reshape(rows, self.label_bytes + _PIXELS)
                pixels = table[:, self.label_bytes :]
                labels = table[:, self.label_bytes - 1]
            else:
                with path.open("rb") as file:
                    batch = _ArraysOnly(file, encoding="latin1").load()
                batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
                pixels = np.asarray(batch["data"], np.uint8).reshape(rows, _PIXELS)
                labels = np.asarray(batch[self.label_key], np.uint8).reshape(rows)
            if labels.max() >= self.classes:
                raise ValueError(f"it has the label {labels.max()}")
        except Exception as error:  # A damaged pickle can raise anything.
            raise MuonbenchError(
                f"{path} is truncated or damaged: it should hold {rows:,} images ({brief(error)})"
            ) from error
        return pixels, labels


CIFAR10 = Cifar(
    name="cifar10",
    classes=10,
    url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    checksum="md5:c32a1d4ab5d03f1284b67883e8d87530",
    binary_folder="cifar-10-batches-bin",
    python_folder="cifar-10-batches-py",
    binary_files={"train": [f"data_batch_{index}.bin" for index in range(1, 6)], "test": ["test_batch.bin"]},
    rows={"train": 10_000, "test": 10_000},
    label_bytes=1,
    label_key="labels",
)
CIFAR100 = Cifar(
    name="cifar100",
    classes=100,
    url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    checksum="md5:03b5dce01913d631647c71ecec9e9cb8",
    binary_folder="cifar-100-binary",
    python_folder="cifar-100-python",
    binary_files={"train": ["train.bin"], "test": ["test.bin"]},
    rows={"train": 50_000, "test": 10_000},
    label_bytes=2,
    label_key="fine_labels",
)
