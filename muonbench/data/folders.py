"""Finding the images and labels of a folder of class folders, ImageNet among them."""

import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from muonbench.data.class_names import composed, labeller
from muonbench.data.files import Files
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_text
from muonbench.formats.manifest import Preprocessing

log = logging.getLogger(__name__)

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif"}
"""A file with one of these must be an image. Any other is one if Pillow can open it."""
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow recognises these formats, but does not decode them itself."""
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
ROBUSTBENCH_LIST = "imagenet_test_image_ids.txt"


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not (path.name.startswith(".") or path.name.lower() in _LITTER)]


def _subfolders(folder: Path) -> dict[str, Path]:
    return dict(sorted((composed(path.name), path) for path in _visible(folder) if path.is_dir()))


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead back up."""
    inside = ancestors | {folder.resolve()}
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in inside:
            yield from files_under(path, inside)


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        with Image.open(path) as image:
            return image.format not in _NOT_PICTURES
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return Image.registered_extensions().get(path.suffix.lower(), "EPS") in set(Image.OPEN) - _NOT_PICTURES


def _find_split(root: Path, split: str) -> tuple[Path, str]:
    """The folder that holds the class folders, and which split it is."""
    if not root.is_dir():
        raise MuonbenchError(f"there is no data folder at {root}")
    inside = {name.lower(): path for name, path in _subfolders(root).items()}
    present = {kind: [inside[name] for name in names if name in inside] for kind, names in SPLITS.items()}
    if present[split]:
        return present[split][0], split
    if any(present.values()):
        raise MuonbenchError(f"{root} has no {split} split: it needs a folder named {' or '.join(SPLITS[split])}")
    return root, split if root.resolve().name.lower() in SPLITS[split] else "all"


def _list_images(folder: Path, class_names: list[str]) -> tuple[dict[str, tuple[Path, int]], list[str]]:
    """Files and labels by relative path, and a note that counts the files that were skipped."""
    found, label_of = {}, labeller(class_names)
    skipped = [path for path in _visible(folder) if path.is_file() and path.suffix.lower() in _SUFFIXES]
    for name, subfolder in _subfolders(folder).items():
        label = label_of(name, subfolder)
        for path in files_under(subfolder, frozenset({folder.resolve()})):
            if _is_image(path):
                found[composed(path.relative_to(folder).as_posix())] = (path, label)
            else:
                skipped.append(path)
    if not found:
        raise MuonbenchError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}. For a flat folder, give a"
            " .csv of file names and labels"
        )
    if not skipped:
        return found, []
    note = f"Files skipped, as they are not images in a class folder: {len(skipped):,}"
    log.info("%s, such as %s.", note, min(skipped).relative_to(folder))  # A record names only the files it attacked.
    return found, [f"{note}."]


def read_folder(root: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None) -> Split:
    """Labels follow `class_names`, else the sorted class folders of the training split, else those of this one."""
    (folder, kind), names = _find_split(root, split), class_names
    if names is None:
        home = folder.resolve().parent if kind != "all" else folder
        training = [path for name, path in _subfolders(home).items() if name.lower() in SPLITS["train"]]
        names = list(_subfolders(training[0] if training else folder))
    found, notes = _list_images(folder, names)
    return Split(
        root.resolve().name, Files.shuffled(found, preprocessing), len(names), kind, names, notes, not class_names
    )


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
    found, notes = _list_images(folder, list(ImageNetInfo().label_names()))
    files = Files.shuffled(found, preprocessing)
    if split == "test":
        listed = _robustbench_list(root, folder.parent)
        if listed and all(name in found for name in listed):
            files = Files.in_order(found, listed, preprocessing)
        elif listed:
            notes += ["The folder lacks images of RobustBench's list, so the samples are not RobustBench's."]
        else:
            notes += [
                f"The samples are not RobustBench's: that needs the extra `zoo`, or {ROBUSTBENCH_LIST} beside val/."
            ]
    return Split("imagenet", files, 1000, kind, notes=notes)
