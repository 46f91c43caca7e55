"""Images that stay in their files until a batch needs them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as transform

from muonbench.data.fingerprints import fingerprint
from muonbench.data.images import Batches, Images
from muonbench.errors import MuonbenchError, brief
from muonbench.runtime.randomness import forked
from muonbench.specs.manifest import Preprocessing


def _decode(path: Path, channels: int) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.mode.startswith("I;16"):  # `convert` would clip 16-bit grey at 255.
                return image.point(lambda value: value / 257).convert("L").convert("L" if channels == 1 else "RGB")
            return image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise MuonbenchError(f"cannot read the image {path} ({brief(error)})") from error


class Files(Images):
    def __init__(self, paths: list[Path], labels: Tensor, preprocessing: Preprocessing) -> None:
        self.paths, self.labels, self.preprocessing, self.shape = paths, labels, preprocessing, preprocessing.shape
        self.resizing = preprocessing.model_dump(exclude={"mean", "std"})

    def load(self, index: int, seed: int | None = None) -> Tensor:
        """One image: resized and cropped at its centre or, with a seed, cropped at random and perhaps mirrored."""
        spec, (channels, *size) = self.preprocessing, self.shape
        image, mode = _decode(self.paths[index], channels), InterpolationMode(spec.interpolation)
        if seed is not None:
            with forked(torch.device("cpu"), seed, index):
                box = RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3])
                image = transform.resized_crop(image, *box, size, mode)
                image = transform.hflip(image) if torch.rand(()) < 0.5 else image
        elif spec.resize != "none":
            scaled = [int(side / spec.crop_fraction + 1e-6) for side in size]
            image = transform.resize(image, scaled if spec.resize == "squash" else max(scaled), mode)
        return transform.to_tensor(transform.center_crop(image, size))

    def stored_size(self) -> tuple[int, int] | None:
        """The height and width of the first few files, if they agree."""
        sizes = {_decode(path, 1).size[::-1] for path in self.paths[:32]}
        return sizes.pop() if len(sizes) == 1 else None

    def take(self, ids: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(self.load, ids.tolist())))

    def subset(self, ids: Tensor) -> "Files":
        return Files([self.paths[index] for index in ids.tolist()], self.labels[ids], self.preprocessing)

    def digest(self, quick: bool = False) -> str:
        """Of the files, not of the crops, so that models with different preprocessing stay comparable."""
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

    def stream(self, batches: Tensor, seed: int | None, device: torch.device, workers: int) -> Batches:
        loader = DataLoader(
            _Batches(self, batches, seed),
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Else the loader draws from the global one.
        )
        for batch in loader:
            if isinstance(batch, MuonbenchError):
                raise batch
            yield batch[0].to(device, non_blocking=True), batch[1].to(device, non_blocking=True)


class _Batches(Dataset):
    def __init__(self, files: Files, batches: Tensor, seed: int | None) -> None:
        self.files, self.batches, self.seed = files, batches, seed

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | MuonbenchError:
        ids = self.batches[step]
        try:
            return torch.stack([self.files.load(index, self.seed) for index in ids.tolist()]), self.files.labels[ids]
        except MuonbenchError as error:  # Raised in a worker, it would come back wrapped in a traceback.
            return error
