import json
import logging
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import MuonbenchError

if TYPE_CHECKING:
    from muonbench.reporting.report import Report

log = logging.getLogger(__name__)

_SUFFIXES = {".html": "html", ".htm": "html", ".tex": "latex", ".csv": "csv", ".json": "json"}
_NOT_TEXT = {".pdf", ".png", ".svg", ".eps", ".jpg", ".jpeg", ".docx", ".xlsx", ".xls"}


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _names(pairs: tuple[str, ...]) -> dict[str, str]:
    """The last `=` divides, as a method's name may have one."""
    names = {old.strip(): new.strip() for old, _, new in (pair.rpartition("=") for pair in pairs)}
    if "" in names or "" in names.values():
        raise MuonbenchError("write each --rename as OLD=NEW")
    return names


def _write(files: Mapping[Path, str | bytes], signature: str) -> None:
    """No file is written if any would be refused."""
    from muonbench.outputs import FileKind, write

    kind = FileKind("an earlier report of this kind", signature)
    for path in files:
        kind.require_replaceable(path)
    for path, content in files.items():
        write(path, content, kind)


def _save_figures(report: "Report", folder: Path, form: str) -> None:
    from muonbench.reporting.figures import SIGNATURE, draw_all

    drawn = {folder / f"{figure.name}.{form}": figure for figure in draw_all(report, form)}
    _write({path: figure.content for path, figure in drawn.items()}, SIGNATURE)
    report.figures |= {report.link_to(path) or path.name: figure.caption for path, figure in drawn.items()}


@click.command(
    "report",
    cls=Command,
    example="report results --out report.html",
    groups={"Content": "tables columns rename title paper", "Output": "out format figures figure-format"},
)
@click.argument("paths", nargs=-1, type=PATH, metavar="[PATH...]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["markdown", "html", "latex", "csv", "json", "robustbench"], case_sensitive=False),
    help="The format of the report.  [default: by the suffix of --out, else markdown]",
)
@click.option("--out", type=PATH, help="The file to write. For robustbench, it may be a folder.  [default: stdout]")
@click.option(
    "--tables",
    default="",
    help="Show only these kinds of table: some of leaderboard, seeds, grid, time, autoattack, white-box,"
    " transfer, radius, distance, classes, confusions, corruptions and tuning.",
)
@click.option("--columns", default="", metavar="A,B,...", help="Show only these columns, in this order.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Show a method or a column under another name.")
@click.option("--title", metavar="TEXT", help="The title of the page, or the caption of a single LaTeX table.")
@click.option("--paper", default="", metavar="1,10|all", help="Show these tables of the paper, marked as reported.")
@click.option("--figures", type=PATH, metavar="FOLDER", help="Save the figures as files.")
@click.option(
    "--figure-format",
    type=click.Choice(["png", "pdf", "svg"], case_sensitive=False),
    help="The format of those files.  [default: png]",
)
def command(
    paths: tuple[Path, ...],
    form: str | None,
    out: Path | None,
    figures: Path | None,
    figure_format: str | None,
    **asked: Any,
) -> None:
    """Make leaderboards, tables and figures from records.

    A PATH is a record, a run, a RobustBench model_info file, or a folder of them. With none, it reads
    the records in results/ and the runs in checkpoints/.
    """
    from muonbench.reporting.report import Report
    from muonbench.reporting.sources import collect

    if out and out.suffix.lower() in _NOT_TEXT:
        raise MuonbenchError(
            f"a report can't be written as {out.suffix}: give --out a name in .md, .html, .tex, .csv or .json. For"
            " figures, give --figures FOLDER with --figure-format pdf, svg or png"
        )
    if figure_format and not figures:
        raise MuonbenchError("--figure-format is the format of the files of --figures FOLDER: give that too")
    report = Report(
        collect(paths),
        _words(asked["tables"]),
        _words(asked["paper"]),
        title=asked["title"],
        columns=[column.strip() for column in asked["columns"].split(",") if column.strip()],
        names=_names(asked["rename"]),
        home=out.parent if out else Path(),
    )
    for cause in report.sources.left_out:
        log.warning("left out: %s", cause)
    if figures:
        _save_figures(report, figures, figure_format or "png")
    form = form or _SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    if form == "robustbench" and (report.kinds or report.columns):
        log.warning("RobustBench's entries are not tables, so --tables and --columns do not change them.")
    renderer = import_module(f"muonbench.reporting.formats.{form}")
    if out is None:
        click.echo(renderer.render(report).encode(), nl=False)
    elif form == "robustbench" and out.suffix.lower() != ".json":
        entries = renderer.entries(report).items()
        _write({out / name: json.dumps(entry, indent=2) + "\n" for name, entry in entries}, renderer.SIGNATURE)
    else:
        _write({out: renderer.render(report)}, renderer.SIGNATURE)
