"""One page that needs no other file."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from muonbench.reporting.figures import draw_all
from muonbench.reporting.report import Report


def render(report: Report) -> str:
    figures = [(figure.caption, base64.b64encode(figure.png).decode()) for figure in draw_all(report)]
    environment = Environment(loader=PackageLoader("muonbench.reporting"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html").render(report=report, figures=figures)
