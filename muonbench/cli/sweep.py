import logging
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import printable

if TYPE_CHECKING:
    from muonbench.reporting.report import Report
    from muonbench.study.tasks import Task

log = logging.getLogger(__name__)


def _preview(tasks: list["Task"]) -> None:
    from muonbench.reporting.table import duration

    left = [task for task in tasks if not task.done()]
    total = 0.0
    for task in left:
        seconds = task.seconds() if task.seconds else 0.0
        total += seconds
        click.echo(printable(task.name) + (f": about {duration(seconds)}" if seconds else ""))
    click.echo(
        f"{len(left)} of {len(tasks)} tasks to do. Their training would take one worker about {duration(total)}."
    )


def _print_report(report: "Report") -> None:
    """In a pipe, as `muonbench report` writes it."""
    from muonbench.reporting.formats import markdown
    from muonbench.reporting.terminal import print_table

    if not sys.stdout.isatty():
        return click.echo(markdown.render(report), nl=False)
    for table in report.tables:
        print_table(table)
        click.echo()


@click.command("sweep", cls=Command, example="sweep study.toml --dry-run")
@click.argument("study", type=PATH, metavar="STUDY.toml")
@click.option("--out", type=PATH, help="The folder of the records.  [default: results/STUDY]")
@click.option("--runs", type=PATH, help="The folder of the runs.  [default: checkpoints/STUDY]")
@shared.data_dir
@click.option("--dry-run", is_flag=True, help="List the tasks that are left, with an estimate of their time.")
@click.option("--attack/--no-attack", default=True, help="With --no-attack, stop after training.")
@click.option(
    "--time-limit", type=click.FloatRange(min=0), metavar="SECONDS", help="After so long, save and exit with 143."
)
@shared.trust_code
@shared.workers
@shared.runtime
def command(
    study: Path,
    out: Path | None,
    runs: Path | None,
    dry_run: bool,
    attack: bool,
    time_limit: float | None,
    **options: Any,
) -> None:
    """Tune, train, attack and report a whole study, or resume it.

    Any number of these commands may run at once on a shared file system; each takes whole runs.
    """
    timer = threading.Timer(time_limit or 0, signal.raise_signal, (signal.SIGTERM,))
    if time_limit is not None:
        timer.start()
        click.get_current_context().call_on_close(timer.cancel)
    from muonbench.reporting.report import Report
    from muonbench.reporting.sources import collect
    from muonbench.runtime import ranks
    from muonbench.store import CHECKPOINTS, RESULTS
    from muonbench.study.sweep import Sweep
    from muonbench.study.tasks import work_through

    runtime = shared.take_runtime(options)
    sweep = Sweep(study, out or RESULTS / study.stem, runs or CHECKPOINTS / study.stem, runtime, **options)
    with ranks.alone():
        sweep.check_out_folder()
        tasks = sweep.tasks(attack)
        if attack and not all(task.done() for task in tasks):
            sweep.check_test_images()
        if dry_run:
            return _preview(tasks)
        known = sweep.warnings()  # A new one is printed as soon as its trials end.
        work_through(tasks)
    if shared.is_first_rank():
        for warning in known:
            log.warning("%s", warning)
        if attack and sweep.study.attack:
            _print_report(Report(collect([sweep.out])))
    if attack:
        sweep.require_complete()
