"""The one interface through which training and evaluation read images."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from muonbench.checkpoint import raw_bytes
from muonbench.data.augment import crop_and_flip
from muonbench.data.fingerprints import fingerprint
from muonbench.errors import MuonbenchError
from muonbench.runtime.randomness import generator

Batches = Iterator[tuple[Tensor, Tensor]]


class Images(ABC):
    labels: Tensor
    shape: tuple[int, int, int]
    resizing: dict[str, Any] | None = None
    """How stored images become the model's input, if they are not used as they are."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def take(self, ids: Tensor) -> Tensor:
        """These images as float32 in [0,1], (batch, channels, height, width)."""

    @abstractmethod
    def subset(self, ids: Tensor) -> "Images": ...

    @abstractmethod
    def digest(self, quick: bool = False) -> str:
        """SHA-256 of the images and labels, in order. If `quick`, a file's name and size stand for its contents."""

    @abstractmethod
    def fingerprints(self) -> list[bytes]:
        """One for each image, from its pixels at 8 bits before any resizing."""

    @abstractmethod
    def stream(self, batches: Tensor, seed: int | None, device: torch.device, workers: int) -> Batches:
        """The images and labels of each row of ids, on `device`, augmented from `seed` unless it is None."""


class Arrays(Images):
    """Images in memory, as uint8 or as floats in [0,1]."""

    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self.pixels, self.labels = pixels, labels.long().cpu()
        self.shape = (pixels.shape[1], pixels.shape[2], pixels.shape[3])

    def take(self, ids: Tensor) -> Tensor:
        return _to_float(self.pixels[ids.to(self.pixels.device)])

    def subset(self, ids: Tensor) -> "Arrays":
        return Arrays(self.pixels[ids.to(self.pixels.device)], self.labels[ids])

    def digest(self, quick: bool = False) -> str:
        sha = hashlib.sha256(str(self.shape).encode())
        for ids in torch.arange(len(self)).split(256):
            sha.update(raw_bytes(self.take(ids)))
        sha.update(raw_bytes(self.labels))
        return sha.hexdigest()

    def fingerprints(self) -> list[bytes]:
        parts = (part if part.dtype == torch.uint8 else (255 * part.float()).round() for part in self.pixels.split(256))
        return [fingerprint(image) for part in parts for image in part.byte().cpu().numpy()]

    def stream(self, batches: Tensor, seed: int | None, device: torch.device, workers: int) -> Batches:
        # The whole epoch's indices and dice go to the device at once, so no step waits on a copy.
        self.pixels, labels, batches = self.pixels.to(device), self.labels.to(device), batches.to(device)
        dice = torch.rand(len(self), 3, generator=generator(seed or 0)).to(device)
        for ids in batches:
            pixels = self.pixels[ids]
            yield _to_float(pixels if seed is None else crop_and_flip(pixels, dice[ids])), labels[ids]


def _to_float(pixels: Tensor) -> Tensor:
    return (pixels.float() / 255 if pixels.dtype == torch.uint8 else pixels.float()).contiguous()


@dataclass
class Split:
    """Images with what is known about them."""

    name: str
    images: Images
    classes: int
    split: str = "test"
    """`train`, `test`, or `all` for data that has no splits."""
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def checked_arrays(x: Any, y: Any, bytes_allowed: bool = False) -> Arrays:
    """A caller's arrays, or the reason why they can't be images with labels."""
    try:
        pixels, labels = torch.as_tensor(x).detach(), torch.as_tensor(y).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise MuonbenchError(f"x and y must be tensors or arrays of numbers: {error}") from error
    if pixels.numel() == 0:
        raise MuonbenchError("there are no samples")
    if pixels.ndim != 4:
        raise MuonbenchError(f"x must be (samples, channels, height, width), not {tuple(pixels.shape)}")
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise MuonbenchError(f"y must hold one class index for each of {len(pixels)} images, not {tuple(labels.shape)}")
    if labels.is_floating_point() and not bool((labels.isfinite() & (labels == labels.round())).all()):
        raise MuonbenchError("the labels must be whole numbers")
    if int(labels.long().min()) < 0:
        raise MuonbenchError(f"the label {int(labels.long().min())} is out of range: labels start at 0")
    if not (bytes_allowed and pixels.dtype == torch.uint8):
        low, high = map(float, torch.aminmax(pixels if pixels.is_floating_point() else pixels.float()))
        if not 0 <= low <= high <= 1:
            cause = "they hold NaN" if low != low else f"they run from {low:.3g} to {high:.3g}"
            advice = "divide them by 255" if low >= 0 and high > 8 else "leave normalisation to the model"
            raise MuonbenchError(f"pixels must be in [0,1], but {cause}: {advice}")
        pixels = pixels if pixels.is_floating_point() else pixels.float()
    return Arrays(pixels, labels.reshape(-1))
