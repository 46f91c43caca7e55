"""Finding what a report is made from. A file that can't be used is named and left out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_json, validate
from muonbench.formats.manifest import MANIFEST, RUN, Manifest, RunInfo, Training
from muonbench.formats.record import Record
from muonbench.formats.tuning import TuningResult
from muonbench.reporting.published import ModelInfoEntry
from muonbench.store import CHECKPOINTS, RESULTS


@dataclass
class Sources:
    records: dict[Path, Record] = field(default_factory=dict)
    runs: dict[str, Training] = field(default_factory=dict)
    """The histories of run folders, by name."""
    diverged: dict[str, RunInfo] = field(default_factory=dict)
    model_info: dict[str, ModelInfoEntry] = field(default_factory=dict)
    tuning: dict[str, TuningResult] = field(default_factory=dict)
    """By the name of the study's cell."""
    left_out: list[str] = field(default_factory=list)

    def add(self, path: Path, named: bool) -> None:
        """A file that the user `named` must be of use; a folder may hold other JSON files."""
        content = read_json(path)
        kind = content.get("format")
        if kind == RunInfo.FORMAT:
            self._add_run(path.parent, RunInfo.from_dict(content, path))
        elif kind == TuningResult.FORMAT:
            name = f"{path.parents[1].name}/{path.stem}" if path.stem in self.tuning else path.stem
            self.tuning[name] = TuningResult.from_dict(content, path)
        elif kind is None and "autoattack_acc" in content:
            entry = validate(ModelInfoEntry, {"threat": path.parent.name} | content, path)
            self.model_info[f"{entry.dataset}/{entry.threat}/{path.stem}"] = entry
        elif kind == Record.FORMAT or named or "robust_accuracy" in content:
            record = Record.from_dict(content, path)
            if not record.complete:
                raise MuonbenchError(f"{path} is incomplete: some samples errored or were not tried")
            self.records[path] = record

    def _add_run(self, folder: Path, info: RunInfo) -> None:
        if info.status == "diverged":
            self.diverged[folder.resolve().name] = info
        if (path := folder / "last" / MANIFEST).is_file() and (training := Manifest.load(path).training):
            self.runs[folder.resolve().name] = training


def _json_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name == "tuning":  # Its results, and not the runs of its trials.
            yield from sorted(path.glob("*.json"))
        elif path.is_dir() and not path.is_symlink():
            yield from _json_files(path)
        elif path.suffix.lower() == ".json":
            yield path


def collect(paths: Iterable[str | Path] = ()) -> Sources:
    """Records, runs and RobustBench entries under `paths`; with none, `results/` and the runs in `checkpoints/`."""
    given = [Path(path) for path in paths]
    sources = Sources()
    files = {} if given else {path.resolve(): path for path in sorted(CHECKPOINTS.glob(f"*/{RUN}"))}
    for path in given or ([RESULTS] if RESULTS.is_dir() else []):
        if not path.exists():
            raise MuonbenchError(f"there is no record or folder at {path}")
        files |= {file.resolve(): file for file in (_json_files(path) if path.is_dir() else [path])}
    for path in files.values():
        try:
            sources.add(path, named=path in given)
        except MuonbenchError as error:
            sources.left_out.append(str(error).replace(str(path), path.name if path.is_absolute() else str(path)))
    return sources
