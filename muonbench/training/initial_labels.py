"""Whether the training data's classes are those of the model of --init, which then keeps its head."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from muonbench.data.catalog import by_numbered_names, open_split, usual_class_names
from muonbench.data.class_names import places
from muonbench.data.images import Split
from muonbench.data.label_checks import (
    advice_to_count_from,
    counts_from_one,
    images_by_name,
    likely_meant,
    list_classes,
)
from muonbench.errors import MuonbenchError, some
from muonbench.findings import Findings
from muonbench.formats.columns import FIRST
from muonbench.formats.manifest import Manifest, Preprocessing
from muonbench.formats.recipe import Recipe
from muonbench.importing.diagnosis import diagnose
from muonbench.models.classifier import Classifier

log = logging.getLogger(__name__)

_RARE = 1 / 4
"""A class that has under this share of the images of one with nearly its name is a misspelling of that."""


class TrainingData(NamedTuple):
    split: Split
    needs_new_head: bool


def read_for_initial(
    recipe: Recipe, data_dir: str | Path | None, preprocessing: Preprocessing, initial: Manifest
) -> TrainingData:
    """With the labels of the initial model, if the data's classes are among that model's."""
    same_data = initial.dataset == recipe.dataset
    # Only the model's own names can say what the numbers in a table of its own data set mean.
    names = initial.class_names if same_data and initial.training else None
    split = open_split(recipe.dataset, data_dir, "train", preprocessing, names, recipe.columns)
    theirs = initial.class_names or (None if same_data else usual_class_names(initial.dataset))
    ours = split.class_names or usual_class_names(recipe.dataset)
    is_renumbered = FIRST in recipe.columns
    by_number = None if is_renumbered else by_numbered_names(split, theirs)
    if by_number and len(split.images.labels.unique()) == initial.classes:
        return TrainingData(by_number, needs_new_head=False)
    may_match = (split.classes == initial.classes or same_data) and not is_renumbered
    if may_match and (ordered := split.in_order_of(theirs, ours)):
        return TrainingData(ordered, needs_new_head=False)
    if split.classes == initial.classes and (is_renumbered or not (theirs and ours)):
        return TrainingData(replace(split, class_names=split.class_names or initial.class_names), needs_new_head=False)
    if "untrained" not in initial.flags:
        _doubt_new_classes(split, theirs, initial.classes)
    return TrainingData(split, needs_new_head=True)


def _refuse_misspelling(split: Split, unknown_names: list[str], usual_names: list[str]) -> None:
    """A name is misspelt if it is like one of `usual_names` that has no images of its own, or far more."""
    counts = images_by_name(split)
    for name in unknown_names:
        meant = likely_meant(name, usual_names)
        if meant is None:
            continue
        of_meant = sum(count for each, count in counts.items() if each != name and places([each], [meant]) == [0])
        if of_meant == 0 or counts[name] < _RARE * of_meant:
            raise MuonbenchError(
                f"{split.name} has the class {name!r}, which looks like a misspelling of {meant!r}, and would cost the"
                " model of --init its last layer. Correct it or, if it is a new class, give it a name unlike that one"
            )


def _doubt_new_classes(split: Split, theirs: list[str] | None, classes: int) -> None:
    """Classes that are nearly the model's are more often a slip than a new task."""
    ours = split.class_names
    if counts_from_one(split, classes):
        log.warning(
            "The labels seem to count from 1, so they are not the outputs of --init. %s to keep its last layer.",
            advice_to_count_from(split, 1),
        )
    elif ours and theirs:
        unknown_names = [name for name, label in zip(ours, places(ours, theirs), strict=True) if label is None]
        if unknown_names and len(ours) - len(unknown_names) >= classes / 2:
            _refuse_misspelling(split, unknown_names, theirs)
            log.warning("The model of --init lacks the classes %s. Remove any that is a stray.", some(unknown_names))
    elif ours and len(ours) == classes + 1:
        _refuse_misspelling(split, ours, ours)
        log.warning("The data has one class more than --init. Remove any that is a stray: %s.", list_classes(split))


def check_initial(model: Classifier, data: TrainingData) -> Findings:
    """What `attack` would say of the initial model and these labels, if its head is trained and is kept."""
    is_untrained = bool(model.manifest and "untrained" in model.manifest.flags)
    if data.needs_new_head or is_untrained or data.split.images.shape != model.preprocessing.shape:
        return Findings()
    found = diagnose(model, data.split, model.classes, torch.device("cpu"))
    # Training fits the model to the input that it gets, so its figures will be its own.
    return replace(found, flags=["preprocessing" if flag == "clean" else flag for flag in found.flags])
