"""The one interface through which training and evaluation read images."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from muonbench.checkpoint import raw_bytes
from muonbench.data.augment import Augmentation, crop_and_flip
from muonbench.data.class_names import numbers_in, places
from muonbench.data.fingerprints import fingerprint
from muonbench.errors import MuonbenchError, some
from muonbench.formats.manifest import MAX_CLASSES, MAX_SIDE, Preprocessing
from muonbench.runtime.randomness import generator

if TYPE_CHECKING:
    from muonbench.data.masks import Masks

_ROUNDING = 1e-5
"""Undoing a normalisation can leave a pixel this far outside [0,1]."""
Batches = Iterator[tuple[Tensor, Tensor]]


class Images(ABC):
    labels: Tensor
    shape: tuple[int, int, int]
    preprocessing: Preprocessing | None = None
    """How stored images become the model's input, if they are not used as they are."""
    names: list[str] | None = None
    """The file of each image, relative to the data set."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def are_files(self) -> bool:
        return self.preprocessing is not None

    @abstractmethod
    def take(self, ids: Tensor) -> Tensor:
        """These images as float32 in [0,1], (batch, channels, height, width)."""

    def subset(self, ids: Tensor) -> "Images":
        return _Subset(self, ids)

    def prepared_as(self, preprocessing: Preprocessing) -> "Images":
        """The same images, resized and cropped in another way if they are files."""
        return self

    def stored_size(self) -> tuple[int, int] | None:
        """The height and width of the images before any resizing, if they agree."""
        return self.shape[1:]

    def size_of(self, sample: int) -> tuple[int, int]:
        """The height and width of one image before any resizing."""
        return self.shape[1:]

    def digest(self, quick: bool = False) -> str:
        """SHA-256 of the images and labels, in order. If `quick`, a file's name and size stand for its contents."""
        sha = hashlib.sha256(str(self.shape).encode())
        for ids in torch.arange(len(self)).split(16):
            sha.update(raw_bytes(self.take(ids)))
        sha.update(raw_bytes(self.labels))
        return sha.hexdigest()

    def fingerprints(self) -> list[bytes]:
        """One for each image, from its pixels at 8 bits before any resizing."""
        blocks = torch.arange(len(self)).split(64)
        return [each for ids in blocks for each in Arrays(self.take(ids), self.labels[ids]).fingerprints()]

    def stream(self, batches: Tensor, augment: Augmentation | None, device: torch.device, workers: int) -> Batches:
        """The images and labels of each row of ids, on `device`, changed at random unless `augment` is None."""
        raise MuonbenchError("these images are for evaluation; train on a folder, a .csv or an .npz")


class _Subset(Images):
    def __init__(self, whole: Images, ids: Tensor) -> None:
        self.whole = whole
        self.ids = ids
        self.labels = whole.labels[ids]
        self.shape = whole.shape
        self.names = whole.names and [whole.names[index] for index in ids.tolist()]

    def take(self, ids: Tensor) -> Tensor:
        return self.whole.take(self.ids[ids])


class Arrays(Images):
    """Images in memory, as uint8 or as floats in [0,1]."""

    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self.pixels = pixels
        self.labels = labels.long().cpu()
        self.shape = (pixels.shape[1], pixels.shape[2], pixels.shape[3])

    def take(self, ids: Tensor) -> Tensor:
        return _to_float(self.pixels[ids.to(self.pixels.device)])

    def subset(self, ids: Tensor) -> "Arrays":
        return Arrays(self.pixels[ids.to(self.pixels.device)], self.labels[ids])

    def fingerprints(self) -> list[bytes]:
        parts = (part if part.dtype == torch.uint8 else (255 * part.float()).round() for part in self.pixels.split(256))
        return [fingerprint(image) for part in parts for image in part.byte().cpu().numpy()]

    def stream(self, batches: Tensor, augment: Augmentation | None, device: torch.device, workers: int) -> Batches:
        # The whole epoch's indices and dice go to the device at once, so no step waits on a copy.
        self.pixels = self.pixels.to(device)
        labels = self.labels.to(device)
        batches = batches.to(device)
        dice = torch.rand(len(self), 3, generator=generator(augment.seed if augment else 0)).to(device)
        for ids in batches:
            pixels = self.pixels[ids]
            yield (
                _to_float(crop_and_flip(pixels, dice[ids], augment.padding, augment.flip) if augment else pixels),
                labels[ids],
            )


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
    sorted_classes: bool = False
    """Whether the labels are just the places of `class_names` in text order, which a model need not share."""
    source: str | None = None
    """What --dataset named."""
    columns: dict[str, str] = field(default_factory=dict)
    account: str = ""
    """For the terminal: which folders, columns or arrays were read, and which were not."""
    numbers: dict[int, int] | None = None
    """What `class_numbers` gives, once the labels have been changed to a model's."""
    masks: "Masks | None" = None
    """The pixels that an adversary may change, if not all."""

    def subset(self, ids: Tensor) -> "Split":
        return replace(self, images=self.images.subset(ids), masks=self.masks and self.masks.subset(ids))

    def summary(self) -> str:
        return f"{self.name}: {len(self.images):,} images. {self.account}".strip()

    def class_numbers(self) -> dict[int, int]:
        """By label, the number that the data itself gives each class, in its name or as its label. It may be empty."""
        if self.numbers is not None:
            return self.numbers
        if self.class_names and self.sorted_classes:
            return dict(enumerate(numbers_in(self.class_names) or []))
        return {label: label for label in range(max(self.classes, 1 + int(self.images.labels.max())))}

    def _relabelled(self, labels: dict[int, int], **changes: Any) -> "Split":
        """`labels` has the new label for each present one."""
        images = copy.copy(self.images)
        images.labels = torch.tensor([labels.get(label, 0) for label in range(1 + max(labels))])[images.labels]
        numbers = {labels[label]: number for label, number in self.class_numbers().items() if label in labels}
        return replace(self, images=images, numbers=numbers, sorted_classes=False, **changes)

    def in_order_of(self, class_names: list[str] | None, names: list[str] | None = None) -> "Split | None":
        """With the labels of a model that has these `class_names`. None unless each class here is one of them.

        `names` are those of this split's classes, if it does not have them itself.
        """
        names = self.class_names or names
        if not (class_names and names):
            return None
        labels = {label: place for label, place in enumerate(places(names, class_names)) if place is not None}
        if not set(self.images.labels.unique().tolist()) <= set(labels):
            return None
        return self._relabelled(labels, classes=len(class_names), class_names=class_names)

    def counted_from(self, first: int, class_names: list[str] | None) -> "Split":
        """With the class whose number is `first` as the first output of a model that has these `class_names`."""
        numbers = self.class_numbers()
        if not numbers:
            raise MuonbenchError(
                f"--columns first={first} is for numbered classes, but those of {self.name} are"
                f" {some(self.class_names or [])}. Import the model with --class-names in the order of its outputs"
            )
        lowest = min(numbers[label] for label in self.images.labels.unique().tolist())
        if lowest < first:
            raise MuonbenchError(f"{self.name} has the class {lowest}, so it can't count from --columns first={first}")
        labels = {label: number - first for label, number in numbers.items() if number >= first}
        check_labels(0, max(labels.values()))
        classes = len(class_names) if class_names else 1 + max(labels.values())
        return self._relabelled(labels, classes=classes, class_names=class_names)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # torch takes no reversed, read-only or byte-swapped view.
        values = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
    return torch.as_tensor(values).detach()


def _in_the_box(pixels: Tensor) -> Tensor:
    pixels = pixels if pixels.is_floating_point() else pixels.float()
    low, high = map(float, torch.aminmax(pixels))
    if 0 <= low <= high <= 1:
        return pixels
    rounding = max(_ROUNDING, 2 * torch.finfo(pixels.dtype).eps)
    if -rounding <= low <= high <= 1 + rounding:
        return pixels.clamp(0, 1)
    cause = "they hold NaN" if low != low else f"they run from {low:.3g} to {high:.3g}"
    scale = "divide them by 255" if high <= 255 else "divide them by the largest value that a pixel can take"
    advice = scale if low >= 0 and high > 8 else "leave normalisation to the model"
    raise MuonbenchError(f"pixels must be in [0,1], but {cause}: {advice}")


def checked_arrays(x: Any, y: Any, bytes_allowed: bool = False) -> Arrays:
    """A caller's arrays, or the reason why they can't be images with labels."""
    try:
        pixels = _as_tensor(x)
        labels = _as_tensor(y)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MuonbenchError(f"x and y must be tensors or arrays of numbers: {error}") from error
    if pixels.numel() == 0:
        raise MuonbenchError("there are no samples")
    if pixels.ndim != 4:
        raise MuonbenchError(f"x must be (samples, channels, height, width), not {tuple(pixels.shape)}")
    if max(pixels.shape[2:]) > MAX_SIDE:
        raise MuonbenchError(f"x has the shape {tuple(pixels.shape)}, and the limit is {MAX_SIDE:,} pixels a side")
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise MuonbenchError(f"y must hold one class index for each of {len(pixels)} images, not {tuple(labels.shape)}")
    if labels.is_floating_point() and not bool((labels.isfinite() & (labels == labels.round())).all()):
        raise MuonbenchError("the labels must be whole numbers")
    check_labels(*map(int, torch.aminmax(labels.cpu().double())))
    return Arrays(pixels if bytes_allowed and pixels.dtype == torch.uint8 else _in_the_box(pixels), labels.reshape(-1))


def check_labels(lowest: int, highest: int) -> None:
    if lowest < 0:
        raise MuonbenchError(f"the label {lowest} is out of range: labels start at 0")
    if highest >= MAX_CLASSES:
        raise MuonbenchError(
            f"the label {highest} is out of range: the limit is {MAX_CLASSES:,} classes, counted from 0"
        )
