"""The paper's table shapes: training norms × optimizer, with the best and the last checkpoint side by side."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import fmean

from muonbench.formats.record import Record
from muonbench.formats.threat import label
from muonbench.reporting.leaderboard import Board
from muonbench.reporting.methods import grouped, norms_label, varied_options
from muonbench.reporting.seeds import SETTING, Method, methods, unranked_notes
from muonbench.reporting.table import NONE, Grouped, Qualifier, Shortened, Table, duration, mean_and_spread, percent

Reader = Callable[[Record], float | None]
"""Takes one column's accuracy from a record that has it."""

_NORM_ORDER = ["L∞+L1", "L∞", "L1", "L2"]


def _metric(metric: str, record: Record) -> float:
    return record.metrics[metric].share


def _attack_alone(attack: str, norm: str, record: Record) -> float | None:
    if attack == "autoattack" and not record.protocol.autoattack:
        return None
    mask = record.headline[norm].attacks.get(attack)
    return None if mask is None else mask.bit_count() / record.samples


def _attack_columns(board: Board, attacks: dict[str, str]) -> dict[str, Reader]:
    columns: dict[str, Reader] = {
        f"{title} {label(norm)}": partial(_attack_alone, attack, norm)
        for norm in board.rows[0].record.headline
        for attack, title in attacks.items()
    }
    records = [row.record for row in board.rows]
    return {title: read for title, read in columns.items() if any(read(r) is not None for r in records)}


def _block(method: Method) -> tuple[str, str]:
    """Methods compete with those of the same architecture and training norms."""
    return str(method.recipe.get("arch")), norms_label(method.recipe)


def _in_order(board: Board, options: Mapping[str, Mapping[str, str]]) -> list[Method]:
    def order(method: Method) -> tuple[object, ...]:
        architecture, norms = _block(method)
        values = [_natural(by_method.get(method.key, "")) for by_method in options.values()]
        return architecture, [*_NORM_ORDER, norms].index(norms), norms, method.short_label, values

    return sorted(methods(board), key=order)


def _natural(value: str) -> tuple[float, str]:
    """Numbers sort by their size."""
    try:
        return float(value), ""
    except ValueError:
        return 0, value


def _grids(board: Board, title: str, columns: dict[str, Reader]) -> Iterator[Table]:
    """A row for each method, with a column for each option in which they differ."""

    def cell(records: list[Record], read: Reader) -> str:
        return mean_and_spread([share for record in records if (share := read(record)) is not None])

    runs = [record.training for record in board.ranked if record.training and board.compares_methods]
    options = varied_options(runs)
    found = _in_order(board, options)
    if not (found and columns):
        return
    architectures = {_block(method)[0] for method in found}
    checkpoints = [name for name in ("best", "last") if any(name in method.records for method in found)]
    rows = [
        [
            *_block(method),
            Shortened(method.short_label, method.label),
            *(by_method.get(method.key, NONE) for by_method in options.values()),
            *(cell(method.records.get(name, []), read) for name in checkpoints for read in columns.values()),
        ]
        for method in found
    ]
    headings = [*SETTING, "Optimizer", *(Qualifier(name, "Optimizer") for name in options)]
    headings += [Grouped(checkpoint.capitalize(), name) for checkpoint in checkpoints for name in columns]
    if len(architectures) == 1:
        title = f"{title}, {min(architectures)}"
        headings = headings[1:]
        rows = [row[1:] for row in rows]
    has_seeds = any(len(records) > 1 for method in found for records in method.records.values())
    note = "Accuracy in percent" + (", as mean ± standard deviation over seeds." if has_seeds else ".")
    competes = [method.competes for method in found]
    blocks = [_block(method) for method in found]
    notes = [note, *unranked_notes(board)]
    yield Table(f"{title}: {board.title}", headings, rows, notes, competes, blocks=blocks, context=SETTING)


def accuracy_grids(board: Board) -> Iterator[Table]:
    """Tables 1–5, 7 and 8."""
    return _grids(board, "Best and last", {label(metric): partial(_metric, metric) for metric in board.metrics})


def time_grids(board: Board) -> Iterator[Table]:
    """Table 6."""
    for architecture, alike in grouped(_in_order(board, {}), lambda method: _block(method)[0]).items():
        times = {(m.label, norms_label(m.recipe)): duration(fmean(m.seconds.values())) for m in alike}
        optimizers, norms = (list(dict.fromkeys(names)) for names in zip(*times, strict=True))
        rows = [[optimizer, *(times.get((optimizer, each), NONE) for each in norms)] for optimizer in optimizers]
        note = "Wall time of a run on the machine that trained it, mean over seeds."
        yield Table(f"Training time, {architecture}: {board.title}", ["Optimizer", *norms], rows, [note])


def _attack_tables(board: Board, title: str, attacks: dict[str, str]) -> Iterator[Table]:
    """Grids of the models that were trained here, and a row each for the others."""
    columns = _attack_columns(board, attacks)
    columns = {"Clean": partial(_metric, "clean"), **columns} if columns else {}
    yield from _grids(board, title, columns)
    others = [row for row in board.rows if not (row.record.training and row.rank)]
    rows = [
        [row.flagged_name]
        + [NONE if (share := read(row.record)) is None else percent(share) for read in columns.values()]
        for row in others
    ]
    if rows and columns:
        yield Table(f"{title}: {board.title}", ["Method", *columns], rows, [], [row.competes for row in others])


autoattack_tables = partial(_attack_tables, title="AutoAttack alone", attacks={"autoattack": "AutoAttack"})
"""Table 10."""
white_box_tables = partial(_attack_tables, title="PGD and CW alone", attacks={"pgd": "PGD", "cw": "CW"})
"""Tables 11–13."""
transfer_tables = partial(_attack_tables, title="Transfer alone", attacks={"transfer-pgd": "PGD", "transfer-cw": "CW"})
"""Tables 14 and 15."""
