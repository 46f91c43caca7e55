import csv
import io
from typing import Any

from muonbench.errors import printable
from muonbench.reporting.formats.json import row_fields
from muonbench.reporting.report import Report
from muonbench.reporting.table import renamed

SIGNATURE = r"\A(table,source|source,method|\s*\Z)"


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, and a CI runner a line that starts with two colons."""
    text = " ".join(value) if isinstance(value, list) else value
    if not isinstance(text, str):
        return text
    return "'" * printable(text).lstrip().startswith(("=", "+", "-", "@", "::")) + printable(text)


def render(report: Report) -> str:
    """One line a record, a diverged run or a reported row. A reported row keeps its own columns, in percent.

    So does a row of any other table that was asked for, and of the leaderboard once its columns are chosen.
    """
    in_full = not report.columns and (not report.kinds or "leaderboard" in report.kinds)
    rows = [
        {
            "table": board.title,
            "source": "measured",
            **row_fields(row),
            "method": renamed(row.record.model.name, report.names),
        }
        for board in report.boards
        for row in board.rows
        if in_full
    ]
    rows += [
        {"table": table.title, "source": "measured"} | dict(zip(table.columns, row, strict=True))
        for table in report.all_tables
        for row in table.rows
        if table.kind in (report.kinds or ["leaderboard"]) and not (in_full and table.kind == "leaderboard")
    ]
    rows += [{"source": "measured", "method": name, "training_status": "diverged"} for name in report.sources.diverged]
    rows += [
        {"table": table.title, "source": "reported"}
        | {f"reported {k}": v for k, v in zip(table.columns, row, strict=True)}
        for table in report.reported
        for row in table.rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writerow({name: _inert(name) for name in writer.fieldnames})
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()
