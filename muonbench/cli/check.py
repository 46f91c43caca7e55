from pathlib import Path
from typing import Any

import click

from muonbench.cli.options import PATH


@click.command("check")
@click.argument("result", type=PATH, metavar="RESULT.json")
@click.option("--baseline", type=PATH, metavar="RESULT.json", help="Compare with this record, sample by sample.")
@click.option("--max-drop", type=float, metavar="POINTS", help="The drop from the baseline that passes.  [default: 1]")
@click.option("--min", "floors", multiple=True, metavar="METRIC=PERCENT", help="A floor for clean, a norm or union.")
@click.option("--alpha", type=float, help="The paired test's chance of a false alarm.  [default: 0.05]")
@click.option("--strict/--no-strict", default=None, help="Fail when the comparison is inconclusive.")
@click.option("--junit", type=PATH, metavar="FILE", help="Write JUnit XML.")
@click.option(
    "--summary", type=PATH, envvar="GITHUB_STEP_SUMMARY", show_envvar=True, help="Append Markdown to this file."
)
def command(result: Path, floors: tuple[str, ...], junit: Path | None, summary: Path | None, **options: Any) -> None:
    """Fail if a model is under a floor or less robust than its baseline.

    Defaults come from [tool.muonbench] in pyproject.toml.
    """
    from muonbench.records import Record
    from muonbench.reporting import verdicts
    from muonbench.reporting.gate import judge
    from muonbench.specs.documents import parse_pairs, validate
    from muonbench.specs.thresholds import Thresholds, project_thresholds
    from muonbench.store import write_atomic

    project = project_thresholds(Path.cwd())
    given = {name: value for name, value in options.items() if value is not None}
    pairs = parse_pairs(part for floor in floors for part in floor.split(","))
    flags = validate(Thresholds, given | {"min": pairs}, "options")
    thresholds = project.model_copy(update=flags.model_dump(exclude_unset=True) | {"min": project.min | flags.min})
    verdict = judge(Record.load(result), Record.load(thresholds.baseline) if thresholds.baseline else None, thresholds)
    click.echo(verdicts.as_text(verdict))
    if junit:
        write_atomic(junit, verdicts.as_junit(verdict))
    if summary:
        with summary.open("a", encoding="utf-8") as file:
            file.write(verdicts.as_markdown(verdict) + "\n")
    if verdict.failures:
        raise click.exceptions.Exit(1)
