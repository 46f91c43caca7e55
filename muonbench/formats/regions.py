"""The masks of `--mask` as a user gives them: one picture, a folder of pictures, or an array. It needs no torch."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from muonbench.errors import MuonbenchError, brief, some
from muonbench.formats.class_names import composed
from muonbench.formats.record import DataInfo
from muonbench.formats.splits import choose_split, named_split
from muonbench.store import digest

_Key = tuple[str, ...]


def read_region(path: Path) -> np.ndarray:
    """(height, width): True wherever the picture is neither black nor transparent."""
    try:
        with Image.open(path) as picture:
            is_lossy = picture.format in ("JPEG", "MPO")
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith(("I", "F")):
                return np.asarray(upright) > 0
            pixels = np.asarray(upright.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise MuonbenchError(f"cannot read the mask {path} ({brief(error)})") from error
    brightness = pixels[..., :3].max(2)
    black = brightness.max() // 2 if is_lossy else 0  # JPEG's ripples lift the black beside an edge.
    return (brightness > black) & (pixels[..., 3] > 0)


def _key(name: str) -> _Key:
    """The parts of a path, without its suffix."""
    path = PurePosixPath(composed(name).replace("\\", "/"))
    return (*path.parent.parts, path.stem)


def _pictures_by_key(folder: Path) -> dict[_Key, list[Path]]:
    """`cat/1.png`, `cat/1_mask.png` and `cat/1.jpg.png` are all the mask of `cat/1`."""
    suffixes = Image.registered_extensions()
    found: dict[_Key, list[Path]] = {}
    for home, _, names in os.walk(folder, followlinks=True):
        for path in (Path(home, name) for name in sorted(names)):
            relative = path.relative_to(folder)
            if path.suffix.lower() in suffixes and not any(part.startswith(".") for part in relative.parts):
                key = _key(relative.as_posix())
                found.setdefault(key, []).append(path)
    for key, paths in list(found.items()):
        stem = PurePosixPath(key[-1])
        plain = stem.stem if stem.suffix.lower() in suffixes else key[-1].removesuffix("_mask")
        found.setdefault((*key[:-1], plain), paths)
    return found


def _folder_of_split(folder: Path, names: Sequence[str], split: str) -> Path:
    """Masks may be split into folders as the images are, whose names then start below that level."""
    inner = sorted(path.name for path in folder.iterdir() if path.is_dir())
    splits = [name for name in inner if named_split(name)]
    if split == "all" or not splits or _key(names[0])[0] in inner:
        return folder
    return folder / choose_split(splits, split, folder, "Give --mask the folder that has these images' masks")


def _matched(folder: Path, names: Sequence[str]) -> list[Path]:
    """The mask of each image is the one whose path in `folder` is the longest end of the image's own."""
    pictures = _pictures_by_key(folder)
    image_of: dict[Path, str] = {}
    paths = []
    missing = []
    for name in names:
        key = _key(name)
        fitting = next((pictures[key[start:]] for start in range(len(key)) if key[start:] in pictures), None)
        if fitting is None:
            missing.append(name)
            continue
        if len(fitting) > 1:
            raise MuonbenchError(f"{name} has several masks ({some(fitting)}): keep one")
        if image_of.setdefault(fitting[0], name) != name:
            raise MuonbenchError(
                f"the mask {fitting[0]} fits both {image_of[fitting[0]]} and {name}: give the masks the same folders"
                " and names as the images"
            )
        paths.append(fitting[0])
    if missing:
        expected = folder.joinpath(*_key(missing[0]))
        raise MuonbenchError(f"{folder} has no mask for {some(missing)}. The first would be {expected}.png")
    return paths


def _as_array(mask: Any, given: int) -> np.ndarray:
    """(1, height, width) or (`given`, height, width), as bools."""
    try:
        values = np.asarray(mask.detach().cpu() if hasattr(mask, "detach") else mask)
        is_binary = values.dtype == bool or bool(np.isin(values, (0, 1)).all())
    except (TypeError, ValueError) as error:
        raise MuonbenchError(f"the mask must be an array of bools, a picture or a folder ({brief(error)})") from error
    if not is_binary:
        raise MuonbenchError("the mask must hold bools, with True where a pixel may change: give mask > 0")
    if values.ndim == 4 and values.shape[1] == 1:
        values = values[:, 0]
    if not (values.ndim == 2 or (values.ndim == 3 and len(values) in (1, given))):
        raise MuonbenchError(f"the mask must be (height, width) or ({given}, height, width), not {values.shape}")
    return (values[None] if values.ndim == 2 else values).astype(bool)


def region_digest(region: np.ndarray) -> str:
    return hashlib.sha256(str(region.shape).encode() + np.packbits(region).tobytes()).hexdigest()


def joint_digest(digests: Iterable[str]) -> str:
    """Copies of one mask are the same question as that mask."""
    each = list(digests)
    return each[0] if len(set(each)) == 1 else digest(each)


@dataclass(frozen=True)
class Regions:
    """Before any resizing. Pictures are read when they are asked for."""

    sources: Sequence[Path] | np.ndarray
    """One for all samples, or one for each."""
    place: Path | None = None
    """The picture or the folder."""

    @classmethod
    def of(
        cls, mask: Any, names: Sequence[str] | None, positions: Sequence[int], given: int, split: str = "all"
    ) -> "Regions":
        """For the samples that have these file `names`, and these `positions` among the `given` images of `split`."""
        if not isinstance(mask, str | os.PathLike):
            values = _as_array(mask, given)
            return cls(values if len(values) == 1 else values[list(positions)])
        place = Path(mask).expanduser()
        if not (os.fspath(mask) and place.exists()):
            raise MuonbenchError(f"there is no mask at {os.fspath(mask)!r}: give --mask a picture or a folder")
        if not place.is_dir():
            return cls([place], place)
        if not names:
            raise MuonbenchError(
                f"the masks in {place} are matched by name, but these images are no files. Give one picture for all,"
                " or in Python an array with a mask for each"
            )
        return cls(_matched(_folder_of_split(place, names, split), names), place)

    def __len__(self) -> int:
        return len(self.sources)

    def read(self, index: int) -> np.ndarray:
        source = self.sources[index]
        return read_region(source) if isinstance(source, Path) else source

    def digest(self) -> str:
        return joint_digest(region_digest(self.read(index)) for index in range(len(self)))


def digest_for(mask: Any, data: DataInfo) -> str:
    """The hash that a record of these images has, if it was made with `mask`."""
    return Regions.of(mask, data.files, data.positions or range(data.samples), data.given, data.split).digest()
