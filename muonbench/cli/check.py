from pathlib import Path
from typing import Any

import click

from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH


@click.command(
    "check",
    cls=Command,
    options="muonbench.gate.thresholds:Thresholds",
    example="check new.json --baseline old.json --min union=35",
    groups={
        "Floors": "min min-distance eps",
        "Against a baseline": "baseline max-drop alpha strict",
        "Output": "junit summary",
    },
)
@click.argument("result", type=PATH, metavar="RESULT.json")
@click.option("--junit", type=PATH, metavar="FILE", help="Write JUnit XML.")
@click.option(
    "--summary", type=PATH, envvar="GITHUB_STEP_SUMMARY", show_envvar=True, help="Append Markdown to this file."
)
def command(result: Path, junit: Path | None, summary: Path | None, **options: Any) -> None:
    """Fail if a model is under a floor or less robust than its baseline.

    Defaults come from [tool.muonbench] in pyproject.toml.
    """
    from muonbench.formats.documents import parse_pairs, validate
    from muonbench.formats.record import Record
    from muonbench.gate import verdicts
    from muonbench.gate.check import judge
    from muonbench.gate.thresholds import Thresholds, project_thresholds
    from muonbench.store import require_replaceable, write_atomic

    pairs = parse_pairs(part for floor in options.get("min", ()) for part in floor.split(","))
    thresholds = validate(Thresholds, options | {"min": pairs}, "options").over(project_thresholds(result))
    if junit:
        require_replaceable(junit, verdicts.JUNIT_SIGNATURE, "muonbench's JUnit file")
    if summary:
        require_replaceable(summary, r'(?s)\A(?!.*"format": ?"muonbench\.)', "a summary in Markdown")
    record, baseline = Record.load(result), Record.load(thresholds.baseline) if thresholds.baseline else None
    verdict = judge(record, baseline, thresholds, result)
    click.echo(verdicts.as_text(verdict))
    if junit:
        write_atomic(junit, verdicts.as_junit(verdict))
    if summary:
        with summary.open("a", encoding="utf-8") as file:
            file.write(verdicts.as_markdown(verdict) + "\n")
    if verdict.failures:
        raise click.exceptions.Exit(1)
