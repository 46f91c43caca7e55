"""What a report holds, whatever its format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from muonbench.errors import MuonbenchError, unknown
from muonbench.reporting import grids
from muonbench.reporting.details import distance_tables, diverged_table, radius_tables
from muonbench.reporting.leaderboard import Board, boards, leaderboard_table
from muonbench.reporting.published import model_info_tables, paper_tables
from muonbench.reporting.seeds import methods, seeds_table
from muonbench.reporting.sources import Sources
from muonbench.reporting.table import Table

_SHAPES: dict[str, Callable[[Board], Iterable[Table]]] = {
    "grid": grids.accuracy_grids,
    "time": grids.time_grids,
    "autoattack": grids.autoattack_tables,
    "white-box": grids.white_box_tables,
    "transfer": grids.transfer_tables,
    "radius": radius_tables,
    "distance": distance_tables,
}
KINDS = ("leaderboard", "seeds", *_SHAPES)


@dataclass
class Report:
    sources: Sources
    kinds: Iterable[str] = ()
    """The kinds of table wanted; with none, all that have something to compare."""
    paper: Iterable[str] = ()
    """Numbers of the paper's tables to show as reported, or `all`."""
    figures: dict[str, str] = field(default_factory=dict)
    """The caption of each figure that was saved beside the report, by its link."""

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
        return boards(self.sources.records.values())

    @cached_property
    def reported(self) -> list[Table]:
        paper, tables = paper_tables() if self.paper else {}, model_info_tables(self.sources.model_info)
        for wanted in self.paper:
            found = [table for number, table in paper.items() if wanted in ("all", number, number.rstrip("ab"))]
            if not found:
                raise unknown("table of the paper", wanted, ["all", *paper])
            tables += found
        return tables

    @cached_property
    def tables(self) -> list[Table]:
        tables = [table for board in self.boards for table in self._measured(board)]
        return tables + [diverged_table(self.sources.diverged)] * bool(self.sources.diverged) + self.reported

    @property
    def remarks(self) -> list[str]:
        none = (
            [] if self.sources.records or self.reported else ["No model has been attacked yet: run muonbench attack."]
        )
        return none + [f"Left out: {cause}" for cause in self.sources.left_out]

    def _measured(self, board: Board) -> Iterator[Table]:
        kinds = self.kinds or [kind for kind in KINDS if kind not in ("grid", "time") or len(methods(board)) > 1]
        for kind in kinds:
            if kind == "leaderboard":
                yield leaderboard_table(board)
            elif kind == "seeds":
                diverged = self.sources.diverged.values()
                yield from filter(None, (seeds_table(board, each, diverged) for each in ("best", "last")))
            else:
                yield from _SHAPES[kind](board)
