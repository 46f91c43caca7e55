"""Images that stay in their files until a batch needs them."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as transform

from muonbench.data.augment import Augmentation
from muonbench.data.fingerprints import fingerprint
from muonbench.data.images import Batches, Images
from muonbench.errors import MuonbenchError, brief
from muonbench.formats.manifest import MAX_SIDE, Preprocessing
from muonbench.runtime.randomness import forked
from muonbench.runtime.signals import ignore_interrupts
from muonbench.runtime.workers import starting_workers
from muonbench.store import digest

MAX_RESIZED_PIXELS = 4 * MAX_SIDE**2
DECODED_BYTES = 2**30
"""So much of the prepared images is kept between the stages of an attack: about 7,000 ImageNet crops."""


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's `convert` would clip deeper grey at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, np.float64)
    # Pillow opens 16-bit PGM files, and in older versions PNG files, in its 32-bit mode.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))
    if sixteen_bits or (image.mode == "F" and 0 <= values.min() <= values.max() <= 1):
        return Image.fromarray((values / 257 if sixteen_bits else (255 * values).round()).astype(np.uint8))
    raise ValueError(
        "its 32-bit pixels do not say which value is white; save it with 8 or 16 bits, or as floats in [0,1]"
    )


def _refuse_stack(image: Image.Image) -> None:
    """The pages of a TIFF file may be channels, slices or scans. Smaller ones are previews of the first."""
    if isinstance(image, TiffImageFile) and image.is_animated:
        sizes = [page.size for page in ImageSequence.Iterator(image)]
        if any(size >= sizes[0] for size in sizes[1:]):
            raise ValueError(f"it has {len(sizes)} pages; save each as a file, or stack them as channels in an .npz")
        image.seek(0)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise MuonbenchError(f"cannot read the image {path} ({brief(error)})") from error


def _decode(path: Path, channels: int) -> Image.Image:
    with _opened(path) as image:
        _refuse_stack(image)
        ImageOps.exif_transpose(image, in_place=True)
        return _to_eight_bits(image).convert({1: "L", 4: "RGBA"}.get(channels, "RGB"))


def _covering(image: Image.Image, size: list[int]) -> list[int]:
    """The least height and width, in the image's own proportions, that cover `size`."""
    width, height = image.size
    rows, columns = size
    if rows * width >= columns * height:
        return [rows, rows * width // height]
    return [columns * height // width, columns]


def prepared(image: Image.Image, spec: Preprocessing) -> Tensor:
    """Resized, and cropped at its centre."""
    size = list(spec.shape[1:])
    if spec.resize != "none":
        scaled = spec.resize_to if spec.resize == "squash" else _covering(image, spec.resize_to)
        if scaled[0] * scaled[1] > MAX_RESIZED_PIXELS:
            raise MuonbenchError(
                f"an image of {image.height}×{image.width} would be resized to {scaled[0]:,}×{scaled[1]:,}, "
                f"which is past the limit of {MAX_RESIZED_PIXELS:,} pixels. Crop it, or import with another --resize"
            )
        image = transform.resize(image, scaled, InterpolationMode(spec.interpolation))
    if spec.crop_rounds_down:
        image = transform.crop(image, (image.height - size[0]) // 2, (image.width - size[1]) // 2, *size)
    return transform.to_tensor(transform.center_crop(image, size))


class Files(Images):
    names: list[str]
    preprocessing: Preprocessing
    keeps_decoded = True

    def __init__(self, paths: list[Path], names: list[str], labels: Tensor, preprocessing: Preprocessing) -> None:
        self.paths = paths
        self.names = names
        self.labels = labels
        self.preprocessing = preprocessing
        self.shape = preprocessing.shape
        self._decoded: dict[int, Tensor] = {}

    @classmethod
    def shuffled(cls, found: Mapping[str, tuple[Path, int]], preprocessing: Preprocessing) -> "Files":
        """From each name's file and label, in a fixed shuffled order: the first N must not all be one class."""
        return cls.in_order(found, sorted(found, key=digest), preprocessing)

    @classmethod
    def in_order(cls, found: Mapping[str, tuple[Path, int]], names: list[str], preprocessing: Preprocessing) -> "Files":
        paths, labels = zip(*(found[name] for name in names), strict=True)
        return cls(list(paths), names, torch.tensor(labels), preprocessing)

    def load(self, index: int, augment: Augmentation | None = None) -> Tensor:
        """One image: resized and cropped at its centre or, with `augment`, cropped at random and perhaps mirrored."""
        image = _decode(self.paths[index], self.shape[0])
        if augment is None:
            return prepared(image, self.preprocessing)
        return self.random_view(image, index, augment, self.preprocessing.interpolation)

    def random_view(self, image: Image.Image, index: int, augment: Augmentation, interpolation: str) -> Tensor:
        """It is the same view for every picture of one size and `index`."""
        with forked(torch.device("cpu"), augment.seed, index):
            box = RandomResizedCrop.get_params(image, [augment.least_area, 1.0], [3 / 4, 4 / 3])
            image = transform.resized_crop(image, *box, list(self.shape[1:]), InterpolationMode(interpolation))
            return transform.to_tensor(transform.hflip(image) if augment.flip and torch.rand(()) < 0.5 else image)

    def prepared_as(self, preprocessing: Preprocessing) -> "Files":
        outside_the_model = {"shape", "crop_fraction", "interpolation", "resize", "crop_rounds_down"}
        if all(getattr(preprocessing, name) == getattr(self.preprocessing, name) for name in outside_the_model):
            return self
        return Files(self.paths, self.names, self.labels, preprocessing)

    def stored_size(self) -> tuple[int, int] | None:
        """It goes by the first few files."""
        sizes = {_decode(path, 1).size[::-1] for path in self.paths[:32]}
        return sizes.pop() if len(sizes) == 1 else None

    def size_of(self, sample: int) -> tuple[int, int]:
        with _opened(self.paths[sample]) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if is_turned else (image.height, image.width)

    def take(self, ids: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(self._pixels, ids.tolist()))) / 255

    def _pixels(self, index: int) -> Tensor:
        """One image as bytes. The cache evicts nothing: all stages read in one order, so it would then never hit."""
        if (pixels := self._decoded.get(index)) is None:
            pixels = (255 * self.load(index)).round().byte()
            if self.keeps_decoded and len(self._decoded) * pixels.numel() < DECODED_BYTES:
                self._decoded[index] = pixels
        return pixels

    def subset(self, ids: Tensor) -> "Files":
        paths, names = ([each[index] for index in ids.tolist()] for each in (self.paths, self.names))
        return Files(paths, names, self.labels[ids], self.preprocessing)  # type: ignore[arg-type]

    def digest(self, quick: bool = False) -> str:
        """A hash of the files, not of the crops, so that models with different preprocessing stay comparable."""
        sha = hashlib.sha256()
        for path, label in zip(self.paths, self.labels.tolist(), strict=True):
            sha.update(f"{label} {path.stat().st_size} ".encode())
            sha.update(path.name.encode(errors="surrogateescape") if quick else path.read_bytes())
        return sha.hexdigest()

    def fingerprints(self) -> list[bytes]:
        def of(path: Path) -> bytes:
            return fingerprint(np.atleast_3d(np.asarray(_decode(path, self.shape[0]))).transpose(2, 0, 1))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(of, self.paths))

    def stream(self, batches: Tensor, augment: Augmentation | None, device: torch.device, workers: int) -> Batches:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        loader = DataLoader(
            _Batches(self, batches, augment),
            batch_size=None,
            num_workers=min(workers, cores),
            worker_init_fn=ignore_interrupts,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Else the loader draws from the global one.
        )
        with starting_workers():
            iterator: Any = iter(loader)
        try:
            for batch in iterator:
                if isinstance(batch, MuonbenchError):
                    raise batch
                images, labels = (part.to(device, non_blocking=device.type == "cuda") for part in batch)
                yield images, labels
        finally:
            if workers:
                iterator._shutdown_workers()  # At exit, Python would send them SIGTERM and then wait for ever.


class _Batches(Dataset):
    def __init__(self, files: Files, batches: Tensor, augment: Augmentation | None) -> None:
        self.files = files
        self.batches = batches
        self.augment = augment

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | MuonbenchError:
        ids = self.batches[step]
        try:
            return torch.stack([self.files.load(index, self.augment) for index in ids.tolist()]), self.files.labels[ids]
        except MuonbenchError as error:  # Raised in a worker, it would come back wrapped in a traceback.
            return error
