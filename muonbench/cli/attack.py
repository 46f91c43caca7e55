import json
import logging
from pathlib import Path
from typing import Any

import click

from muonbench.cli import options as shared
from muonbench.cli.options import COUNT, PATH
from muonbench.errors import MuonbenchError

log = logging.getLogger(__name__)


@click.command("attack")
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@click.option("--suite", metavar="fast|apgd|autoattack|full", help="[default: fast, unless --attack is given]")
@click.option(
    "--attack", "attacks", multiple=True, metavar="NAME[:KEY=VALUE,...]", help="See `muonbench list attacks`."
)
@click.option("--surrogate", "surrogates", multiple=True, type=PATH, metavar="MODEL", help="Transfer from this model.")
@shared.dataset
@shared.data_dir
@click.option("--samples", type=COUNT, help="The first N test images.  [default: all]")
@click.option("--norms", help="Some of linf,l2,l1.  [default: all that have a radius]")
@click.option("--eps", multiple=True, metavar="NORM=RADIUS[,RADIUS...]", help="Several radii give a curve.")
@click.option("--batch-size", type=COUNT, help="[default: from the image size and the device]")
@click.option("--seed", type=int, default=0)
@click.option("--out", type=PATH, metavar="RESULT.json|FOLDER", help="[default: results]")
@click.option("--json", "as_json", is_flag=True, help="Print each record on stdout, one a line.")
@click.option("--save-adversarial", is_flag=True, help="Keep the counterexamples beside the record.")
@click.option("--overwrite", is_flag=True, help="Replace a record of other weights or settings at --out.")
@shared.trust_code
@shared.runtime
def command(models: tuple[Path, ...], out: Path | None, as_json: bool, **options: Any) -> None:
    """Measure the robust accuracy of models, or resume doing so.

    A run stands for its best and its last model.
    """
    from muonbench.evaluation.job import Job
    from muonbench.reporting.details import accuracy_table, stage_table
    from muonbench.reporting.formats.markdown import grid, section

    runtime = shared.take_runtime(options)
    results = Job(runtime, **options).run(models, out)
    for path, record in results if shared.is_first_rank() else ():
        if as_json:
            click.echo(json.dumps(record.to_dict()))
        else:
            click.echo(f"{section(accuracy_table(record))}\n\n{grid(stage_table(record))}\n")
        for warning in record.warnings:
            log.warning("%s", warning)
        log.info("Record: %s", path)
    if incomplete := [str(path) for path, record in results if not record.complete]:
        raise MuonbenchError(f"some attacks failed, so these records are incomplete: {', '.join(incomplete)}")
