"""From all the images that were given to those that the user's question is about, each with its mask."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from muonbench.data.catalog import dataset_name, usual_class_names
from muonbench.data.images import Split
from muonbench.data.masks import fitted_masks
from muonbench.errors import MuonbenchError, some
from muonbench.evaluation.options import AttackOptions
from muonbench.formats.columns import FIRST
from muonbench.formats.criterion import Criterion, Mistake, numbered_mistakes
from muonbench.formats.manifest import Manifest
from muonbench.formats.record import MaskInfo
from muonbench.formats.regions import Regions
from muonbench.threats.base import Versions


@dataclass(frozen=True)
class Narrowed:
    given: Split
    """All the images. They identify the data, and show whether the model was loaded rightly."""
    data: Split
    """Those against which some mistake counts."""
    is_kept: Tensor
    """For each of the given images."""
    class_names: list[str] | None
    errors: list[Mistake] | None

    @property
    def kept(self) -> Tensor:
        return self.is_kept.nonzero()[:, 0]

    @property
    def mask(self) -> MaskInfo | None:
        masks = self.data.masks
        if masks is None:
            return None
        return MaskInfo(sha256=masks.sha256, source=masks.source.as_posix() if masks.source else None)

    def of_the_kept(self, versions: Versions) -> Versions:
        """From versions of all the given images."""
        if self.is_kept.all():
            return versions
        return versions._replace(parts={name: part.subset(self.kept) for name, part in versions.parts.items()})

    def notes(self, plain_accuracy: float) -> list[str]:
        """For the record. `plain_accuracy` is over the given images, with every mistake counted."""
        notes = []
        if self.data.masks:
            notes.append(f"Only the pixels of the mask could change: {self.data.masks.share:.1%} of an image.")
        if self.errors:
            given = len(self.given.images)
            notes.append(
                f"Only the listed mistakes count, on clean images too. {given - len(self.kept):,} of the {given:,}"
                " images were left out, as --errors lists no mistake for their class. With every mistake counted,"
                f" the model gets {plain_accuracy:.1%} of the {given:,} clean images right."
            )
        return notes


def _class_names(data: Split, manifest: Manifest | None) -> list[str] | None:
    usual = None if FIRST in data.columns else usual_class_names(data.source or dataset_name(data.name))
    names = (manifest and manifest.class_names) or data.class_names or usual
    if names or not manifest or FIRST in data.columns or FIRST in manifest.columns:
        return names
    return usual_class_names(manifest.dataset)  # No manifest repeats the names of a built-in data set.


def _kept(data: Split, criterion: Criterion) -> Tensor:
    labels = data.images.labels
    present = labels.unique().tolist()
    return torch.isin(labels, torch.tensor([label for label in present if criterion.applies_to(label)]))


def narrowed(given: Split, options: AttackOptions, manifest: Manifest | None) -> Narrowed:
    """Images that are left out need no mask."""
    names = _class_names(given, manifest)
    errors = numbered_mistakes(options.errors, names)
    is_kept = _kept(given, Criterion.of(errors))
    if not is_kept.any():
        pairs = some([f"{true}:{predicted}" for true, predicted in options.errors or ()])
        raise MuonbenchError(
            f"none of the {len(is_kept):,} images is of a class that --errors {pairs} starts from. The true class"
            " comes first; a larger --samples may reach one"
        )
    kept = is_kept.nonzero()[:, 0]
    data = given if is_kept.all() else given.subset(kept)
    if options.mask is not None:
        regions = Regions.of(options.mask, data.images.names, kept.tolist(), len(is_kept), data.split)
        data = replace(data, masks=fitted_masks(regions, data.images))
    return Narrowed(given, data, is_kept, names, errors)
