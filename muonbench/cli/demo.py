import logging
from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH

log = logging.getLogger(__name__)

RUNS: dict[str, dict[str, Any]] = {
    "muon": {"optimizer": "muon"},
    "sgd": {"optimizer": "sgd"},
    "adamw": {"optimizer": "adamw"},
    "normal-training": {"optimizer": "muon", "norms": "none"},
}


@click.command("demo", cls=Command)
@click.option("--out", type=PATH, default="muonbench-demo", show_default=True)
@shared.device
def command(out: Path, **options: Any) -> None:
    """Train, attack and rank four small models, offline, in minutes."""
    from muonbench.evaluation.job import attack_all
    from muonbench.evaluation.options import AttackOptions
    from muonbench.evaluation.request import Request
    from muonbench.reporting.formats import html, markdown
    from muonbench.reporting.report import Report
    from muonbench.reporting.sources import collect
    from muonbench.store import write_atomic
    from muonbench.training.run import train

    # Compiling these small models would take longer than training them.
    runtime = shared.take_runtime(options | {"compile": False})
    models = [train("demo", out=out / name, **runtime.keywords(), **settings).best for name, settings in RUNS.items()]
    attack_all(Request(AttackOptions(samples=500, save_adversarial=True), runtime), models, out / "results")
    sources = collect([out / "results"])
    click.echo(markdown.render(Report(sources, ["leaderboard"])), nl=False)
    write_atomic(out / "report.html", html.render(Report(sources)))
    log.info("Curves and counterexamples: %s", out / "report.html")
