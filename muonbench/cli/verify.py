from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH


@click.command(
    "verify", cls=Command, options="muonbench.audit.options:VerifyOptions", example="verify record.json --model MODEL"
)
@click.argument("record", type=PATH, metavar="RECORD")
@shared.runtime
def command(record: Path, **options: Any) -> None:
    """Fail if a record says that its model is more robust than it is.

    It replays the saved counterexamples, and attacks a random sample of the claimed survivors again.
    """
    from muonbench.audit.options import VerifyOptions
    from muonbench.audit.verify import verify
    from muonbench.formats.documents import validate
    from muonbench.gate.verdicts import as_text

    runtime = shared.take_runtime(options)
    verdict = verify(record, validate(VerifyOptions, options, "options"), runtime)
    click.echo(as_text(verdict))
    if verdict.failures:
        raise click.exceptions.Exit(1)
