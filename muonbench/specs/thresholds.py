"""What `muonbench check` holds a record to."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from muonbench.specs.documents import read_toml, validate
from muonbench.specs.options import Flag, Options
from muonbench.specs.threat import norm_name


class Thresholds(Options):
    baseline: Annotated[Path | None, Flag("RESULT.json")] = None
    """Compare with this record, sample by sample."""
    min: Annotated[dict[str, Annotated[float, Field(ge=0, le=100)]], Flag("METRIC=PERCENT", repeats=True)] = {}
    """A floor for clean, a norm or union."""
    max_drop: Annotated[float, Flag("POINTS")] = Field(1.0, ge=0, le=100)
    """The drop from the baseline that passes, in percentage points."""
    alpha: float = Field(0.05, gt=0, lt=0.5)
    """The chance of a false alarm, which the compared accuracies share."""
    strict: bool = False
    """Fail when the comparison is inconclusive."""

    @field_validator("min", mode="before")
    @classmethod
    def _in_percent(cls, floors: Any) -> Any:
        if not isinstance(floors, dict):
            return floors
        for metric, floor in floors.items():
            if isinstance(floor, float) and 0 < floor < 1:
                raise ValueError(
                    f"floors are in percent: did you mean {metric}={100 * floor:g}? If not, write {floor}%"
                )
        return {norm_name(k): v.strip().removesuffix("%") if isinstance(v, str) else v for k, v in floors.items()}


def project_thresholds(start: Path) -> Thresholds:
    """`[tool.muonbench]` of the nearest pyproject.toml at or above `start`. Its baseline is relative to that file."""
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file():
            tools = read_toml(path).get("tool")
            table = tools.get("muonbench", {}) if isinstance(tools, dict) else {}
            thresholds = validate(Thresholds, table, f"[tool.muonbench] in {path}")
            if thresholds.baseline:
                thresholds.baseline = folder / thresholds.baseline
            return thresholds
    return Thresholds()
