"""Leaderboards: one for each set of images, threats and protocol, so that only comparable records share a ranking."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

from muonbench.errors import some
from muonbench.formats.identity import ATTACKS, PLUGIN_CODE, same_model
from muonbench.formats.manifest import Citation
from muonbench.formats.metrics import Metric
from muonbench.formats.record import UNRANKED, Record
from muonbench.formats.threat import label
from muonbench.reporting.methods import compares_methods, grouped, optimizer_label
from muonbench.reporting.stats import ALPHA, Change, among, interval
from muonbench.reporting.table import NONE, ColumnNote, Linked, Number, Table, duration, percent, whole, yes_no


def flagged(name: str, records: Iterable[Record]) -> str:
    """The name of a row that stands for these records, in a table that has no column for their flags."""
    flags = sorted({flag for record in records for flag in record.unreliable_flags})
    return f"{name} (unreliable: {', '.join(flags)})" if flags else name


def checkpoint_name(record: Record) -> str:
    model = record.model
    return model.name + (f" ({model.checkpoint})" if model.checkpoint else "")


@dataclass
class Row:
    record: Record
    best_known: float
    """The share that survived every record of this model on these images and threats, whatever its suite."""
    rank: int | None = None
    p_value: float | None = None
    """The p-value of its difference from the leader."""
    link: str | None = None
    """The address of the record's file."""
    ranked_by: str | None = None
    """The metric that ranks it, if that is not the record's own score."""

    @property
    def competes(self) -> bool:
        return self.rank is not None and not self.record.unreliable

    @cached_property
    def score(self) -> Metric:
        return self.record.metrics[self.ranked_by] if self.ranked_by else self.record.score

    @property
    def name(self) -> str:
        return checkpoint_name(self.record)

    @property
    def flagged_name(self) -> str:
        return flagged(self.name, [self.record])


def _by_certificates(rows: list[Row]) -> bool:
    """Runs that were all trained for their certified figure are ranked by it."""
    runs = [row.record.training if "certified" in row.record.metrics else None for row in rows]
    return all(run and run.recipe.get("select") == "certified" for run in runs)


@dataclass
class Board:
    title: str
    rows: list[Row]

    @cached_property
    def metrics(self) -> list[str]:
        """The metrics that every row has. Under one threat, the union is that threat again."""
        record = self.rows[0].record
        shared = (
            name for name in record.metrics if name != "certified" or all(name in r.record.metrics for r in self.rows)
        )
        return [name for name in shared if name != "union" or len(record.headline) > 1]

    @cached_property
    def score(self) -> str:
        """The metric that it is ranked by."""
        record = self.rows[0].record
        if _by_certificates(self.rows):
            return "certified"
        return next(iter(record.headline)) if len(record.headline) == 1 else record.score.name

    @cached_property
    def compares_methods(self) -> bool:
        return compares_methods(row.record.training for row in self.rows if row.record.training)

    @property
    def ranked(self) -> list[Record]:
        return [row.record for row in self.rows if row.rank]


def protocol_label(record: Record) -> str:
    protocol = record.protocol
    if protocol.autoattack and list(protocol.attacks) == ["autoattack"]:
        return "AutoAttack"
    name = ", ".join(protocol.attacks) if protocol.suite == "custom" else f"suite {protocol.suite}"
    if "autoattack" in protocol.attacks and not protocol.autoattack:
        name += " with stand-ins"
    if protocol.eot is not None:
        name += f", EOT {protocol.eot}"
    if protocol.access != "gradients":
        name += f", {protocol.access} only"
    if protocol.queries:
        name += f", at most {protocol.queries:,} queries an image"
    return ", ".join([name, *record.restrictions])


def _title(record: Record) -> str:
    threats = ", ".join(each.title for each in record.metrics.values() if each.kind in ("worst-case", "average"))
    size = " at {1}×{2}".format(*record.data.input_size) if record.data.input_size else ""
    return f"{record.data.name}, {record.samples:,} images{size}, {threats}, {protocol_label(record)}"


def _rank(rows: list[Row]) -> list[Row]:
    rows = [replace(row, ranked_by="certified") for row in rows] if _by_certificates(rows) else rows
    rows = sorted(rows, key=lambda row: (-row.score.count, -row.record.correct.bit_count(), row.name))
    ranked = [row for row in rows if UNRANKED.isdisjoint(row.record.flags)]
    places: dict[float, int] = {}
    for place, row in enumerate(ranked, 1):
        row.rank = places.setdefault(row.score.count, place)
    for row in ranked[1:]:
        row.p_value = among(len(ranked), Change.of(ranked[0].score, row.score).p_differ)
    return ranked + [row for row in rows if row.rank is None]


def _best_known(record: Record, same_images: list[Record]) -> float:
    scores = [other.score.masks for other in same_images if other is record or same_model(record.model, other.model)]
    return replace(record.score, masks=tuple(reduce(and_, masks) for masks in zip(*scores, strict=True))).share


def _row(repeats: list[Record], same_images: list[Record], links: Mapping[int, str]) -> Row:
    """The lowest of several records of one model, with the flags and the warnings of them all."""
    lowest = min(repeats, key=lambda record: record.score.count)
    merged = {
        name: list(dict.fromkeys(text for record in (lowest, *repeats) for text in getattr(record, name)))
        for name in ("flags", "warnings")
    }
    return Row(lowest.model_copy(update=merged), _best_known(lowest, same_images), link=links.get(id(lowest)))


def _repeats(records: list[Record]) -> list[list[Record]]:
    """Groups of records of one model under one name. A record without an identity joins the first that it fits."""
    groups: list[list[Record]] = []
    for named in grouped(records, lambda record: (record.model.name, record.model.checkpoint)).values():
        models: list[list[Record]] = []
        for record in sorted(named, key=lambda record: record.model.identity is None):
            if group := next((group for group in models if same_model(group[0].model, record.model)), None):
                group.append(record)
            else:
                models.append([record])
        groups += models
    return groups


def _prominence(board: Board) -> tuple[object, ...]:
    """The main comparison comes first. It has the most images and threats, and side studies have fewer."""
    record = board.rows[0].record
    return len(board.rows) == 1, -record.samples, -len(record.threats), -len(board.rows), board.title


def boards(records: Iterable[Record], links: Mapping[int, str] | None = None) -> list[Board]:
    """`links` has the address of each record's file, by the record's `id`."""

    def setting(record: Record) -> tuple[object, ...]:
        asked = (value for name, value in record.question.items() if name not in (ATTACKS, PLUGIN_CODE))
        return *asked, bool(record.protocol.eot), record.protocol.criterion

    def ranked_together(record: Record) -> tuple[object, ...]:
        code = record.protocol.plugin_code or ""  # A record that does not state its plug-ins had most likely none.
        return *(record.question | {PLUGIN_CODE: code}).values(), record.protocol.autoattack

    records = list(records)
    settings = grouped(records, setting)
    found = {}
    for key, rivals in grouped(records, ranked_together).items():
        same_images = settings[setting(rivals[0])]
        rows = [_row(repeats, same_images, links or {}) for repeats in _repeats(rivals)]
        found[key] = Board(_title(rivals[0]), _rank(rows))
    for same in grouped(found.values(), lambda board: board.title).values():
        for board in same if len(same) > 1 else ():
            record = board.rows[0].record
            code = f", plug-ins {record.protocol.plugin_code[:8]}" if record.protocol.plugin_code else ""
            board.title += f" (images {record.data.sha256[:8]}, protocol {record.protocol.sha256[:8]}{code})"
    return sorted(found.values(), key=_prominence)


def ranking_label(board: Board) -> str:
    return "union" if board.score == "union" else label(board.score)


def versus_leader(p_value: float | None) -> str:
    return NONE if p_value is None else "behind" if p_value < ALPHA else "tied"


def _citation_cells(row: Row) -> list[str]:
    cited = row.record.model.citation or Citation()
    paper = Linked(cited.title or "link", cited.link) if cited.link else cited.title
    return [text or NONE for text in (paper, cited.authors, cited.venue)]


def _cells(row: Row, metrics: list[str]) -> list[str]:
    record = row.record
    training = record.training
    low, high = interval(row.score)
    return [
        whole(row.rank) if row.rank else NONE,
        Linked(row.name, row.link) if row.link else row.name,
        optimizer_label(training.recipe) if training else NONE,
        record.model.architecture,
        *(percent(record.metrics[metric].share) for metric in metrics),
        Number(f"{100 * low:.1f}–{100 * high:.1f}", low),
        "leader" if row.rank and row.p_value is None else versus_leader(row.p_value),
        percent(row.best_known),
        ", ".join(record.unreliable_flags) or "no",
        yes_no(record.model.extra_data),
        (duration(training.seconds) if training.status != "diverged" else "diverged") if training else NONE,
    ]


def idle_columns(board: Board) -> set[str]:
    """The columns of the leaderboard that say nothing about these records."""
    rows = board.rows
    says_something = {
        "Rank": len(rows) > 1 or not rows[0].rank,
        "Paired test": len(board.ranked) > 1,
        "Optimizer": any(row.record.training for row in rows),
        "Training": any(row.record.training for row in rows),
        "Best known": any(row.best_known != row.record.score.share for row in rows),
        "Unreliable": any(row.record.unreliable for row in rows),
        "Extra data": any(row.record.model.extra_data for row in rows),
    }
    return {name for name, wanted in says_something.items() if not wanted}


def record_notes(board: Board) -> Iterator[str]:
    """What the records themselves say of their figures. How hard each search was is left to the records."""
    rows = board.rows
    newest = max(row.record.protocol.revision for row in rows)
    if older := [row.name for row in rows if row.record.protocol.revision < newest]:
        yield f"These rows are from an older revision of the attacks, and may be too high: {', '.join(older)}."
    yield from (f"{row.name}: {warning}" for row in rows for warning in row.record.warnings)
    noted = ((note, row.name) for row in rows for note in row.record.notes if note not in row.record.effort_notes)
    for note, pairs in grouped(noted, lambda pair: pair[0]).items():
        whose = "Every row" if len(pairs) == len(rows) > 1 else some([name for _, name in pairs])
        yield f"{whose}: {note}"


def leaderboard_table(board: Board) -> Table:
    columns = ["Rank", "Method", "Optimizer", "Architecture", *map(label, board.metrics)]
    columns += [f"{label(board.score)} 95%", "Paired test", "Best known", "Unreliable", "Extra data", "Training"]
    ranked_by = ranking_label(board)
    notes = [
        f"Accuracy in percent, ranked by {ranked_by}, with its 95% interval."
        + (" One checkpoint says little about its optimizer." if board.compares_methods else ""),
        ColumnNote("“Tied”: a paired test can't rule out that the row is the best.", "Paired test"),
    ]
    notes += record_notes(board)
    metrics = board.metrics
    rows = [_cells(row, metrics) for row in board.rows]
    if any(row.record.model.citation for row in board.rows):
        rows = [cells + _citation_cells(row) for cells, row in zip(rows, board.rows, strict=True)]
        columns += ["Paper", "Authors", "Venue"]
    competes = [row.competes for row in board.rows]
    return Table(board.title, columns, rows, notes, competes, context=("Optimizer", "Architecture"))
