from pathlib import Path
from typing import Any

import click

from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import MuonbenchError

GATE_GROUPS = {
    "Floors": "min min-distance eps mask errors suite queries",
    "Against a baseline": "baseline max-drop max-shrink alpha strict",
    "Flagged records": "accept",
}


@click.command(
    "check",
    cls=Command,
    options="muonbench.gate.thresholds:Thresholds",
    example="check new.json --baseline old.json --min union=35",
    groups=GATE_GROUPS | {"Output": "junit summary"},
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
    from muonbench import outputs
    from muonbench.formats.documents import validate
    from muonbench.gate import verdicts
    from muonbench.gate.check import run_gate
    from muonbench.gate.thresholds import Thresholds

    def publish(verdict: verdicts.Verdict, summary: Path | None) -> None:
        if junit:
            outputs.write(junit, verdicts.as_junit(verdict), verdicts.JUNIT_FILE)
        if summary:
            outputs.append(summary, verdicts.as_markdown(verdict) + "\n")

    # However this command ends, the JUnit file of an earlier pass must not outlive it.
    publish(verdicts.Verdict.of_refusal(result.name, "it did not finish"), summary=None)
    if summary and summary.is_file():
        verdicts.SUMMARY_FILE.require_replaceable(summary)
    try:
        verdict = run_gate(result, validate(Thresholds, options, "options"))
    except MuonbenchError as error:
        publish(verdicts.Verdict.of_refusal(result.name, str(error)), summary)
        raise
    click.echo(verdicts.as_text(verdict))
    publish(verdict, summary)
    if verdict.failures:
        raise click.exceptions.Exit(1)
