"""Finding the images and labels of a folder of class folders, ImageNet among them."""

import importlib.util
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from muonbench.data.class_names import labeller, numbers_by_label, places
from muonbench.data.files import Files
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError, some
from muonbench.formats.class_names import composed
from muonbench.formats.documents import read_text
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.splits import choose_split, exact_split, named_split

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif"}
"""A file with one of these must be an image. Any other is one if Pillow can open it."""
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow recognises these formats, but does not decode them itself."""
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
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


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def is_image(path: Path) -> bool:
    if has_image_suffix(path.name):
        return True
    try:
        with Image.open(path) as image:
            return image.format not in _NOT_PICTURES
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return Image.registered_extensions().get(path.suffix.lower(), "EPS") in set(Image.OPEN) - _NOT_PICTURES


class _Layout(NamedTuple):
    """Where the images of one split are."""

    folder: Path
    """It holds the class folders."""
    split: str
    unused: list[str]
    inner: str | None = None
    """The split's folder inside each class folder."""


def _nested(folder: Path) -> set[str]:
    """The names of its subfolders, if it has no image of its own."""
    with os.scandir(folder) as entries:
        if any(has_image_suffix(each.name) and not each.name.startswith(".") for each in entries):
            return set()
    return set(_subfolders(folder))


def _find_split(root: Path, split: str, class_names: list[str] | None = None, are_classes: bool = False) -> _Layout:
    """With `are_classes`, the user has said that the first folders which are no splits are the classes."""
    if not root.is_dir():
        raise MuonbenchError(f"there is no data folder at {root}")
    folders = _subfolders(root)
    inside = {name: _nested(path) for name, path in folders.items()}
    known = bool(class_names) and None not in places(list(folders), class_names or [])
    # A class may be called "train" or "test tube", and then has images of its own.
    splits = [
        name for name in folders if named_split(name) and (inside[name] or (len(folders) < 4 and exact_split(name)))
    ]
    if not known and any(inside[name] or all(map(exact_split, folders)) for name in splits):
        name = choose_split(splits, split, root, f"Give the folder itself, as in --dataset {root / splits[0]}")
        deeper = _find_split(folders[name], split, class_names, are_classes)
        return deeper._replace(split=split, unused=[f"{each}/" for each in folders if each != name] + deeper.unused)
    fitting_names = ("test", "val") if split == "test" else (split,)
    split_of_root = split if named_split(root.resolve().name) in fitting_names else "all"
    second = set().union(*inside.values())
    if len(folders) > 1 and all(inside.values()) and all(map(exact_split, second)):
        name = choose_split(sorted(second), split, f"each class folder of {root}", "Rename them")
        return _Layout(root, split, [f"*/{each}/" for each in sorted(second) if each != name], name)
    if known or are_classes or not folders:
        return _Layout(root, split_of_root, [])
    if len(folders) == 1 and len(second) > 1:  # As an archive unpacks.
        return _find_split(next(iter(folders.values())), split, class_names)
    repeated = Counter(name for names in inside.values() for name in names)
    if shared := sorted(name for name, count in repeated.items() if count > max(1, len(folders) / 2)):
        raise MuonbenchError(
            f"the classes of {root} could be {some(list(folders))}, or the folders inside those: {some(shared)}."
            " If they are the outer folders, give --columns label=folder. If they are the inner ones, name one outer"
            f" folder, as in --dataset {next(iter(folders.values()))}"
        )
    return _Layout(root, split_of_root, [])


def _list_images(layout: _Layout, class_names: list[str]) -> tuple[dict[str, tuple[Path, int]], list[str], str]:
    """Files and labels by relative path; a note that counts the skipped files; and an account of it all."""
    folder = layout.folder
    found = {}
    label_of = labeller(class_names)
    skipped = [path for path in _visible(folder) if path.is_file() and has_image_suffix(path.name)]
    for name, subfolder in _subfolders(folder).items():
        label = label_of(name, subfolder)
        home = subfolder / (layout.inner or "")
        for path in files_under(home, frozenset({folder.resolve()})) if home.is_dir() else ():
            if is_image(path):
                found[composed(path.relative_to(folder).as_posix())] = (path, label)
            else:
                skipped.append(path)
    if not found:
        raise MuonbenchError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}. For a flat folder, give a"
            " .csv of file names and labels"
        )
    account = f"Read the class folders of {folder}: {some(list(_subfolders(folder)))}."
    if layout.unused:
        account += f" Not used: {', '.join(layout.unused)}."
    if not skipped:
        return found, [], account
    note = f"Files skipped, as they are not images in a class folder: {len(skipped):,}"
    return found, [f"{note}."], f"{account} {note}, such as {min(skipped).relative_to(folder)}."


def _usual_class_names(layout: _Layout) -> list[str]:
    """The sorted class folders of the training split beside this one, or else those of this one."""
    names = list(_subfolders(layout.folder))
    if layout.split == "all" or layout.inner:
        return names
    folder = layout.folder.resolve()
    split_folder = folder.parent if named_split(folder.parent.name) else folder
    for name, path in _subfolders(split_folder.parent).items():
        if named_split(name) == "train":
            with suppress(MuonbenchError):
                trained = list(_subfolders(_find_split(path, "train", are_classes=True).folder))
                if exact_split(path.name) or set(names) <= set(trained):
                    names = trained
    return names


def read_folder(
    root: Path, split: str, preprocessing: Preprocessing, class_names: list[str] | None, columns: Mapping[str, str]
) -> Split:
    """Labels follow `class_names`, else the sorted class folders of the training split, else those of this one."""
    if dict(columns) not in ({}, {"label": "folder"}):
        raise MuonbenchError(
            f"{root} is a folder, and has no columns. The only --columns that it takes are label=folder and first=N"
        )
    layout = _find_split(root, split, class_names, are_classes=bool(columns))
    names = _usual_class_names(layout) if class_names is None else class_names
    found, notes, account = _list_images(layout, names)
    images = Files.shuffled(found, preprocessing)
    data = Split(root.resolve().name, images, len(names), layout.split, names, notes, not class_names, account=account)
    if class_names:
        data.numbers = numbers_by_label(list(_subfolders(layout.folder)), labeller(class_names))
    return data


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
    synsets = list(ImageNetInfo().label_names())
    layout = _find_split(root, split, synsets, are_classes=True)
    found, notes, account = _list_images(layout, synsets)
    files = Files.shuffled(found, preprocessing)
    if split == "test":
        listed = _robustbench_list(root, layout.folder.parent)
        if listed and all(name in found for name in listed):
            files = Files.in_order(found, listed, preprocessing)
        elif listed:
            notes += ["The folder lacks images of RobustBench's list, so the samples are not RobustBench's."]
        else:
            notes += [
                f"The samples are not RobustBench's: that needs the extra `zoo`, or {ROBUSTBENCH_LIST} beside val/."
            ]
    return Split("imagenet", files, 1000, layout.split, notes=notes, account=account)
