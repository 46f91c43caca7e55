import json
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.errors import printable


@click.command("doctor", cls=Command, example="doctor --device cuda")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@shared.runtime
def command(as_json: bool, **options: Any) -> None:
    """Check training and attacks on this device, and print a report to paste into a bug.

    The compiled path is checked on a CPU too, unless --no-compile is given.
    """
    from tabulate import tabulate

    from muonbench.doctor import examine

    also_compiled = options["compile"] is None
    runtime = shared.take_runtime(options)
    findings = list(examine(runtime, also_compiled))
    passed = all(finding.status != "failed" for finding in findings)
    if as_json:
        checks = [vars(finding) | {"status": finding.status} for finding in findings]
        click.echo(json.dumps({"environment": runtime.describe(), "checks": checks, "passed": passed}))
    else:
        rows = [[each.work, each.norm, each.path, each.status, each.images_per_second] for each in findings]
        problems = dict.fromkeys(
            printable(f"{each.path} {each.work}: {each.problem}") for each in findings if each.problem
        )
        click.echo(", ".join(f"{name} {value}" for name, value in runtime.describe().items()) + "\n")
        click.echo(tabulate(rows, ["Work", "Norm", "Path", "Result", "Images a second"], "pipe", floatfmt=".0f"))
        click.echo("\n".join(["", *problems, "All checks passed." if passed else "Some checks failed."]))
    if not passed:
        raise click.exceptions.Exit(1)
