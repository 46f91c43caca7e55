"""A `DataLoader` or a `Dataset`, read once into a temporary file.

The attacks come back to each image many times, and must find it the same each time, whatever the loader shuffles or
draws at random. Memory holds one batch at a time.
"""

import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from muonbench.checkpoint import raw_bytes
from muonbench.data.images import Arrays, Images, Split, checked_arrays
from muonbench.errors import MuonbenchError, located
from muonbench.runtime.randomness import forked
from muonbench.runtime.workers import workers_rerun_the_script

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Spooled(Images):
    """Images as float32 in `file`, one after the other."""

    first_labels: Tensor

    def __init__(self, file: IO[bytes], labels: Tensor, shape: tuple[int, int, int]) -> None:
        self.file = file
        self.labels = labels
        self.shape = shape

    def take(self, ids: Tensor) -> Tensor:
        images = torch.empty(len(ids), *self.shape)
        for image, place in zip(images, ids.tolist(), strict=True):
            self.file.seek(place * image.nbytes)
            self.file.readinto(image.numpy())  # type: ignore[attr-defined]
        return images


def _in_dataset_order(source: Any) -> tuple[Iterable[Any], Any]:
    """The batches, and the data set if they are all of it in its own order.

    A loader that only shuffles is read unshuffled and to its end, so that two evaluations can be compared.
    """
    if not isinstance(source, DataLoader):
        batched = not (isinstance(source, Dataset) or hasattr(source, "__getitem__"))
        return (source, None) if batched else (DataLoader(source, batch_size=32), source)
    plain = type(source.sampler) in (RandomSampler, SequentialSampler) and source.batch_size is not None
    if not plain or isinstance(source.dataset, IterableDataset) or len(source.sampler) != len(source.dataset):  # type: ignore[arg-type]
        return source, None
    kept = {name: getattr(source, name) for name in ("batch_size", "num_workers", "collate_fn", "worker_init_fn")}
    return DataLoader(source.dataset, **kept), source.dataset


def _images_and_labels(batch: Any) -> Arrays:
    if isinstance(batch, Mapping):
        parts = [next((batch[key] for key in keys if key in batch), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
    else:
        parts = list(batch[:2]) if isinstance(batch, tuple | list) else []
    if len(parts) < 2 or any(part is None for part in parts):
        raise MuonbenchError(
            "each item must be (image, label), or a dict with the keys `image` and `label`. For tensors, pass y too"
        )
    return checked_arrays(parts[0], parts[1])


def _file_names(dataset: Any) -> list[str] | None:
    """torchvision's folders list their files."""
    if isinstance(dataset, Subset):
        names = _file_names(dataset.dataset)
        return names and [names[index] for index in dataset.indices]
    samples = getattr(dataset, "samples", None)
    root = str(getattr(dataset, "root", ""))
    if not (root and isinstance(samples, list) and all(isinstance(each, tuple) for each in samples)):
        return None
    return [str(path).removeprefix(root).lstrip("/\\") for path, *_ in samples]


def _class_names(dataset: Any) -> list[str] | None:
    """By label, as torchvision's and Hugging Face's data sets have them."""
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *rest = map(_class_names, dataset.datasets)
        if any(first and each and each != first for each in rest):
            raise MuonbenchError("the parts of the ConcatDataset have other classes, so one label means two of them")
        return first
    if getattr(dataset, "target_transform", None):  # The labels are no longer those of its classes.
        return None
    features = getattr(dataset, "features", None)
    labels = [features[key] for key in _LABEL_KEYS if key in features] if isinstance(features, Mapping) else []
    classes = getattr(labels[0], "names", None) if labels else getattr(dataset, "classes", None)
    return (
        [str(name[0] if isinstance(name, tuple) else name) for name in classes] if isinstance(classes, list) else None
    )


def read_loader(source: Any, name: str, seed: int) -> Split:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    labels: list[int] = []
    shapes = set()
    try:
        batches, dataset = _in_dataset_order(source)
        with forked(torch.device("cpu"), seed, "loader"):
            for batch in batches:
                part = _images_and_labels(batch)
                file.write(raw_bytes(part.take(torch.arange(len(part)))))
                labels += part.labels.tolist()  # A kept tensor would pin each batch's memory in the heap.
                shapes.add(part.shape)
    except MuonbenchError:
        raise
    except OSError as error:
        raise MuonbenchError(f"cannot copy the images to {tempfile.gettempdir()}: {located(error)}") from error
    except Exception as error:  # A user's data set may raise anything.
        advice = "Its transform must give tensors of one size in [0,1], as Resize and ToTensor do"
        if getattr(source, "num_workers", 0) and workers_rerun_the_script():
            advice += (
                ". Here each of its workers also imports your script: put the script's work under"
                ' `if __name__ == "__main__":`, or give the DataLoader num_workers=0'
            )
        raise MuonbenchError(f"cannot read the data ({located(error)}). {advice}") from error
    if len(shapes) != 1:
        raise MuonbenchError(
            f"the images have the shapes {sorted(shapes)}: resize them" if shapes else "there are no samples"
        )
    every = torch.tensor(labels)
    images = Spooled(file, every, shapes.pop())
    names = _file_names(dataset)
    images.names = names if names and len(names) == len(images) else None
    weakref.finalize(every, file.close)
    images.first_labels = every  # Relabelled copies share it, and keep the file open.
    dataset = getattr(source, "dataset", source) if isinstance(source, DataLoader) else source
    classes = _class_names(dataset)
    return Split(name, images, 0, class_names=classes, sorted_classes=bool(classes and names))
