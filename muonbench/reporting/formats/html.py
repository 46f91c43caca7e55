"""One page that needs no other file."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from muonbench.errors import printable
from muonbench.reporting.figures import draw_all
from muonbench.reporting.report import Report

_OUR_STYLE = r"(?s)font: 15px/1\.45 system-ui, sans-serif; color: #1c2330;"
SIGNATURE = _OUR_STYLE + r'.*<input id="filter"'
MODEL_PAGE_SIGNATURE = _OUR_STYLE + r".*\n  article \{"


def _inert(value: object) -> object:
    """What a macro returns is markup already, and its own insertions have come through here."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text and printable(str(value)) != value else value


def templates() -> Environment:
    """Whatever a template inserts is escaped, and loses its control characters."""
    return Environment(
        loader=PackageLoader("muonbench.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_inert,
    )


def render(report: Report) -> str:
    figures = [
        (figure.caption, round(130 * figure.inches), base64.b64encode(figure.content).decode())
        for figure in draw_all(report)
    ]
    title = report.title or "muonbench report"
    return templates().get_template("report.html").render(title=title, report=report, figures=figures)
