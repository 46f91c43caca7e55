"""A run on disk: who it belongs to, its log, its resume state and its two models."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_text
from muonbench.formats.identity import run_differences, run_settings
from muonbench.formats.manifest import MANIFEST, METRICS, RUN, Manifest, RunInfo, Status
from muonbench.formats.recipe import Recipe
from muonbench.models.classifier import Classifier
from muonbench.models.folder import check_model, save_model
from muonbench.store import CHECKPOINTS, digest, slug, write_atomic

LOCK = ".lock"


def default_path(recipe: Recipe, identity: RunInfo) -> Path:
    """A readable name, with a hash after it only where another configuration has that name."""
    parts = (Path(recipe.dataset).stem, recipe.arch, recipe.optimizer, "+".join(recipe.norms) or "clean")
    plain = CHECKPOINTS / slug(f"{'-'.join(parts)}-s{recipe.seed}")
    runs = [path for path in (plain, *sorted(CHECKPOINTS.glob(f"{plain.name}-??????"))) if (path / RUN).is_file()]
    for path in runs:
        if not run_differences(RunInfo.load(path / RUN), identity):
            return path
    return plain.with_name(f"{plain.name}-{digest(run_settings(identity))[:6]}") if plain in runs else plain


@dataclass(frozen=True)
class Run:
    """A run's folder. It can stand wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def last(self) -> Path:
        return self.path / "last"

    @property
    def info(self) -> RunInfo:
        return RunInfo.load(self.path / RUN)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row an epoch."""
        try:
            return [json.loads(line) for line in read_text(self.path / METRICS).splitlines()]
        except ValueError as error:
            raise MuonbenchError(f"{self.path / METRICS} is damaged: {error}") from error

    @property
    def precision(self) -> str | None:
        """At which the run began; None if nothing says so."""
        last = self.last / MANIFEST
        return self.info.precision or (Manifest.load(last).environment.get("precision") if last.is_file() else None)

    def check_whole(self) -> None:
        """Checks that a finished run is whole."""
        for folder in (self.best, self.last):
            check_model(folder, trust_code=True)  # It only compares hashes.
        if len(self.metrics) != self.info.epoch:
            raise MuonbenchError(f"{self.path / METRICS} is damaged: it lacks some of the {self.info.epoch} epochs")

    def check_free(self, identity: RunInfo) -> RunInfo | None:
        """What the folder holds of this run, if anything. Any other content is refused."""
        # Listed first, since another worker may open the run at any moment. The first file that it writes is RUN.
        occupied = self.path.is_file() or any(not path.name.startswith(".") for path in self.path.glob("*"))
        if (self.path / RUN).is_file():
            stored = self.info
            if differences := run_differences(stored, identity):
                raise MuonbenchError(f"{self.path} holds another run, with {'; '.join(differences)}. Use another --out")
            return stored
        if occupied:
            raise MuonbenchError(f"{self.path} is not empty and is not a run; use another --out")
        return None

    def publish(
        self, model: Classifier, manifest: Manifest, code: dict[str, bytes], rows: list[dict[str, Any]], is_best: bool
    ) -> None:
        for checkpoint in ("last", "best")[: 1 + is_best]:
            named = manifest.model_copy(update={"name": self.path.resolve().name, "checkpoint": checkpoint})
            save_model(self.path / checkpoint, model, named, code)
        write_atomic(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))

    def close(self, status: Status, seconds: float, history: dict[str, list[float | None]]) -> None:
        """Both models get the whole run's history, cost and outcome."""
        for path in (self.best / MANIFEST, self.last / MANIFEST):
            if path.is_file() and (manifest := Manifest.load(path)).training:
                manifest.training = manifest.training.model_copy(
                    update={"status": status, "seconds": seconds, "history": history}
                )
                manifest.save(path)
