"""An --init that is not a model folder yet."""

import logging
from pathlib import Path
from typing import Any

from muonbench.importing.importer import Import
from muonbench.importing.options import ImportOptions
from muonbench.models.exported import export_format
from muonbench.models.folder import is_model_or_run
from muonbench.models.user_code import split_factory
from muonbench.plugins import ARCHITECTURES
from muonbench.runtime.device import Runtime
from muonbench.source_files import imported_files
from muonbench.store import CHECKPOINTS, digest, file_digest, slug

log = logging.getLogger(__name__)


def imported_init(recipe: dict[str, Any], data_dir: str | Path | None, trust_code: bool) -> str:
    """The model folder for the recipe's `init`. A source, or a file of weights for `arch`, is imported once."""
    init, path = str(recipe["init"]), Path(recipe["init"])
    if is_model_or_run(path) or not (":" in init or path.is_file() or (path / "config.json").is_file()):
        return init
    weights = path if "arch" in recipe and path.is_file() and not export_format(path) else None
    source, given = recipe["arch"] if weights else init, {key: recipe.get(key) for key in ("dataset", "image_size")}
    pairs = recipe.get("arch_opt", {}) if weights else {}
    files = [path] if path.is_file() else sorted(each for each in path.glob("*") if each.is_file())
    if factory := split_factory(source):
        files += sorted(imported_files(factory[0]))
    key = digest([source, given, pairs, *map(file_digest, files), *filter(None, [ARCHITECTURES.code(source)])])[:8]
    folder = CHECKPOINTS / "imported" / f"{slug(path.name)}-{key}"
    if not is_model_or_run(folder):
        options = ImportOptions.model_validate(
            given | {"weights": weights, "data_dir": data_dir, "columns": recipe.get("columns", {})}
        )
        work = Import(
            source,
            options.model_copy(update={"arch_opt": pairs, "trust_code": trust_code}),
            Runtime.choose("cpu"),
            for_training=True,
        )
        spec = work.run(folder).manifest.preprocessing
        log.info("Imported %s to %s, with mean %s and std %s.", init, folder, spec.mean, spec.std)
        for text in (*work.findings.notes, *work.findings.warnings):
            log.warning("%s", text)
    return folder.as_posix()
