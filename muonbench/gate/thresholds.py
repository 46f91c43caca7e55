"""What `muonbench check` holds a record to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.criterion import NamedMistakes
from muonbench.formats.documents import parse_pairs, read_toml, validate
from muonbench.formats.record import UNRELIABLE
from muonbench.formats.threat import format_radius, norm_name, parse_threats
from muonbench.options import Flag, Options, listed, lower_keys

DEFAULT_DROP = 1.0
ALLOWANCES = {"max_drop", "max_shrink"}
"""The thresholds that mean nothing without a baseline."""
CLASS_FLOOR = "class:"


class Thresholds(Options):
    baseline: Annotated[Path | None, Flag("RESULT.json")] = None
    """Compare with this record, sample by sample."""
    min: Annotated[dict[str, Annotated[float, Field(ge=0, le=100)]], Flag("METRIC=PERCENT", repeats=True)] = {}
    """A floor for clean, a threat, union or certified; or, in the union, for class:NAME, worst-class or balanced."""
    min_distance: Annotated[dict[str, str], Flag("NORM=DISTANCE", repeats=True)] = {}
    """A floor for the median of the samples' smallest perturbations, from `attack --curve`."""
    eps: Annotated[dict[str, Any], Flag("THREAT=SIZE|THREAT:KEY=VALUE,...", repeats=True)] = {}
    """Require this threat, and hold the floors at this size.  [default: the model's own threats]"""
    mask: Annotated[Any, Flag("FILE|FOLDER")] = None
    """Require this mask. Without it, a record that has one meets no floor."""
    errors: Annotated[NamedMistakes, Flag("TRUE:PREDICTED,...", repeats=True)] = None
    """Require this list of errors. Without it, a record that has one meets no floor."""
    suite: Annotated[str | None, Flag("fast|apgd|autoattack|full")] = None
    """Require these attacks. The suite full has those of every other."""
    queries: Annotated[int | None, Flag("N")] = Field(None, ge=1)
    """Require at least so many queries for each image of a black box."""
    accept: Annotated[list[str], Flag("FLAG", repeats=True)] = []
    """Gate a record in spite of this flag, which says that its figures may be too high."""
    max_drop: Annotated[float, Flag("POINTS")] = Field(DEFAULT_DROP, ge=0, le=100)
    """The drop from the baseline that passes, in percentage points."""
    max_shrink: Annotated[float, Flag("PERCENT")] = Field(10.0, ge=0, lt=100)
    """The share by which the distances of a curve may be shorter than the baseline's."""
    alpha: float = Field(0.05, gt=0, lt=0.5)
    """The chance of a false alarm, which the compared accuracies share."""
    strict: bool = True
    """Fail a drop past --max-drop even if it may be chance.  [default: on]"""

    @field_validator("min", mode="before")
    @classmethod
    def _in_percent(cls, floors: Any) -> Any:
        if isinstance(floors, str | list | tuple):
            floors = dict(_floor(part) for floor in listed(floors) for part in str(floor).split(","))
        if not isinstance(floors, Mapping):
            return floors
        return {_floor_name(metric): _percent(metric, floor) for metric, floor in floors.items()}

    @field_validator("max_drop", "max_shrink", "alpha", mode="before")
    @classmethod
    def _not_a_switch(cls, value: Any) -> Any:
        return _number(value.removesuffix("%") if isinstance(value, str) else value)

    @field_validator("min_distance", mode="before")
    @classmethod
    def _one_distance_a_norm(cls, distances: Any) -> Any:
        return _one_radius_each(distances if isinstance(distances, Mapping | list | tuple) else str(distances))

    @field_validator("eps", mode="before")
    @classmethod
    def _one_size_a_threat(cls, sizes: Any) -> Any:
        """A radius or a single size becomes text, and a threat's options a table."""
        if isinstance(sizes, Mapping):
            tables = {name: dict(size) for name, size in sizes.items() if isinstance(size, Mapping)}
            plain: Any = {name: size for name, size in sizes.items() if name not in tables}
        else:
            with_options = [str(item).partition(":") for item in listed(sizes) if ":" in str(item)]
            tables = {name: parse_pairs(filter(None, text.split(","))) for name, _, text in with_options}
            plain = [item for item in listed(sizes) if ":" not in str(item)]
        return _one_radius_each(plain) | {norm_name(name): lower_keys(table) for name, table in tables.items()}

    @field_validator("suite", mode="before")
    @classmethod
    def _in_any_case(cls, name: Any) -> Any:
        return name.strip().lower() if isinstance(name, str) else name

    @field_validator("accept", mode="before")
    @classmethod
    def _known_flags(cls, flags: Any) -> Any:
        names = [word.strip().lower().replace("_", "-") for item in listed(flags) for word in str(item).split(",")]
        for name in names:
            if name not in UNRELIABLE:
                raise unknown("flag to accept", name, UNRELIABLE)
        return names

    @property
    def has_floors(self) -> bool:
        return bool(self.min or self.min_distance)

    def without_baseline(self) -> "Thresholds":
        floors = self.model_dump(exclude_unset=True, exclude={"baseline", *ALLOWANCES})
        return Thresholds.model_construct(**floors)

    def over(self, project: "Thresholds") -> "Thresholds":
        """What was given here, and the project's for the rest."""
        given = self.model_dump(include=set(Thresholds.model_fields), exclude_unset=True)
        merged = {name: getattr(project, name) | getattr(self, name) for name in ("min", "min_distance", "eps")}
        accepted = list(dict.fromkeys([*project.accept, *self.accept]))
        return project.model_copy(update=given | merged | {"accept": accepted})

    def as_flags(self) -> list[str]:
        """The words that give these thresholds on a command line, apart from the baseline."""
        words = []
        for name, value in self.model_dump(exclude_unset=True, exclude={"baseline"}).items():
            flag = f"--{name.replace('_', '-')}"
            if name == "strict":
                words.append(flag if value else "--no-strict")
            else:
                words += [word for text in _spelt(name, value) for word in (flag, text)]
        return words


def _floor(text: str) -> tuple[str, str]:
    metric, _, percent = text.rpartition("=")
    if not metric.strip():
        raise MuonbenchError(f"cannot read the option {text!r}: write KEY=VALUE")
    return metric, percent


def _floor_name(metric: str) -> str:
    """A class's name stays as it was typed."""
    kind, colon, name = metric.partition(":")
    return CLASS_FLOOR + name.strip() if norm_name(kind) + colon == CLASS_FLOOR else norm_name(metric)


def _spelt(name: str, value: Any) -> list[str]:
    """The value of an option, as one text for each time that its flag is given."""
    if name == "min":
        return [f"{metric}={floor:.10g}%" for metric, floor in value.items()]
    if name == "errors":
        return [f"{true}:{predicted}" for true, predicted in value or ()]
    if name == "mask":
        return [str(value)] if isinstance(value, str | Path) else []
    if isinstance(value, dict):
        return [size_flag(threat, size) for threat, size in value.items()]
    return [] if value is None else [str(each) for each in listed(value)]


def size_flag(threat: str, size: str | Mapping[str, Any]) -> str:
    """What --eps takes for this size."""
    if isinstance(size, str):
        return f"{threat}={size}"
    return f"{threat}:{','.join(f'{key}={value}' for key, value in size.items() if value is not None)}"


def _one_radius_each(radii: Any) -> dict[str, str]:
    threats = parse_threats(radii)
    if len({threat.norm for threat in threats}) < len(threats):
        raise ValueError("give one value for each threat")
    return {threat.norm: format_radius(threat.radius) for threat in threats}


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

    Its baseline and its mask are relative to that file. A misspelt table is refused, as it would leave the gate open.
    """
    upwards = [Path(*[".."] * steps) for steps in range(len(Path.cwd().parts))]
    for folder in [*upwards, *(Path(record).resolve().parents if record else ())]:
        path = folder / "pyproject.toml"
        document = read_toml(path) if path.is_file() else {}
        for name, table in _tables(document):
            if name != "tool.muonbench" and _is_meant_for_us(name, table):
                raise MuonbenchError(f"{path} has the table [{name}], which nothing reads: name it [tool.muonbench]")
        if isinstance(tools := document.get("tool"), dict) and "muonbench" in tools:
            thresholds = validate(Thresholds, tools["muonbench"], f"[tool.muonbench] in {path}")
            if thresholds.baseline:
                thresholds.baseline = path.parent / thresholds.baseline
            if isinstance(thresholds.mask, str):
                thresholds.mask = path.parent / Path(thresholds.mask).expanduser()
            return thresholds
    return Thresholds()
