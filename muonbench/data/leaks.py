"""Whether a model has been trained on the images that it is tested on."""

from pathlib import Path

from muonbench.data.catalog import at_hand, conventions, open_split, relocated
from muonbench.data.fingerprints import unpack
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.findings import Findings
from muonbench.formats.manifest import Manifest

_OFFICIAL_OVERLAP = 0.05
"""The largest share of the test images that the overlap of a data set's official splits can explain."""


def seen_in_training(manifest: Manifest, data_dir: str | Path | None = None) -> set[bytes]:
    """The fingerprints of the images that trained or selected a model, as far as they are known.

    A version 1 manifest has none, so they are taken from its data set, if that is at hand and unchanged.
    """
    if manifest.training_images is not None or not manifest.training:
        return unpack(manifest.training_images or "")
    if manifest.dataset in (None, "imagenet") or not at_hand(manifest.dataset, data_dir):
        return set()
    try:
        images = open_split(
            relocated(str(manifest.dataset), data_dir), data_dir, "train", manifest.preprocessing
        ).images
    except MuonbenchError:
        return set()
    return set(images.fingerprints()) if images.digest(quick=True) == manifest.training.data_sha256 else set()


def check_for_leak(manifest: Manifest, data: Split, data_dir: str | Path | None, findings: Findings) -> None:
    seen = seen_in_training(manifest, data_dir)
    count = sum(each in seen for each in data.images.fingerprints()) if seen else 0
    found = f"{count:,} of the {len(data.images):,} test images are among those that the model was trained on"
    official = data.name == manifest.dataset and conventions(data.name).splits_overlap
    if count and official and count <= max(1, _OFFICIAL_OVERLAP * len(data.images)):
        findings.note(f"{found}, as the official splits of {data.name} overlap.")
    elif count:
        findings.warn("leak", f"{found}, so the figures are too high.")
