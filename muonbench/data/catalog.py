"""The data sets known by name, with their standard threats, and the choice of a reader for any other."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from muonbench.data.cifar import CIFAR10, CIFAR100
from muonbench.data.images import Split
from muonbench.data.npz import read_npz
from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.manifest import Preprocessing

DEFAULT_DATA_DIR = Path("data")


@dataclass(frozen=True)
class Conventions:
    """What a data set's users agree on. A user's own data has no standard radii."""

    summary: str = ""
    classes: int | None = None
    preprocessing: Preprocessing | None = None
    radii: dict[str, str] = field(default_factory=dict)
    attack_steps: dict[str, int] = field(default_factory=dict)
    threats: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The usual options of the threats that are not balls."""
    class_names: list[str] | None = None
    splits_overlap: bool = False
    """Its official test split repeats a few training images, and everyone reports on it as it is."""


_CIFAR_RADII = {"linf": "8/255", "l2": "0.5", "l1": "12"}
_CLOTHES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
PHOTOS = Preprocessing(shape=(3, 224, 224), mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], crop_fraction=0.875)
DATASETS = {
    "cifar10": Conventions(
        "CIFAR-10; downloaded when absent",
        10,
        Preprocessing(shape=(3, 32, 32), mean=[0.4914, 0.4822, 0.4465], std=[0.2471, 0.2435, 0.2616]),
        _CIFAR_RADII,
        class_names=["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
    ),
    "cifar100": Conventions(
        "CIFAR-100; downloaded when absent",
        100,
        Preprocessing(shape=(3, 32, 32), mean=[0.5071, 0.4865, 0.4409], std=[0.2673, 0.2564, 0.2762]),
        _CIFAR_RADII,
        splits_overlap=True,
    ),
    "fashion-mini": Conventions(
        "6,000 images of Fashion-MNIST; part of the package",
        10,
        Preprocessing(shape=(1, 28, 28), mean=[0.286], std=[0.353]),
        {"linf": "0.1", "l2": "1", "l1": "8"},
        class_names=_CLOTHES,
    ),
    "imagenet": Conventions(
        "ImageNet-1k, as train/ and val/ folders of synsets",
        1000,
        PHOTOS,
        {"linf": "4/255", "l2": "2", "l1": "255"},
        {"linf": 5, "l2": 10, "l1": 15},
        splits_overlap=True,
    ),
}


def dataset_name(dataset: str | Path) -> str:
    """A built-in name in its plain spelling, or the path of the user's data."""
    spellings = {name.replace("-", ""): name for name in DATASETS}
    plain = re.sub(r"[-_\s]", "", str(dataset).lower())
    if plain in spellings:
        return spellings[plain]
    return Path(dataset).as_posix()


def conventions(dataset: str | None) -> Conventions:
    return DATASETS.get(dataset or "", Conventions())


def usual_class_names(dataset: str | None) -> list[str] | None:
    """What to call a built-in data set's classes in output."""
    if dataset != "imagenet":
        return conventions(dataset).class_names
    from timm.data import ImageNetInfo

    return [synonyms.partition(",")[0] for synonyms in ImageNetInfo().label_descriptions()]


def _user_path(dataset: str, data_dir: str | Path | None) -> Path:
    """`data_dir` may be the data itself, which has moved, or the folder that holds it."""
    path = Path(dataset).expanduser()
    if not (path.exists() or path.suffix or "/" in dataset or (data_dir and Path(data_dir, path).exists())):
        raise MuonbenchError(
            f"{unknown('data set', dataset, DATASETS)} Or give the path of a folder, a .csv or an .npz."
        )
    if data_dir is not None:
        home = Path(data_dir).expanduser()
        path = home / path.name if (home / path.name).exists() or (path.suffix and home.is_dir()) else home
    if not path.exists():
        raise MuonbenchError(f"there is no data at {path}. Say where it is with --dataset or --data-dir")
    return path


def open_split(
    dataset: str,
    data_dir: str | Path | None,
    split: str,
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
) -> Split:
    """The `train` or `test` images. `preprocessing` and `class_names` apply to data that comes as files."""
    home = Path(data_dir or DEFAULT_DATA_DIR).expanduser()
    if dataset == "fashion-mini":
        return read_npz(Path(__file__).parent / "fashion_mini" / "fashion-mini.npz", split)
    if dataset in ("cifar10", "cifar100"):
        return (CIFAR10 if dataset == "cifar10" else CIFAR100).read(home, split)
    path = home if dataset == "imagenet" else _user_path(dataset, data_dir)
    is_table = path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()
    if dataset != "imagenet" and path.is_file() and not is_table:
        return read_npz(path, split)
    from muonbench.data import folders, label_table  # torchvision takes a second to load.

    if is_table:
        return label_table.read_label_table(path, split, preprocessing or PHOTOS, class_names)
    if dataset == "imagenet":
        return folders.read_imagenet(path, split, preprocessing or PHOTOS)
    return folders.read_folder(path, split, preprocessing or PHOTOS, class_names)


def at_hand(dataset: str | None, data_dir: str | Path | None) -> bool:
    """Whether the user has, or says where to find, this data: nothing need be downloaded."""
    if dataset is None or dataset == "fashion-mini" or data_dir is not None:
        return dataset is not None
    if dataset in DATASETS:
        return any(DEFAULT_DATA_DIR.glob(dataset.replace("cifar", "cifar-") + ("*" if dataset == "imagenet" else "-*")))
    return Path(dataset).expanduser().exists()


def first_samples(split: Split, samples: int | None) -> Split:
    if samples is None:
        return split
    if not 1 <= samples <= len(split.images):
        raise MuonbenchError(
            f"--samples must be from 1 to {len(split.images)}, the size of {split.name}, not {samples}"
        )
    return replace(split, images=split.images.subset(torch.arange(samples)))
