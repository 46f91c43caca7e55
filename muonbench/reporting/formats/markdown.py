import re
from urllib.parse import quote

from tabulate import tabulate

from muonbench.errors import printable
from muonbench.formats.manifest import is_web_address
from muonbench.reporting.report import Report
from muonbench.reporting.table import Linked, Table

_OUR_TITLE = r"(.*, [\d,]+ images\b.*|Tuning trials|Runs that diverged|Reported: .*)"
SIGNATURE = rf"\A(# .*\s+)?(## {_OUR_TITLE}\s+\|.*\s+\|:?-|No model has been|These records fill|Left out: )"
# An underscore inside a word is no emphasis, and names are full of them.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    text = _ACTIVE.sub(r"\\\g<0>", " ".join(printable(text).split()))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(?<![^\W_])@", "@&#8203;", text)  # A space of no width keeps GitHub from notifying that name.


def paragraph(text: str) -> str:
    """A name at the start of a line must not open a list, or be a command to a CI runner."""
    return re.sub(r"^(\d*)([-+.)=:])", r"\1\\\2", escape(text))


def _cell(cell: str) -> str:
    """Only a paper is linked. A link to each record would make the table unreadable in a terminal."""
    if isinstance(cell, Linked) and is_web_address(cell.address):
        return f"[{escape(cell)}]({quote(cell.address, safe='/:?#=&%+@,;~')})"
    return escape(cell)


def grid(table: Table) -> str:
    rows = [[_cell(cell) for cell in row] for row in table.rows]
    sides = ["right" if numeric else "left" for numeric in table.numeric] if rows else None
    return tabulate(rows, [escape(column) for column in table.columns], "pipe", disable_numparse=True, colalign=sides)


def section(table: Table, level: int = 2) -> str:
    return "\n\n".join([f"{'#' * level} {escape(table.title)}", grid(table), *map(paragraph, table.notes)])


def render(report: Report) -> str:
    title = [f"# {escape(report.title)}"] if report.title else []
    # Markdown can't show a PDF, so it links to it.
    figures = [f"{'!' * (not link.endswith('.pdf'))}[{escape(text)}]({link})" for link, text in report.figures.items()]
    return "\n\n".join([*title, *map(section, report.tables), *figures, *map(paragraph, report.remarks)]) + "\n"
