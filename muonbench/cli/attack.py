import logging
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import MuonbenchError, inert_json, printable

if TYPE_CHECKING:
    from muonbench.evaluation.options import AttackOptions
    from muonbench.formats.record import Record

log = logging.getLogger(__name__)


def _next_command(path: Path, options: "AttackOptions") -> str:
    words = ["muonbench", "show", str(path), "--out", "page", *(["--trust-code"] if options.trust_code else [])]
    return shlex.join([*words, *(["--data-dir", str(options.data_dir)] if options.data_dir else [])])


def _print_notes(records: list["Record"]) -> None:
    """Each note is printed once. Those on how hard the search was need --verbose."""
    from muonbench.reporting.summary import model_name

    models_by_note: dict[str, list[str]] = {}
    for record in records:
        for note in record.notes:
            if log.isEnabledFor(logging.DEBUG) or note not in record.effort_notes:
                models_by_note.setdefault(note, []).append(model_name(record))
    for note, models in models_by_note.items():
        whose = "" if len(models) == len(records) else f" on {', '.join(models)}"
        click.echo(printable(f"Note{whose}: {note}"))


def _print_results(results: list[tuple[Path, "Record"]], as_json: bool, options: "AttackOptions") -> None:
    from muonbench.reporting.details import stage_table
    from muonbench.reporting.summary import accuracy_table, meaning, model_name
    from muonbench.reporting.terminal import print_table

    for _, record in results:
        if as_json:
            click.echo(inert_json(record.to_dict()))
            continue
        print_table(accuracy_table(record))
        if log.isEnabledFor(logging.DEBUG):
            print_table(stage_table(record))
    if log.isEnabledFor(logging.INFO) and not as_json:
        click.echo(meaning(results[0][1]))
        _print_notes([record for _, record in results])
    for _, record in results:
        for warning in record.warnings:
            log.warning("%s%s", f"{model_name(record)}: " if len(results) > 1 else "", warning)
    for path, _ in results:
        log.info("Record: %s", path)
    log.info("Next: %s", _next_command(results[0][0], options))


@click.command(
    "attack",
    cls=Command,
    options="muonbench.evaluation.options:AttackOptions",
    example="attack checkpoints/reference --samples 200\nattack MODEL --norms l2 --curve --certify",
    groups={
        "Images": "samples dataset data-dir columns",
        "Threats": "norms eps threat mask errors curve certify",
        "Attacks": "suite attack surrogate queries seed",
        "Defences": "eot reject-class gradients-from",
        "Output": "out json save-adversarial overwrite dry-run time-limit",
    },
)
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@click.option("--out", type=PATH, metavar="RESULT.json|FOLDER", help="The record, or its folder.  [default: results]")
@click.option("--json", "as_json", is_flag=True, help="Print each record on stdout, one a line.")
@click.option("--dry-run", is_flag=True, help="Estimate the passes and the time; attack nothing.")
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="After so long, finish the block that is under way, and exit with 143. The same command goes on.",
)
@shared.runtime
def command(
    models: tuple[Path, ...], out: Path | None, as_json: bool, dry_run: bool, time_limit: float | None, **options: Any
) -> None:
    """Measure the robust accuracy of models, or resume doing so.

    MODEL is a model folder, a run, an ONNX file or a FILE.py:FUNCTION.
    A run stands for its best and its last model, or for its best alone if --out is a file.
    """
    from muonbench.evaluation.blocks import TimeLimit
    from muonbench.evaluation.estimate import estimate
    from muonbench.evaluation.job import attack_all, chosen_folders
    from muonbench.evaluation.options import AttackOptions
    from muonbench.evaluation.request import Request
    from muonbench.formats.documents import validate

    runtime = shared.take_runtime(options)
    request = Request(
        validate(AttackOptions, options, "options"), runtime, TimeLimit(math.inf if time_limit is None else time_limit)
    )
    if dry_run:
        return click.echo("\n".join(map(printable, estimate(request, chosen_folders(models, out)))))
    results = attack_all(request, models, out)
    if shared.is_first_rank():
        _print_results(results, as_json, request.options)
    if incomplete := [str(path) for path, record in results if not record.complete]:
        raise MuonbenchError(f"some attacks could not finish, so these records are incomplete: {', '.join(incomplete)}")
