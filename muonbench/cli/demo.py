import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH

log = logging.getLogger(__name__)

SHORTENED: dict[str, Any] = {"norms": "linf", "epochs": 3, "train_samples": 2560, "val_samples": 48}
RUNS: dict[str, dict[str, Any]] = {
    "muon": {"optimizer": "muon"},
    "sgd": {"optimizer": "sgd"},
    "adamw": {"optimizer": "adamw"},
    "normal-training": {"optimizer": "muon", "norms": "none"},
}


@click.command("demo", cls=Command, example="demo")
@click.option(
    "--out",
    type=PATH,
    default="muonbench-demo",
    show_default=True,
    help="The folder to write.",
)
@shared.device
def command(out: Path, **options: Any) -> None:
    """Train, attack and rank four small models, offline, in under two minutes."""
    from muonbench.evaluation.job import attack_all
    from muonbench.evaluation.options import AttackOptions
    from muonbench.evaluation.request import Request
    from muonbench.outputs import FileKind, write
    from muonbench.reporting.formats import html
    from muonbench.reporting.report import Report
    from muonbench.reporting.sources import collect
    from muonbench.reporting.terminal import print_table
    from muonbench.training.run import train

    report_file = FileKind("an earlier report", html.SIGNATURE)
    report_file.require_replaceable(out / "report.html")
    # Compiling these small models would take longer than training them.
    runtime = shared.take_runtime(options | {"compile": False})
    shared_options = runtime.keywords() | SHORTENED
    models = [train("demo", out=out / name, **shared_options | settings).best for name, settings in RUNS.items()]
    log.info("Attacking the four models.")
    attack_all(
        Request(AttackOptions(samples=200, norms="linf,l2", save_adversarial=True), runtime), models, out / "results"
    )
    sources = collect([out / "results"])
    columns = ["Rank", "Method", "Clean", "L∞", "L2", "Union", "Union 95%", "Paired test"]
    (table,) = Report(sources, ["leaderboard"], columns=columns).tables
    print_table(replace(table, notes=table.notes[:2]))
    write(out / "report.html", html.render(Report(sources)), report_file)
    log.info("Curves and counterexamples: %s", out / "report.html")
