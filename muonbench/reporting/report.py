"""What a report holds, whatever its format."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import quote

from muonbench.errors import MuonbenchError, unknown
from muonbench.reporting import grids
from muonbench.reporting.classes import class_tables, confusion_tables
from muonbench.reporting.corruptions import corruption_tables
from muonbench.reporting.details import distance_tables, diverged_table, is_told_by_distance, radius_tables
from muonbench.reporting.leaderboard import Board, boards, idle_columns, leaderboard_table, record_notes
from muonbench.reporting.methods import norms_label
from muonbench.reporting.published import model_info_tables, paper_tables
from muonbench.reporting.seeds import methods, seeds_table
from muonbench.reporting.sources import Sources
from muonbench.reporting.table import Table, column_key, column_keys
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
    "confusions": confusion_tables,
    "corruptions": corruption_tables,
}
_MOST_MODELS_IN_DETAIL = 4
"""With more, each gets a table of its own only when that is asked for."""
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
        if strange := set(self.kinds) - set(KINDS):
            raise unknown("table", min(strange), KINDS)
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
        paper = paper_tables() if self.paper else {}
        tables = model_info_tables(self.sources.model_info)
        for wanted in self.paper:
            found = [table for number, table in paper.items() if wanted in ("all", number, number.rstrip("ab"))]
            if not found:
                raise unknown("table of the paper", wanted, ["all", *paper])
            tables += found
        return [replace(table, kind="reported") for table in tables]

    @property
    def reported(self) -> list[Table]:
        return [table for table in self.all_tables if table.kind == "reported"]

    @cached_property
    def all_tables(self) -> list[Table]:
        """For a program, which may look for a figure in any of the tables that hold it."""
        return self._tables(self._every_kind)

    @cached_property
    def tables(self) -> list[Table]:
        """For a reader. Unless tables or columns were chosen, the main comparison is first, and nothing is repeated."""
        tables = self.all_tables if self.kinds else self._tables(self._for_a_reader)
        return tables if self.columns else [table.with_context_as_a_note() for table in tables]

    def _tables(self, of_board: Callable[[Board], Iterable[Table]]) -> list[Table]:
        tables = [table for board in self.boards for table in of_board(board)]
        if self.sources.tuning and (not self.kinds or "tuning" in self.kinds):
            tables.append(trials_table(self.sources.tuning))
        if self.sources.diverged:
            tables.append(replace(diverged_table(self.sources.diverged), kind="diverged"))
        tables += self._reported
        columns = [column for table in tables for column in table.columns]
        known = {key for column in columns for key in column_keys(column)}
        for wanted in self.columns:
            if column_key(wanted) not in known:
                raise unknown("column", wanted, dict.fromkeys(columns))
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
        empty = [kind for kind in self.kinds if self.boards and all(table.kind != kind for table in self.all_tables)]
        return (
            none
            + [f"These records fill no table of the kind {kind}." for kind in empty]
            + [f"Left out: {cause}" for cause in self.sources.left_out]
        )

    def _every_kind(self, board: Board) -> Iterator[Table]:
        for kind in self.kinds or _usual_kinds(board):
            yield from self._of_kind(board, kind)

    def _for_a_reader(self, board: Board) -> Iterator[Table]:
        """The tables over seeds, the grid and the leaderboard hold the same accuracies, and the times too."""
        usual = _usual_kinds(board)
        norm_sets = {norms_label(method.recipe) for method in methods(board)}
        if over_seeds := self._of_kind(board, "seeds"):
            main = [*over_seeds, *self._of_kind(board, "leaderboard")]
        elif "grid" in usual and len(norm_sets) > 1 and all(row.record.training and row.rank for row in board.rows):
            (grid,) = self._of_kind(board, "grid")
            main = [replace(grid, notes=[*grid.notes, *record_notes(board)]), *self._of_kind(board, "time")]
        else:
            main = self._of_kind(board, "leaderboard")
        shown = {"leaderboard", "seeds", "grid", "time"}
        if len(board.rows[0].record.protocol.attacks) == 1:
            shown |= {"autoattack", "white-box", "transfer"}
        if all(is_told_by_distance(row.record) for row in board.rows):
            main = [*self._of_kind(board, "distance"), *main]
            shown.add("distance")
        yield from main
        yield from (table for kind in usual if kind not in shown for table in self._of_kind(board, kind))

    def _of_kind(self, board: Board, kind: str) -> list[Table]:
        tables: Iterable[Table | None] = ()
        if kind == "leaderboard":
            whole = leaderboard_table(board)
            idle = () if self.columns else idle_columns(board)
            tables = [whole.with_columns([name for name in whole.columns if name not in idle])]
        elif kind == "seeds":
            tables = [seeds_table(board, each, self.sources.diverged.values()) for each in ("best", "last")]
        elif kind in _SHAPES:
            tables = _SHAPES[kind](board)
        return [replace(table, kind=kind) for table in tables if table]


def _usual_kinds(board: Board) -> list[str]:
    """The others appear only when they are asked for."""
    left_out = {"classes", "confusions"}
    if len(methods(board)) < 2 or not board.compares_methods:
        left_out |= {"grid", "time"}
    if len(board.rows) > _MOST_MODELS_IN_DETAIL:
        left_out.add("corruptions")
    return [kind for kind in KINDS if kind not in left_out]
