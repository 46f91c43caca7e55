"""Figures that others reported. They get tables of their own and never enter a ranking."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from muonbench.formats.manifest import is_web_address
from muonbench.formats.threat import STANDARD_NORMS, label, norm_name
from muonbench.reporting.methods import grouped
from muonbench.reporting.table import NONE, Accuracy, Grouped, Linked, Table, percent, yes_no

PAPER = "Yan et al., “When Muon Optimizer Meets Adversarial Training”, arXiv:2605.26929"
_NOT_OURS = "Reported by the authors, not measured here, and not ranked with measured figures."
_METRICS = [label(metric) for metric in ("clean", *STANDARD_NORMS, "union")]
_ATTACKS = [f"{attack} {norm}" for norm in ("L∞", "L2") for attack in ("PGD", "CW")]
_COLUMNS: dict[str, Sequence[str]] = {
    "APGD": [Grouped(checkpoint, metric) for checkpoint in ("Best", "Last") for metric in _METRICS],
    "PGD and CW": [Grouped(checkpoint, attack) for checkpoint in ("Best", "Last") for attack in _ATTACKS],
    "transfer": [Grouped(checkpoint, attack) for checkpoint in ("Best", "Last") for attack in _ATTACKS],
    "AutoAttack": ["Clean", "AutoAttack L∞"],
    "training time": ["Hours:minutes"],
}


def _blank_is_none(value: Any) -> Any:
    return value.strip().removesuffix("%") or None if isinstance(value, str) else value


Percent = Annotated[Annotated[float, Field(ge=0, le=100)] | None, BeforeValidator(_blank_is_none)]


class ModelInfoEntry(BaseModel):
    """A file of RobustBench's `model_info/DATASET/THREAT/`. Only its folder names the threat."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    dataset: str
    threat: str
    eps: str | None = None
    architecture: str = ""
    venue: str = ""
    link: str | None = None
    clean_acc: Percent
    autoattack_acc: Percent
    external: Percent = None
    additional_data: bool = False
    unreliable: bool = False

    @property
    def best_known(self) -> float | None:
        return min((value for value in (self.autoattack_acc, self.external) if value is not None), default=None)

    @property
    def threat_label(self) -> str:
        norm = norm_name(self.threat)
        return f"{label(norm) if norm in STANDARD_NORMS else 'radius'} {self.eps or 'not given'}"


def _cells(method: str, entry: ModelInfoEntry) -> list[str]:
    title = Linked(entry.name, entry.link) if entry.link and is_web_address(entry.link) else entry.name
    accuracies = (entry.clean_acc, entry.autoattack_acc, entry.best_known)
    return [
        method,
        title,
        entry.architecture,
        *(NONE if accuracy is None else percent(accuracy / 100) for accuracy in accuracies),
        yes_no(entry.unreliable),
        yes_no(entry.additional_data),
        entry.venue,
    ]


def model_info_tables(entries: Mapping[str, ModelInfoEntry]) -> list[Table]:
    columns = [
        "Method",
        "Title",
        "Architecture",
        "Clean",
        "AutoAttack",
        "Best known",
        "Unreliable",
        "Extra data",
        "Venue",
    ]
    tables = []
    by_setting = grouped(entries, lambda key: (entries[key].dataset, entries[key].threat_label))
    for (dataset, threat), keys in by_setting.items():
        keys.sort(key=lambda key: -(entries[key].best_known or 0))
        rows = [_cells(key.rpartition("/")[2], entries[key]) for key in keys]
        tables.append(Table(f"Reported: {dataset}, {threat}, from RobustBench entries", columns, rows, [_NOT_OURS]))
    return tables


def paper_tables() -> dict[str, Table]:
    """By the paper's own numbers; Table 7 has the parts 7a and 7b."""
    with Path(__file__).with_name("paper.csv").open(encoding="utf-8", newline="") as file:
        lines = list(csv.reader(file))[1:]
    return {
        number: Table(
            f"Reported: Table {number} of the paper, {dataset}, {architecture}, {kind}",
            ["Training norms", "Optimizer", *_COLUMNS[kind]],
            [[*row[4:6], *(v if ":" in v else Accuracy(v, float(v)) for v in row[6].split())] for row in rows],
            [f"{_NOT_OURS} Source: {PAPER} (CC BY 4.0)."],
            rivals=[True] * len(rows),
            blocks=[row[4] for row in rows],
            context=["Training norms"],
        )
        for (number, dataset, architecture, kind), rows in grouped(lines, lambda row: tuple(row[:4])).items()
    }
