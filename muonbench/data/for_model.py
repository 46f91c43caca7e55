"""Data as one model takes it: at its size, and with the labels in the order of its outputs."""

import logging
from collections.abc import Mapping
from pathlib import Path

from muonbench.data.catalog import matched, open_split, usual_class_names
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import Manifest

log = logging.getLogger(__name__)


def open_for_model(
    manifest: Manifest, dataset: str, data_dir: Path | None, split: str, columns: Mapping[str, str]
) -> Split:
    """The model's own data set is read with the columns that it was imported with, unless others are given."""
    if not columns and Path(dataset).name == Path(str(manifest.dataset)).name:
        columns = manifest.columns
    data = open_split(dataset, data_dir, split, manifest.preprocessing, manifest.class_names, columns)
    if data.account:
        log.info("%s", data.summary())
    if data.images.shape != manifest.preprocessing.shape:
        raise MuonbenchError(
            f"{manifest.name} takes images of shape {manifest.preprocessing.shape}, but {dataset} has"
            f" {data.images.shape}"
        )
    return data


def in_models_order(data: Split, manifest: Manifest) -> Split:
    if manifest.class_names:
        return matched(data, manifest.class_names)
    if data.class_names:  # The classes of a built-in data set have names that no manifest repeats.
        return data.in_order_of(usual_class_names(manifest.dataset)) or data
    return data
