"""The data sets known by name, with their standard threats, and the choice of a reader for any other."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from muonbench.data.cifar import CIFAR10, CIFAR100
from muonbench.data.class_names import labeller, places
from muonbench.data.images import Split
from muonbench.data.npz import read_npz
from muonbench.errors import MuonbenchError, some, unknown
from muonbench.formats.columns import FIRST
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
_SMALL_THREATS = {"l0": {"pixels": 20}, "patch": {"side": 5}, "spatial": {"degrees": 30, "pixels": 3}}
_CLOTHES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
PHOTOS = Preprocessing(shape=(3, 224, 224), mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], crop_fraction=0.875)
DATASETS = {
    "cifar10": Conventions(
        "CIFAR-10; downloaded when absent",
        10,
        Preprocessing(shape=(3, 32, 32), mean=[0.4914, 0.4822, 0.4465], std=[0.2471, 0.2435, 0.2616]),
        _CIFAR_RADII,
        threats=_SMALL_THREATS,
        class_names=["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
    ),
    "cifar100": Conventions(
        "CIFAR-100; downloaded when absent",
        100,
        Preprocessing(shape=(3, 32, 32), mean=[0.5071, 0.4865, 0.4409], std=[0.2673, 0.2564, 0.2762]),
        _CIFAR_RADII,
        threats=_SMALL_THREATS,
        splits_overlap=True,
    ),
    "fashion-mini": Conventions(
        "6,000 images of Fashion-MNIST; part of the package",
        10,
        Preprocessing(shape=(1, 28, 28), mean=[0.286], std=[0.353]),
        {"linf": "0.1", "l2": "1", "l1": "8"},
        threats=_SMALL_THREATS,
        class_names=_CLOTHES,
    ),
    "imagenet": Conventions(
        "ImageNet-1k, as train/ and val/ folders of synsets",
        1000,
        PHOTOS,
        {"linf": "4/255", "l2": "2", "l1": "255"},
        {"linf": 5, "l2": 10, "l1": 15},
        {"l0": {"pixels": 200}, "patch": {"side": 20}, "spatial": {"degrees": 30, "pixels": 24}},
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


def relocated(dataset: str, data_dir: str | Path | None) -> str:
    """Where the data is that a model or a record names. `data_dir` may be its new place, or its new parent."""
    if dataset in DATASETS or data_dir is None:
        return dataset
    path = Path(dataset).expanduser()
    home = Path(data_dir).expanduser()
    if (home / path.name).exists():
        return (home / path.name).as_posix()
    moved = home.exists() and (home.name == path.name or not path.exists()) and home.is_file() == bool(path.suffix)
    return home.as_posix() if moved else dataset


def _user_path(dataset: str, data_dir: str | Path | None) -> Path:
    """A path that exists is never replaced. Any other is looked for under `data_dir`."""
    path = Path(dataset).expanduser()
    homes = [Path(data_dir).expanduser()] if data_dir is not None else []
    places = [path, *(each for home in homes for each in (home / path, home / path.name))]
    if found := next((each for each in (*places, *(h for h in homes if h.name == path.name)) if each.exists()), None):
        return found
    if not (path.suffix or "/" in dataset):
        raise MuonbenchError(
            f"{unknown('data set', dataset, DATASETS)} Or give the path of a folder, a .csv or an .npz."
        )
    raise MuonbenchError(f"there is no data at {places[-1]}. Say where it is with --dataset or --data-dir")


def open_split(
    dataset: str,
    data_dir: str | Path | None,
    split: str,
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> Split:
    """The `train` or `test` images, with the labels of a model that has `class_names`. Files get `preprocessing`."""
    layout = dict(columns or {})
    first = layout.pop(FIRST, None)
    data = _read(dataset, data_dir, split, preprocessing, class_names if first is None else None, layout)
    data.source = dataset
    data.columns = dict(columns or {})
    if first is not None:
        return data.counted_from(int(first), class_names)
    if dataset in DATASETS and class_names:
        return matched(data, class_names, usual_class_names(dataset))
    return by_numbered_names(data, class_names) or data


def by_numbered_names(data: Split, class_names: list[str] | None) -> Split | None:
    """Where a model's classes are named by numbers, as after training on numbered folders, a label is such a name."""
    if data.class_names or not (class_names and all(name.isdecimal() for name in class_names)):
        return None
    names = {int(name): name for name in class_names}
    return data.in_order_of(class_names, [names.get(label, "") for label in range(data.classes)])


def matched(data: Split, class_names: list[str], names: list[str] | None = None) -> Split:
    """For data whose labels are indices already. `names` are those of its classes, if it does not have them itself.

    Names that the model lacks, such as synonyms, are no fault while all the others stand in the model's order.
    """
    names = data.class_names or names
    if not names or names == class_names:
        return data
    labels = places(names, class_names)
    if all(label in (None, place) for place, label in enumerate(labels)):
        if data.sorted_classes and None in labels:  # Text order alone says nothing of the model's.
            labeller(class_names)(names[labels.index(None)], data.name)
        return replace(data, sorted_classes=False)
    if ordered := data.in_order_of(class_names, names):
        return ordered
    raise MuonbenchError(
        f"the classes of {data.name} ({some(names)}) are in another order than the model's ({some(class_names)}), and"
        f" {names[labels.index(None)]!r} is not among those. Rename it, or import the model with other --class-names"
    )


def _read(
    dataset: str,
    data_dir: str | Path | None,
    split: str,
    preprocessing: Preprocessing | None,
    class_names: list[str] | None,
    columns: Mapping[str, str],
) -> Split:
    if columns and (dataset in DATASETS or dataset.lower().endswith(".npz")):
        raise MuonbenchError(f"--columns is for a table, which {dataset} is not")
    home = Path(data_dir or DEFAULT_DATA_DIR).expanduser()
    if dataset == "fashion-mini":
        return replace(read_npz(Path(__file__).parent / "fashion_mini" / "fashion-mini.npz", split), account="")
    if dataset in ("cifar10", "cifar100"):
        return (CIFAR10 if dataset == "cifar10" else CIFAR100).read(home, split)
    path = home if dataset == "imagenet" else _user_path(dataset, data_dir)
    is_table = path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()
    if dataset != "imagenet" and path.is_file() and not is_table:
        return read_npz(path, split)
    from muonbench.data import folders, label_table  # torchvision takes a second to load.

    if is_table:
        return label_table.read_label_table(path, split, preprocessing or PHOTOS, class_names, columns)
    if dataset == "imagenet":
        return folders.read_imagenet(path, split, preprocessing or PHOTOS)
    return folders.read_folder(path, split, preprocessing or PHOTOS, class_names, columns)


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
