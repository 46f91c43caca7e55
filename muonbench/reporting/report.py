"""What a report holds, whatever its format."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import quote

from muonbench.errors import MuonbenchError, unknown
from muonbench.reporting import grids
from muonbench.reporting.classes import class_tables
from muonbench.reporting.corruptions import corruption_tables
from muonbench.reporting.details import distance_tables, diverged_table, radius_tables
from muonbench.reporting.leaderboard import Board, boards, idle_columns, leaderboard_table
from muonbench.reporting.published import model_info_tables, paper_tables
from muonbench.reporting.seeds import methods, seeds_table
from muonbench.reporting.sources import Sources
from muonbench.reporting.table import Table, column_key
from muonbench.reporting.tuning import trials_table

_SHAPES: dict[str, Callable[[Board], Iterable[Table]]] = {
    "grid": grids.accuracy_grids,
    "time": grids.time_grids,
    "autoattack": grids.autoattack_tables,
    "white-box": grids.white_box_tables,
    "transfer": grids.transfer_tables,
    "radius": radius_tables,
    "distance": distance_tables,
    "classes": class_tables,
    "corruptions": corruption_tables,
}
_MOST_MODELS_BY_CORRUPTION = 4
"""With more, each gets a table of its corruptions only when that is asked for."""
KINDS = ("leaderboard", "seeds", *_SHAPES, "tuning")


def link_between(folder: PurePath, file: PurePath) -> str:
    """From one absolute path to another, and quoted, so that no file's name can make it an address of another kind.

    It is empty if the two share only their root, as it would then spell out the whole path, or not even a drive.
    """
    shared = next((each for each in (folder, *folder.parents) if file.is_relative_to(each)), None)
    if shared is None or shared == shared.parent:
        return ""
    upwards = [".."] * (len(folder.parts) - len(shared.parts))
    return quote("/".join([*upwards, *file.relative_to(shared).parts]), errors="surrogateescape")


@dataclass
class Report:
    sources: Sources
    kinds: Iterable[str] = ()
    """The kinds of table wanted; with none, all that have something to compare."""
    paper: Iterable[str] = ()
    """Numbers of the paper's tables to show as reported, or `all`."""
    figures: dict[str, str] = field(default_factory=dict)
    """The caption of each figure that was saved beside the report, by its link."""
    title: str | None = None
    columns: Sequence[str] = ()
    """The columns wanted, in order; with none, all."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What to show in place of a method's or a column's name."""
    home: Path = Path()
    """The folder that links are relative to."""

    def __post_init__(self) -> None:
        for kind in set(self.kinds) - set(KINDS):
            raise unknown("table", kind, KINDS)
        sources = self.sources
        if not (sources.records or sources.model_info or sources.diverged or sources.runs or self.paper):
            raise MuonbenchError(
                f"there is no usable record: {'; '.join(sources.left_out)}"
                if sources.left_out
                else "there is no record to report: run `muonbench attack` first, or name a record or a folder"
            )

    @cached_property
    def boards(self) -> list[Board]:
        records = self.sources.records
        return boards(records.values(), {id(record): self.link_to(path) for path, record in records.items()})

    def link_to(self, path: Path) -> str:
        return link_between(Path(os.path.abspath(self.home)), Path(os.path.abspath(path)))

    @cached_property
    def _reported(self) -> list[Table]:
        paper, tables = paper_tables() if self.paper else {}, model_info_tables(self.sources.model_info)
        for wanted in self.paper:
            found = [table for number, table in paper.items() if wanted in ("all", number, number.rstrip("ab"))]
            if not found:
                raise unknown("table of the paper", wanted, ["all", *paper])
            tables += found
        return [replace(table, kind="reported") for table in tables]

    @property
    def reported(self) -> list[Table]:
        return [table for table in self.tables if table.kind == "reported"]

    @cached_property
    def tables(self) -> list[Table]:
        tables = [table for board in self.boards for table in self._measured(board)]
        if self.sources.tuning and (not self.kinds or "tuning" in self.kinds):
            tables.append(trials_table(self.sources.tuning))
        if self.sources.diverged:
            tables.append(replace(diverged_table(self.sources.diverged), kind="diverged"))
        tables += self._reported
        columns = {column_key(column): column for table in tables for column in table.columns}
        for wanted in self.columns:
            if column_key(wanted) not in columns:
                raise unknown("column", wanted, columns.values())
        return [self._as_asked(table) for table in tables]

    def _as_asked(self, table: Table) -> Table:
        """A choice of columns never hides a flag."""
        if table.kind == "diverged":
            return table
        place = table.columns.index("Unreliable") if "Unreliable" in table.columns else None
        flags = ["Unreliable"] if place is not None and any(row[place] != "no" for row in table.rows) else []
        wanted = list(dict.fromkeys(map(column_key, [*self.columns, *flags]))) if self.columns else []
        return table.with_columns(wanted).renamed(self.names)

    @property
    def remarks(self) -> list[str]:
        none = (
            [] if self.sources.records or self.reported else ["No model has been attacked yet: run muonbench attack."]
        )
        empty = [kind for kind in self.kinds if self.boards and all(table.kind != kind for table in self.tables)]
        return (
            none
            + [f"These records fill no table of the kind {kind}." for kind in empty]
            + [f"Left out: {cause}" for cause in self.sources.left_out]
        )

    def _measured(self, board: Board) -> Iterator[Table]:
        left_out = {"classes", *(("grid", "time") if len(methods(board)) < 2 or not board.compares_methods else ())}
        left_out |= {"corruptions"} if len(board.rows) > _MOST_MODELS_BY_CORRUPTION else set()
        for kind in self.kinds or [kind for kind in KINDS if kind not in left_out]:
            if kind == "leaderboard":
                whole, idle = leaderboard_table(board), () if self.columns else idle_columns(board)
                tables: Iterable[Table | None] = [
                    whole.with_columns([name for name in whole.columns if name not in idle])
                ]
            elif kind == "seeds":
                tables = [seeds_table(board, each, self.sources.diverged.values()) for each in ("best", "last")]
            else:
                tables = _SHAPES[kind](board) if kind in _SHAPES else ()
            yield from (replace(table, kind=kind) for table in tables if table)
