"""What one record says, in a few lines: for the terminal, and for the top of the model's page."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from muonbench.findings import IMBALANCE
from muonbench.formats.ladder import ladder
from muonbench.formats.masks import within
from muonbench.formats.metrics import Metric
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat, format_radius, label
from muonbench.reporting.classes import balanced
from muonbench.reporting.corruptions import average_notes
from muonbench.reporting.details import is_told_by_distance, median_text
from muonbench.reporting.leaderboard import flagged, protocol_label
from muonbench.reporting.stats import interval
from muonbench.reporting.table import NONE, Number, Table, percent


def commonest_share(record: Record) -> float | None:
    """The accuracy of always giving one answer. None unless the classes are imbalanced."""
    counts = Counter(record.data.labels or [0]).values()
    is_imbalanced = max(counts) >= IMBALANCE * min(counts)
    # Among few images, chance alone makes one class twice as common as another.
    is_beyond_chance = max(counts) - min(counts) > 4 * (record.samples / len(counts)) ** 0.5
    return max(counts) / record.samples if is_imbalanced and is_beyond_chance else None


def shown_metrics(record: Record) -> Iterator[tuple[Metric, int | None]]:
    """Each with the samples that are certified for it, if any were asked for."""
    yield record.metrics["clean"], None
    for entry in record.outcomes:
        yield record.metrics_of([entry])[entry.norm], entry.certified
    if len(record.headline) > 1:
        title = record.score.title if record.averages else "Union"
        yield replace(record.score, title=title), record.certified.get("union")
    yield from ((metric, None) for metric in record.metrics.values() if metric.kind == "average")


def rungs(record: Record, norm: str) -> dict[Threat, float]:
    """The accuracy at round radii along this norm's curve, until no image stands."""
    distances = record.distance[norm]
    found = {}
    for radius in ladder(norm, record.headline[norm].curve_end.radius, rungs=40):
        found[Threat(norm, radius)] = share = (record.correct & ~within(distances, radius)).bit_count() / record.samples
        if not share:
            break
    return dict(list(found.items())[-6:])


def curve_lines(record: Record) -> Iterator[str]:
    for norm in record.distance:
        steps = ", ".join(f"{share:.1%} at {format_radius(each.radius)}" for each, share in rungs(record, norm).items())
        yield f"Median {label(norm)} distance: {median_text(record, norm)}. Accuracy along the curve: {steps}."


def model_name(record: Record) -> str:
    return " ".join(filter(None, (record.model.name, record.model.checkpoint)))


def accuracy_table(record: Record) -> Table:
    rows: list[list[str]] = []
    answers = []
    commonest = commonest_share(record)
    for metric, certified in shown_metrics(record):
        low, high = interval(metric)
        if metric.masks == record.score.masks and metric.kind != "clean" and not is_told_by_distance(record):
            answers = [len(rows)]
        rows.append(
            [
                *(metric.title, percent(metric.share), Number(f"{100 * low:.1f}–{100 * high:.1f}", low)),
                NONE if certified is None else percent(certified.bit_count() / record.samples),
                percent(balanced(record, metric)) if commonest else NONE,
            ]
        )
    notes = [*curve_lines(record), *(note for each in record.averages for note in average_notes(each, record.samples))]
    if commonest:
        notes.append(
            f"Always giving the commonest class would score {commonest:.1%}. Balanced weighs the classes evenly."
        )
    name = flagged(model_name(record), [record])
    title = f"{name}: {record.data.name}, {record.samples:,} images, {protocol_label(record)}"
    columns = ["Threat", "Accuracy", "95% interval", "Certified", "Balanced"]
    return Table(title, columns, rows, notes, answers=answers).without_blank_columns()


def explained(table: Table, record: Record) -> Table:
    """`accuracy_table` for a reader who sees nothing else of the record."""
    notes = [note for note in record.notes if note not in record.effort_notes]
    return replace(table, notes=[meaning(record), *table.notes, *notes])


def meaning(record: Record) -> str:
    right = "free of the mistakes that count" if record.protocol.errors else "right"
    if not record.outcomes:
        return f"Accuracy is the percent of the images that stayed {right}, as a mean over their versions."
    union = " (for Union, under every threat)" if len(record.headline) > 1 else ""
    bracket = "The truth lies between Certified and Accuracy." if record.certified else "The truth may be lower."
    return f"Accuracy is the percent of images that stayed {right} under attack{union}. {bracket}"
