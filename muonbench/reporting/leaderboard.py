"""Leaderboards: one for each set of images, threats and protocol, so that only comparable records share a ranking."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import and_

from muonbench.records import UNRELIABLE, Record
from muonbench.reporting.methods import grouped, optimizer_label
from muonbench.reporting.stats import ALPHA, Change, holm, wilson
from muonbench.reporting.table import NONE, Number, Table, duration, percent, whole, yes_no
from muonbench.specs.threat import label

UNRANKED = frozenset({"randomised", "leak"})


@dataclass
class Row:
    record: Record
    best_known: float
    """The share that survived every record of these weights on these images and threats, whatever its suite."""
    rank: int | None = None
    p_value: float | None = None
    """Against the leader."""

    @property
    def union(self) -> int:
        return self.record.masks["union"]

    @property
    def name(self) -> str:
        model = self.record.model
        return model.name + (f" ({model.checkpoint})" if model.checkpoint else "")


@dataclass
class Board:
    title: str
    rows: list[Row]

    @property
    def metrics(self) -> list[str]:
        return list(self.rows[0].record.masks)

    @property
    def ranked(self) -> list[Record]:
        return [row.record for row in self.rows if row.rank]


def protocol_label(record: Record) -> str:
    protocol = record.protocol
    if protocol.autoattack and list(protocol.attacks) == ["autoattack"]:
        return "AutoAttack"
    name = ", ".join(protocol.attacks) if protocol.suite == "custom" else f"suite {protocol.suite}"
    return name + (" with stand-ins" if "autoattack" in protocol.attacks and not protocol.autoattack else "")


def _title(record: Record) -> str:
    threats = ", ".join(map(str, record.threats))
    return f"{record.data.name}, {record.samples:,} images, {threats}, {protocol_label(record)}"


def _rank(rows: list[Row]) -> list[Row]:
    rows = sorted(rows, key=lambda row: (-row.union.bit_count(), -row.record.correct.bit_count(), row.name))
    ranked = [row for row in rows if UNRANKED.isdisjoint(row.record.flags)]
    places: dict[int, int] = {}
    for place, row in enumerate(ranked, 1):
        row.rank = places.setdefault(row.union.bit_count(), place)
    p_values = holm([Change.between(ranked[0].union, row.union).p_differ for row in ranked[1:]])
    for row, p_value in zip(ranked[1:], p_values, strict=True):
        row.p_value = p_value
    return ranked + [row for row in rows if row.rank is None]


def boards(records: Iterable[Record]) -> list[Board]:
    def subject(record: Record) -> tuple[object, ...]:
        return record.model.weights_sha256, record.data.sha256, record.threats

    records = list(records)
    survivors = {key: reduce(and_, (r.masks["union"] for r in own)) for key, own in grouped(records, subject).items()}
    found = {}
    for key, own in grouped(records, lambda r: (*r.question.values(), r.protocol.autoattack)).items():
        repeats = grouped(own, lambda r: (r.model.name, r.model.checkpoint, r.model.weights_sha256)).values()
        lowest = [min(same, key=lambda record: record.masks["union"].bit_count()) for same in repeats]
        rows = [Row(record, survivors[subject(record)].bit_count() / record.samples) for record in lowest]
        found[key] = Board(_title(own[0]), _rank(rows))
    for same in grouped(found.values(), lambda board: board.title).values():
        for board in same if len(same) > 1 else ():
            record = board.rows[0].record
            board.title += f" (images {record.data.sha256[:8]}, protocol {record.protocol.sha256[:8]})"
    return sorted(found.values(), key=lambda board: (-len(board.rows), board.title))


def versus_leader(p_value: float | None) -> str:
    return NONE if p_value is None else "behind" if p_value < ALPHA else "tied"


def _cells(row: Row) -> list[str]:
    record, training = row.record, row.record.training
    low, high = wilson(row.union.bit_count(), record.samples)
    return [
        whole(row.rank) if row.rank else NONE,
        row.name,
        optimizer_label(training.recipe) if training else NONE,
        record.model.architecture,
        *(percent(mask.bit_count() / record.samples) for mask in record.masks.values()),
        Number(f"{100 * low:.1f}–{100 * high:.1f}", low),
        "leader" if row.rank and row.p_value is None else versus_leader(row.p_value),
        percent(row.best_known),
        ", ".join(sorted(UNRELIABLE.intersection(record.flags))) or "no",
        yes_no(record.model.extra_data),
        (duration(training.seconds) if training.status != "diverged" else "diverged") if training else NONE,
    ]


def leaderboard_table(board: Board) -> Table:
    columns = ["Rank", "Method", "Optimizer", "Architecture", *map(label, board.metrics), "Union 95%", "Paired test"]
    columns += ["Best known", "Unreliable", "Extra data", "Training"]
    notes = [
        "Accuracy in percent, ranked by union, with its Wilson interval. “Tied”: a paired test can't tell the row from"
        " the leader. One checkpoint says little about its optimizer."
    ]
    notes += [f"{row.name}: {warning}" for row in board.rows for warning in row.record.warnings]
    notes += dict.fromkeys(note for row in board.rows for note in row.record.notes)
    return Table(board.title, columns, [_cells(row) for row in board.rows], notes)
