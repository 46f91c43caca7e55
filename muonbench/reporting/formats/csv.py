import csv
import io
from typing import Any

from muonbench.errors import printable
from muonbench.reporting.formats.json import row_fields
from muonbench.reporting.report import Report


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, and a CI runner a line that starts with two colons."""
    text = " ".join(value) if isinstance(value, list) else value
    if not isinstance(text, str):
        return text
    return "'" * printable(text).lstrip().startswith(("=", "+", "-", "@", "::")) + printable(text)


def render(report: Report) -> str:
    """One line a record, a diverged run or a reported row. A reported row keeps its own columns, in percent."""
    rows = [{"table": b.title, "source": "measured", **row_fields(row)} for b in report.boards for row in b.rows]
    rows += [{"source": "measured", "method": name, "training_status": "diverged"} for name in report.sources.diverged]
    rows += [
        {"table": table.title, "source": "reported"}
        | {f"reported {k}": v for k, v in zip(table.columns, row, strict=True)}
        for table in report.reported
        for row in table.rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()
