from typing import Any

from muonbench.errors import inert_json
from muonbench.reporting.leaderboard import Row
from muonbench.reporting.report import Report
from muonbench.reporting.stats import interval
from muonbench.reporting.table import Table

SIGNATURE = '"leaderboards": '


def row_fields(row: Row) -> dict[str, Any]:
    """Accuracies are fractions of 1."""
    record = row.record
    training = row.record.training
    accuracies: dict[str, float] = {}
    for name, metric in record.metrics.items():
        low, high = interval(metric)
        accuracies |= {name: metric.share, f"{name}_low": low, f"{name}_high": high}
    return {
        "rank": row.rank,
        "method": record.model.name,
        "checkpoint": record.model.checkpoint,
        "optimizer": training and training.optimizer,
        "architecture": record.model.architecture,
        "training_norms": training and "+".join(training.norms),
        "seed": training and training.seed,
        "samples": record.samples,
        **accuracies,
        "p_against_leader": row.p_value,
        "best_known": row.best_known,
        "unreliable": record.unreliable,
        "flags": record.flags,
        "extra_data": record.model.extra_data,
        "training_seconds": training and training.seconds,
        "training_status": training and training.status,
        "weights_sha256": record.model.weights_sha256,
        "model_identity": record.model.identity,
        "warnings": record.warnings,
        **(record.model.citation.model_dump() if record.model.citation else {}),
    }


def _fields(table: Table) -> dict[str, Any]:
    return {name: getattr(table, name) for name in ("title", "columns", "rows", "notes", "kind")}


def render(report: Report) -> str:
    content = {
        **({"title": report.title} if report.title else {}),
        "leaderboards": [{"title": board.title, "rows": list(map(row_fields, board.rows))} for board in report.boards],
        "tables": [_fields(table) for table in report.all_tables if table.kind != "reported"],
        "reported": [_fields(table) for table in report.reported],
        "diverged": list(report.sources.diverged),
        "left_out": report.sources.left_out,
    }
    return inert_json(content, indent=1) + "\n"
