import json
import logging
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH

if TYPE_CHECKING:
    from muonbench.reporting.report import Report

log = logging.getLogger(__name__)

_SUFFIXES = {".html": "html", ".htm": "html", ".tex": "latex", ".csv": "csv", ".json": "json"}


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _save_figures(report: "Report", folder: Path, home: Path) -> None:
    from muonbench.reporting.figures import draw_all
    from muonbench.store import write_atomic

    for name, caption, png in draw_all(report):
        write_atomic(folder / f"{name}.png", png)
        report.figures[Path(os.path.relpath(folder / f"{name}.png", home)).as_posix()] = caption


@click.command("report", cls=Command)
@click.argument("paths", nargs=-1, type=PATH, metavar="[PATH...]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["markdown", "html", "latex", "csv", "json", "robustbench"], case_sensitive=False),
    help="[default: by the suffix of --out, else markdown]",
)
@click.option("--out", type=PATH, help="A file; for robustbench, also a folder.  [default: stdout]")
@click.option(
    "--tables", default="", help="Some of leaderboard,seeds,grid,time,autoattack,white-box,transfer,radius,distance."
)
@click.option("--paper", default="", metavar="1,10|all", help="Show these tables of the paper, marked as reported.")
@click.option("--figures", type=PATH, metavar="FOLDER", help="Save the figures as PNG files.")
def command(
    paths: tuple[Path, ...], form: str | None, out: Path | None, tables: str, paper: str, figures: Path | None
) -> None:
    """Make leaderboards, tables and figures from records.

    A PATH is a record, a run, a RobustBench model_info file, or a folder of them. With none, the records under
    results are used.
    """
    from muonbench.errors import MuonbenchError
    from muonbench.reporting.report import Report
    from muonbench.reporting.sources import collect
    from muonbench.store import write_atomic

    report = Report(collect(paths), _words(tables), _words(paper))
    if out and out.resolve() in {path.resolve() for path in report.sources.records}:
        raise MuonbenchError(f"{out} is one of the records; use another --out")
    for cause in report.sources.left_out:
        log.warning("left out: %s", cause)
    if figures:
        _save_figures(report, figures, out.parent if out else Path())
    form = form or _SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    renderer = import_module(f"muonbench.reporting.formats.{form}")
    if out is None:
        click.echo(renderer.render(report).encode(), nl=False)
    elif form == "robustbench" and out.suffix.lower() != ".json":
        for name, entry in renderer.entries(report).items():
            write_atomic(out / name, json.dumps(entry, indent=2) + "\n")
    else:
        write_atomic(out, renderer.render(report))
