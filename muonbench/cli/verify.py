from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH


@click.command("verify", cls=Command, options="muonbench.specs.reopening:VerifyOptions")
@click.argument("record", type=PATH, metavar="RECORD")
@shared.runtime
def command(record: Path, **options: Any) -> None:
    """Fail if a record says that its model is more robust than it is.

    It replays the saved counterexamples, and attacks a random sample of the claimed survivors again.
    """
    from muonbench.evaluation.verification import verify
    from muonbench.reporting.verdicts import as_text
    from muonbench.specs.documents import validate
    from muonbench.specs.reopening import VerifyOptions

    runtime = shared.take_runtime(options)
    verdict = verify(record, validate(VerifyOptions, options, "options"), runtime)
    click.echo(as_text(verdict))
    if verdict.failures:
        raise click.exceptions.Exit(1)
