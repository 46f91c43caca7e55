"""Finding the images and labels of a folder of class folders, ImageNet among them."""

import importlib.util
import unicodedata
from pathlib import Path

import torch

from muonbench.data.files import Files
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.specs.documents import read_text
from muonbench.specs.manifest import Preprocessing
from muonbench.store import digest

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif"}
_SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
ROBUSTBENCH_LIST = "imagenet_test_image_ids.txt"


def _text(name: str) -> str:
    """macOS stores accents decomposed; a class is the same class either way."""
    return unicodedata.normalize("NFC", name)


def _subfolders(folder: Path) -> dict[str, Path]:
    visible = (path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))
    return dict(sorted((_text(path.name), path) for path in visible))


def _find_split(root: Path, split: str) -> tuple[Path, str]:
    """The folder that holds the class folders, and which split it is."""
    if not root.is_dir():
        raise MuonbenchError(f"there is no data folder at {root}")
    inside = {name.lower(): path for name, path in _subfolders(root).items()}
    present = {kind: [inside[name] for name in names if name in inside] for kind, names in _SPLITS.items()}
    if present[split]:
        return present[split][0], split
    if any(present.values()):
        raise MuonbenchError(f"{root} has no {split} split: it needs a folder named {' or '.join(_SPLITS[split])}")
    return root, split if root.resolve().name.lower() in _SPLITS[split] else "all"


def _list_images(folder: Path, class_names: list[str]) -> dict[str, tuple[Path, int]]:
    """Files and labels by relative path, in a fixed shuffled order: the first N must not all be one class."""
    index = {name: label for label, name in enumerate(class_names)}
    found = {}
    for name, subfolder in _subfolders(folder).items():
        if name not in index:
            raise MuonbenchError(
                f"{subfolder} is not one of the {len(index)} classes ({', '.join(class_names[:3])}, ...)"
            )
        for path in subfolder.rglob("*"):
            parts = path.relative_to(folder).parts
            if path.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in parts):
                found[_text("/".join(parts))] = (path, index[name])
    if not found:
        raise MuonbenchError(f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}")
    return dict(sorted(found.items(), key=lambda item: digest(item[0])))


def _files(entries: list[tuple[Path, int]], preprocessing: Preprocessing) -> Files:
    return Files([path for path, _ in entries], torch.tensor([label for _, label in entries]), preprocessing)


def read_folder(root: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None) -> Split:
    """Labels follow `class_names`, else the sorted class folders of the training split, else those of this one."""
    folder, kind = _find_split(root, split)
    if class_names is None:
        home = folder.resolve().parent if kind != "all" else folder
        training = [path for name, path in _subfolders(home).items() if name.lower() in _SPLITS["train"]]
        class_names = list(_subfolders(training[0] if training else folder))
    files = _files(list(_list_images(folder, class_names).values()), preprocessing)
    return Split(root.resolve().name, files, len(class_names), kind, class_names)


def _robustbench_list(*folders: Path) -> list[str] | None:
    package = importlib.util.find_spec("robustbench")
    shipped = [Path(package.origin).parent / "helper_files"] if package and package.origin else []
    for folder in (*folders, *shipped):
        if (folder / ROBUSTBENCH_LIST).is_file():
            return read_text(folder / ROBUSTBENCH_LIST).split()
    return None


def read_imagenet(data_dir: Path, split: str, preprocessing: Preprocessing) -> Split:
    """A label is the synset's index among all 1,000, however few of them the folder has."""
    from timm.data import ImageNetInfo

    root = data_dir
    if data_dir.is_dir():
        named = [path for name, path in _subfolders(data_dir).items() if name.lower().startswith("imagenet")]
        root = named[0] if len(named) == 1 else next((p for p in named if p.name.lower() == "imagenet"), data_dir)
    folder, kind = _find_split(root, split)
    found, notes = _list_images(folder, list(ImageNetInfo().label_names())), []
    entries = list(found.values())
    if split == "test":
        listed = _robustbench_list(root, folder.parent)
        if listed and all(name in found for name in listed):
            entries = [found[name] for name in listed]
        elif listed:
            notes = ["The folder lacks images of RobustBench's list, so the samples are not RobustBench's."]
        else:
            notes = [
                f"The samples are not RobustBench's: that needs the extra `zoo`, or {ROBUSTBENCH_LIST} beside val/."
            ]
    return Split("imagenet", _files(entries, preprocessing), 1000, kind, notes=notes)
