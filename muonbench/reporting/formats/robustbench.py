"""Entries in the form of RobustBench's `model_info` files."""

from typing import Any

from muonbench.errors import inert_json
from muonbench.formats.manifest import Citation
from muonbench.reporting.leaderboard import Row, protocol_label
from muonbench.reporting.report import Report
from muonbench.store import slug

SIGNATURE = r'"footnote": "muonbench, |\A\{\}'


def _entry(row: Row, norm: str) -> dict[str, Any]:
    record, outcomes = row.record, row.record.headline[norm]
    cited = record.model.citation or Citation()
    reference = outcomes.attacks.get("autoattack") if record.protocol.autoattack else None

    def percent(mask: int) -> str:
        return f"{100 * mask.bit_count() / record.samples:.2f}"

    return {
        "link": cited.link,
        "name": cited.title or row.name,
        "authors": cited.authors,
        "additional_data": record.model.extra_data,
        "number_forward_passes": 1,
        "dataset": record.data.name,
        "venue": cited.venue or "Unpublished",
        "architecture": record.model.architecture,
        "eps": outcomes.radius,
        "clean_acc": percent(record.correct),
        "reported": percent(outcomes.survived),
        "autoattack_acc": "" if reference is None else percent(reference),
        **({} if reference == outcomes.survived else {"external": percent(outcomes.survived)}),
        "unreliable": record.unreliable,
        "footnote": f"muonbench, {protocol_label(record)}, {record.samples} images."
        + (" AutoAttack was not run." if reference is None else ""),
    }


def entries(report: Report) -> dict[str, dict[str, Any]]:
    """By path. Records that would share one get a number after their name."""
    found: dict[str, dict[str, Any]] = {}
    for row in (row for board in report.boards for row in board.rows if row.rank):
        for norm in (threat.name for threat in row.record.threats if threat.is_ball):
            name = slug("-".join(filter(None, (row.record.model.name, row.record.model.checkpoint))))
            stem = f"model_info/{slug(row.record.data.name)}/{slug(norm.capitalize())}/{name}"
            paths = (f"{stem}{f'-{number}' if number > 1 else ''}.json" for number in range(1, len(found) + 2))
            found[next(path for path in paths if path not in found)] = _entry(row, norm)
    return found


def render(report: Report) -> str:
    return inert_json(entries(report), indent=1) + "\n"
