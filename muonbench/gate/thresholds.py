"""What `muonbench check` holds a record to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from muonbench.errors import MuonbenchError
from muonbench.formats.documents import read_toml, validate
from muonbench.formats.threat import Threat, format_radius, norm_name, parse_threats
from muonbench.options import Flag, Options, lower_keys


class Thresholds(Options):
    baseline: Annotated[Path | None, Flag("RESULT.json")] = None
    """Compare with this record, sample by sample."""
    min: Annotated[dict[str, Annotated[float, Field(ge=0, le=100)]], Flag("METRIC=PERCENT", repeats=True)] = {}
    """A floor for clean, a threat, union or certified; or for the union's worst-class or class mean (balanced)."""
    min_distance: Annotated[dict[str, str], Flag("NORM=DISTANCE", repeats=True)] = {}
    """A floor for the median of the samples' smallest perturbations, from `attack --curve`."""
    eps: Annotated[dict[str, str], Flag("NORM=RADIUS", repeats=True)] = {}
    """Require this radius, and hold the floors at it.  [default: the record's largest]"""
    max_drop: Annotated[float, Flag("POINTS")] = Field(1.0, ge=0, le=100)
    """The drop from the baseline that passes, in percentage points."""
    alpha: float = Field(0.05, gt=0, lt=0.5)
    """The chance of a false alarm, which the compared accuracies share."""
    strict: bool = True
    """Without, a drop past --max-drop passes if it may be chance."""

    @field_validator("min", mode="before")
    @classmethod
    def _in_percent(cls, floors: Any) -> Any:
        if not isinstance(floors, Mapping):
            return floors
        return {norm_name(metric): _percent(metric, floor) for metric, floor in floors.items()}

    @field_validator("max_drop", "alpha", mode="before")
    @classmethod
    def _not_a_switch(cls, value: Any) -> Any:
        return _number(value)

    @field_validator("eps", "min_distance", mode="before")
    @classmethod
    def _one_radius_a_norm(cls, radii: Any) -> Any:
        threats = parse_threats(radii if isinstance(radii, Mapping | list | tuple) else str(radii))
        if len({threat.norm for threat in threats}) < len(threats):
            raise ValueError("give one value for each norm")
        return {threat.norm: format_radius(threat.radius) for threat in threats}

    @property
    def threats(self) -> list[Threat]:
        return parse_threats(self.eps)

    def over(self, project: "Thresholds") -> "Thresholds":
        """What was given here, and the project's for the rest."""
        merged = {name: getattr(project, name) | getattr(self, name) for name in ("min", "min_distance", "eps")}
        return project.model_copy(update=self.model_dump(exclude_unset=True) | merged)


def _number(value: Any) -> float:
    if str(value).lower() not in ("true", "false"):
        with suppress(TypeError, ValueError):
            return float(value)
    raise ValueError(f"{value!r} is not a number")


def _percent(metric: str, floor: Any) -> float:
    """A value between 0 and 1 is almost always a fraction that was meant as a share, unless it says %."""
    explicit = isinstance(floor, str) and floor.strip().endswith("%")
    value = _number(floor.strip().removesuffix("%") if explicit else floor)
    if 0 < value < 1 and not explicit:
        raise ValueError(f"floors are in percent: did you mean {metric}={100 * value:.4g}? If not, write {value:.4g}%")
    return value


def _tables(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The tables of the first two levels, by their dotted names."""
    for name, table in document.items():
        if isinstance(table, dict):
            yield name, table
            yield from ((f"{name}.{key}", inner) for key, inner in table.items() if isinstance(inner, dict))


def _is_meant_for_us(name: str, table: dict[str, Any]) -> bool:
    likeness = SequenceMatcher(None, name.rpartition(".")[2].lower(), "muonbench").ratio()
    return likeness >= (0.5 if lower_keys(table).keys() & Thresholds.model_fields.keys() else 0.85)


def project_thresholds(record: str | Path | None) -> Thresholds:
    """From the nearest pyproject.toml that has `[tool.muonbench]`: above this folder, or else above the record.

    Its baseline is relative to that file. A misspelt table is refused, as it would leave the gate open.
    """
    folders = [Path.cwd(), *Path.cwd().parents, *(Path(record).resolve().parents if record else ())]
    for path in (folder / "pyproject.toml" for folder in dict.fromkeys(folders)):
        document = read_toml(path) if path.is_file() else {}
        for name, table in _tables(document):
            if name != "tool.muonbench" and _is_meant_for_us(name, table):
                raise MuonbenchError(f"{path} has the table [{name}], which nothing reads: name it [tool.muonbench]")
        if isinstance(tools := document.get("tool"), dict) and "muonbench" in tools:
            thresholds = validate(Thresholds, tools["muonbench"], f"[tool.muonbench] in {path}")
            if thresholds.baseline:
                thresholds.baseline = path.parent / thresholds.baseline
            return thresholds
    return Thresholds()
