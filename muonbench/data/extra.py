"""Extra training images, such as generated ones, which may be far more than the device holds."""

import hashlib
import logging
import struct
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muonbench.data.augment import Augmentation, crop_and_flip
from muonbench.data.catalog import dataset_name, open_split
from muonbench.data.fingerprints import MOST_KEPT, fingerprint
from muonbench.data.images import Batches, Images, Split, check_labels
from muonbench.data.npz import array_header, channels_first, read_array, reading
from muonbench.errors import MuonbenchError
from muonbench.formats.columns import FIRST
from muonbench.formats.manifest import Preprocessing
from muonbench.runtime.randomness import generator

log = logging.getLogger(__name__)

_NAMES = (("image", "label"), ("x_train", "y_train"), ("x", "y"))


class Mapped(Images):
    """Bytes that stay in their file, or in the host's memory, until a batch needs them."""

    def __init__(self, pixels: np.ndarray, labels: Tensor, checksum: int = 0) -> None:
        self.pixels = pixels
        self.labels = labels
        self.checksum = checksum
        self.shape = (pixels.shape[1], pixels.shape[2], pixels.shape[3])

    def _bytes(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.pixels[ids.numpy()]))

    def take(self, ids: Tensor) -> Tensor:
        return self._bytes(ids).float() / 255

    def subset(self, ids: Tensor) -> "Mapped":
        return Mapped(self.pixels[ids.numpy()], self.labels[ids], self.checksum)

    def digest(self, quick: bool = False) -> str:
        """The archive's own checksum stands for the pixels."""
        return hashlib.sha256(
            f"{self.pixels.shape} {self.checksum}".encode() + self.labels.numpy().tobytes()
        ).hexdigest()

    def fingerprints(self) -> list[bytes]:
        return [fingerprint(image) for image in self.pixels[:: 1 + len(self) // MOST_KEPT]]

    def stream(self, batches: Tensor, augment: Augmentation | None, device: torch.device, workers: int) -> Batches:
        for ids in batches:
            pixels = self._bytes(ids)
            labels = self.labels[ids]
            if augment:
                dice = torch.rand(len(ids), 3, generator=generator(augment.seed, *ids[:8].tolist()))
                pixels = crop_and_flip(pixels, dice, augment.padding, augment.flip)
            pixels, labels = (part.to(device, non_blocking=device.type == "cuda") for part in (pixels, labels))
            yield pixels.float() / 255, labels


def _mapped_array(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    """`np.load` can't map an array inside an archive. One that is compressed has to be read."""
    entry = archive.zip.getinfo(f"{name}.npy")  # type: ignore[union-attr]
    header = array_header(archive, name)
    if header.dtype != np.uint8:
        raise MuonbenchError(f"{name} holds {header.dtype}: save the pixels as uint8, from 0 to 255")
    if entry.compress_type != zipfile.ZIP_STORED:
        return read_array(archive, name)
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)  # The lengths of the entry's name and extra field, which the data follows.
        start = file.tell() + 4 + sum(struct.unpack("<HH", file.read(4))) + header.length
    return np.memmap(path, np.uint8, "r", start, header.shape, "F" if header.fortran_order else "C")


def _read_npz(path: Path) -> Mapped:
    with reading(path) as archive:
        names = {name.lower(): name for name in archive.files}
        found = next(([names[key] for key in pair] for pair in _NAMES if set(pair) <= set(names)), None)
        if found is None:
            raise MuonbenchError(f"it needs the arrays image and label, but has {list(names)}")
        pixels = channels_first(_mapped_array(path, archive, found[0]))
        labels = read_array(archive, found[1])
        if pixels.ndim != 4 or not len(pixels) or labels.size != len(pixels) or (labels != labels.round()).any():
            raise MuonbenchError(f"it needs one whole label for each image, but has {pixels.shape} and {labels.shape}")
        check_labels(int(labels.min()), int(labels.max()))
        checksum = archive.zip.getinfo(f"{found[0]}.npy").CRC  # type: ignore[union-attr]
        return Mapped(pixels, torch.from_numpy(labels.astype(np.int64).ravel()), checksum)


def open_extra(
    name: str, real: Split, class_names: list[str] | None, preprocessing: Preprocessing, data_dir: str | Path | None
) -> Images:
    """The images at `name`, or under `data_dir`, which must fit those of the `real` training split."""
    path = Path(name).expanduser()
    path = Path(data_dir, path) if data_dir and not path.exists() and Path(data_dir, path).exists() else path
    if path.suffix.lower() == ".npz":
        images: Images = _read_npz(path)
    else:
        numbering = {role: value for role, value in real.columns.items() if role == FIRST}
        extra = open_split(dataset_name(path), None, "train", preprocessing, class_names, numbering)
        log.info("Extra data, %s", extra.summary())
        images = extra.images
    if images.shape != real.images.shape:
        raise MuonbenchError(f"{path} has images of shape {images.shape}, but {real.name} has {real.images.shape}")
    if (highest := int(images.labels.max())) >= real.classes:
        raise MuonbenchError(f"{path} has the label {highest}, but {real.name} has {real.classes} classes, from 0")
    return images
