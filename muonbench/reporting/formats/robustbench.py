"""Entries in the form of RobustBench's `model_info` files."""

import logging
from typing import Any

from muonbench.errors import inert_json
from muonbench.formats.corruptions import GENERATED, mean_corruption_error
from muonbench.formats.manifest import Citation
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import Record
from muonbench.reporting.leaderboard import Row, protocol_label
from muonbench.reporting.report import Report
from muonbench.store import slug

log = logging.getLogger(__name__)

SIGNATURE = r'"footnote": "muonbench, |\A\{\}'
_KEYS = {"corruptions": "", "corruptions-3d": "_3d"}


def _percent(share: float) -> str:
    return f"{100 * share:.2f}"


def _entry(row: Row, figures: dict[str, Any], footnote: str) -> dict[str, Any]:
    record = row.record
    cited = record.model.citation or Citation()
    return {
        "link": cited.link,
        "name": cited.title or row.name,
        "authors": cited.authors,
        "additional_data": record.model.extra_data,
        "number_forward_passes": 1,
        "dataset": record.data.name,
        "venue": cited.venue or "Unpublished",
        "architecture": record.model.architecture,
        "eps": None,
        "clean_acc": _percent(record.clean_accuracy),
        **figures,
        "unreliable": record.unreliable,
        "footnote": f"muonbench, {footnote}",
    }


def _of_ball(row: Row, outcomes: Outcomes) -> dict[str, Any]:
    record = row.record
    reference = outcomes.attacks.get("autoattack") if record.protocol.autoattack else None
    ours = _percent(outcomes.survived.bit_count() / record.samples)
    figures = {"eps": outcomes.radius, "reported": ours}
    figures["autoattack_acc"] = "" if reference is None else _percent(reference.bit_count() / record.samples)
    figures |= {} if reference == outcomes.survived else {"external": ours}
    absent = " AutoAttack was not run." if reference is None else ""
    return _entry(row, figures, f"{protocol_label(record)}, {record.samples} images.{absent}")


def _corruption_figures(record: Record) -> dict[str, str]:
    """Only the published corruptions count, as generated ones are other images."""
    figures = {}
    for average in (each for each in record.averages if each.name in _KEYS and each.source != GENERATED):
        figures[f"corruptions_acc{_KEYS[average.name]}"] = _percent(record.metrics[average.name].share)
        if (error := mean_corruption_error(average, record.samples)) is not None:
            figures[f"corruptions_mce{_KEYS[average.name]}"] = _percent(error)
    return figures | {"reported": next(iter(figures.values()))} if figures else {}


def entries(report: Report) -> dict[str, dict[str, Any]]:
    """By path. Records that would share one get a number after their name. RobustBench has no other threats."""
    found: dict[str, dict[str, Any]] = {}
    for row in (row for board in report.boards for row in board.rows if row.rank):
        record = row.record
        if record.protocol.mask or record.protocol.errors:
            log.warning("%s gets no entry, as RobustBench counts any change and any mistake.", row.name)
            continue
        by_folder = {
            slug(name.capitalize()): _of_ball(row, each)
            for name, each in record.headline.items()
            if each.threat.is_ball
        }
        if figures := _corruption_figures(record):
            by_folder["corruptions"] = _entry(row, figures, f"{record.samples} images.")
        for folder, entry in by_folder.items():
            name = slug("-".join(filter(None, (record.model.name, record.model.checkpoint))))
            stem = f"model_info/{slug(record.data.name)}/{folder}/{name}"
            paths = (f"{stem}{f'-{number}' if number > 1 else ''}.json" for number in range(1, len(found) + 2))
            found[next(path for path in paths if path not in found)] = entry
    return found


def render(report: Report) -> str:
    return inert_json(entries(report), indent=1) + "\n"
