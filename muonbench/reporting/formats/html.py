"""One page that needs no other file."""

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from muonbench.errors import printable
from muonbench.reporting.figures import counterexamples, plots
from muonbench.reporting.figures.style import SCREEN_DPI, StyledFigure
from muonbench.reporting.report import Report
from muonbench.reporting.table import Table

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


def data_url(figure: StyledFigure) -> str:
    return f"data:image/png;base64,{base64.b64encode(figure.content(dpi=SCREEN_DPI)).decode()}"


def table_fragment(table: Table, warnings: Sequence[str] = ()) -> str:
    """For a notebook, which has its own style."""
    return templates().get_template("fragment.html").render(table=table, warnings=warnings)


def render(report: Report) -> str:
    panels = [(plot.caption, [*map(data_url, plot.parts())]) for plot in plots(report)]
    sheets = [(sheet.caption, data_url(sheet.figure())) for sheet in counterexamples.sheets(report)]
    title = report.title or "muonbench report"
    return templates().get_template("report.html").render(title=title, report=report, plots=panels, sheets=sheets)
