import logging
import math
from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import MuonbenchError, inert_json, printable

log = logging.getLogger(__name__)


@click.command("attack", cls=Command, options="muonbench.evaluation.options:AttackOptions")
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@click.option("--out", type=PATH, metavar="RESULT.json|FOLDER", help="[default: results]")
@click.option("--json", "as_json", is_flag=True, help="Print each record on stdout, one a line.")
@click.option("--dry-run", is_flag=True, help="Estimate the passes and the time; attack nothing.")
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Then finish the block that is under way, and exit with 143. The same command goes on.",
)
@shared.runtime
def command(
    models: tuple[Path, ...], out: Path | None, as_json: bool, dry_run: bool, time_limit: float | None, **options: Any
) -> None:
    """Measure the robust accuracy of models, or resume doing so.

    A run stands for its best and its last model, or for its best alone if --out is a file.
    """
    from muonbench.evaluation.blocks import TimeLimit
    from muonbench.evaluation.estimate import estimate
    from muonbench.evaluation.job import attack_all, chosen_folders
    from muonbench.evaluation.options import AttackOptions
    from muonbench.evaluation.request import Request
    from muonbench.formats.documents import validate
    from muonbench.reporting.details import accuracy_table, stage_table
    from muonbench.reporting.formats.markdown import grid, section

    runtime = shared.take_runtime(options)
    request = Request(
        validate(AttackOptions, options, "options"), runtime, TimeLimit(math.inf if time_limit is None else time_limit)
    )
    if dry_run:
        return click.echo("\n".join(map(printable, estimate(request, chosen_folders(models, out)))))
    results = attack_all(request, models, out)
    for path, record in results if shared.is_first_rank() else ():
        if as_json:
            click.echo(inert_json(record.to_dict()))
        else:
            click.echo(f"{section(accuracy_table(record))}\n\n{grid(stage_table(record))}\n")
        for warning in record.warnings:
            log.warning("%s", warning)
        log.info("Record: %s", path)
    if incomplete := [str(path) for path, record in results if not record.complete]:
        raise MuonbenchError(f"some attacks failed, so these records are incomplete: {', '.join(incomplete)}")
