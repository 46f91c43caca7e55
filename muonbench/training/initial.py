"""The model of --init: importing one that is not a model folder yet, and what a run inherits from it."""

import logging
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError
from muonbench.findings import Findings
from muonbench.formats.manifest import Manifest
from muonbench.importing.descriptions import side_file
from muonbench.importing.exporting import converted
from muonbench.importing.importer import Import
from muonbench.importing.options import ImportOptions
from muonbench.importing.summary import summary
from muonbench.models.classifier import Classifier
from muonbench.models.exported import export_format, has_torchscript
from muonbench.models.folder import is_model_or_run
from muonbench.models.user_code import split_factory
from muonbench.plugins import ARCHITECTURES
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.source_files import imported_files
from muonbench.store import CHECKPOINTS, digest, file_digest, slug

log = logging.getLogger(__name__)


def _files_of(path: Path, source: str) -> list[Path]:
    """All that the import reads, apart from the data."""
    files = [path, side_file(path)] if path.is_file() else sorted(path.glob("*"))
    if factory := split_factory(source):
        files += sorted(imported_files(factory[0]))
    return [file for file in files if file.is_file()]


def imported_init(recipe: dict[str, Any], data_dir: str | Path | None, trust_code: bool) -> str:
    """The model folder for the recipe's `init`. A source, or a file of weights for `arch`, is imported once."""
    init = str(recipe["init"])
    path = Path(init)
    if is_model_or_run(path) or not (":" in init or path.is_file() or (path / "config.json").is_file()):
        return init
    weights = path if "arch" in recipe and path.is_file() and not export_format(path) else None
    source = recipe["arch"] if weights else init
    given = {key: recipe.get(key) for key in ("dataset", "image_size")}
    pairs = recipe.get("arch_opt", {}) if weights else {}
    hashes = [*map(file_digest, _files_of(path, source)), *filter(None, [ARCHITECTURES.code(source)])]
    folder = CHECKPOINTS / "imported" / f"{slug(path.name)}-{digest([source, given, pairs, *hashes])[:8]}"
    if not is_model_or_run(folder):
        options = ImportOptions.model_validate(
            given | {"weights": weights, "data_dir": data_dir, "columns": recipe.get("columns", {})}
        )
        options = options.model_copy(update={"arch_opt": pairs, "trust_code": trust_code})
        work = Import(source, options, Runtime.choose("cpu"), measures=False, trains=True)
        manifest = work.run(folder).manifest
        log.info("Imported %s.", init)
        for line in (*summary(folder, manifest, work.origins), *work.findings.notes):
            log.info("%s", line)
    return folder.as_posix()


def inherited_findings(initial: Manifest) -> Findings:
    """All that is known of the initial model holds for the trained one, except that its weights are random."""
    findings = Findings()
    flags = [flag for flag in initial.flags if flag != "untrained"]
    prefix = "" if flags == initial.flags else "Before it was trained: "
    findings.adopt(Findings(initial.warnings, flags, initial.notes), prefix)
    return findings


def warn_unless_exportable(model: Classifier, manifest: Manifest) -> None:
    """torch converts most TorchScript for `export`, but not all. A user should learn that before a long run."""
    if has_torchscript(model):
        try:
            converted(copy_of(model).eval(), manifest, ".pt2")
        except MuonbenchError as error:
            log.warning("`muonbench export` will refuse the trained model: %s.", error)
