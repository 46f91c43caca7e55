"""Finding the description of an exported file: inside it or, for an export before format version 4, beside it."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from muonbench.errors import MuonbenchError, brief
from muonbench.findings import Findings
from muonbench.formats.documents import MAX_STORED_BYTES, read_json, validate
from muonbench.formats.export import FORMAT, Description
from muonbench.store import file_digest


def side_file(export: Path) -> Path:
    return export.with_name(f"{export.name}.json")


def _inside(export: Path) -> Description | None:
    try:
        with zipfile.ZipFile(export) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(f"/extra/{FORMAT}")]
            if not entries:
                return None
            with archive.open(entries[0]) as file:
                content = json.loads(file.read(MAX_STORED_BYTES))
    except (zipfile.BadZipFile, ValueError, RecursionError) as error:
        raise MuonbenchError(f"{export} is damaged ({brief(error)}). Export it again") from error
    return validate(Description, content, f"the description in {export}")


def _among(metadata: Mapping[str, str], export: Path) -> Description | None:
    if FORMAT not in metadata:
        return None
    try:
        content = json.loads(metadata[FORMAT][:MAX_STORED_BYTES])
    except (ValueError, RecursionError) as error:
        raise MuonbenchError(f"{export} is damaged ({brief(error)}). Export it again") from error
    return validate(Description, content, f"the description in {export}")


def described_beside(export: Path) -> Description | None:
    """The description in the side file, if that is one of ours. It may be of an earlier file with this name."""
    path = side_file(export)
    if not (path.is_file() and FORMAT.encode() in path.read_bytes()):
        return None
    return validate(Description, read_json(path), f"{path} is damaged")


def read_description(export: Path, findings: Findings, metadata: Mapping[str, str] | None = None) -> Description | None:
    """None for a file that `muonbench export` did not write. `metadata` is that of an ONNX file."""
    if description := _inside(export) if metadata is None else _among(metadata, export):
        return description
    description = described_beside(export)
    if description is None:
        return None
    if description.file_sha256 != file_digest(export):
        findings.warn(
            "preprocessing",
            f"{side_file(export).name} describes another file than {export.name}, so its resize, crop and class names"
            " were not used. Export the model again.",
        )
        return None
    findings.note(
        f"{export.name} is from a release whose exports lack the model's warnings, radii and training images, so a leak"
        " can't be found. Export the model again for those."
    )
    return description
