import logging
import re
from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import printable

log = logging.getLogger(__name__)


class _Command(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--mean 0.5 0.5 0.5` is `--mean 0.5,0.5,0.5`."""
        joined: list[str] = []
        for word in args:
            if len(joined) > 1 and joined[-2] in ("--mean", "--std") and re.fullmatch(r"-?[\d./]+,?", word):
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


@click.command(
    "import",
    cls=_Command,
    options="muonbench.importing.options:ImportOptions",
    example="import timm:resnet18.a1_in1k --out models/resnet18",
)
@click.argument("source")
@click.option("--out", required=True, type=PATH, metavar="MODEL", help="The model folder to write.")
@shared.device
def command(source: str, out: Path, **options: Any) -> None:
    """Turn anyone's model into a model folder.

    SOURCE is an architecture from `muonbench list archs` with --weights, timm:NAME, torchvision:NAME,
    robustbench:NAME, hf:NAME, a Hugging Face or timm folder, an ONNX, torch.export or TorchScript file, or
    FILE.py:FUNCTION.
    """
    from muonbench.formats.documents import validate
    from muonbench.importing.importer import Import
    from muonbench.importing.options import ImportOptions
    from muonbench.importing.summary import summary

    runtime = shared.take_runtime(options)
    work = Import(source, validate(ImportOptions, options, "options"), runtime)
    _, manifest, files, samples = work.run(out)
    work.findings.adopt(work.about_data)
    if files:
        work.findings.note(f"Copied into the model's folder, and so published with it: {', '.join(files)}.")
    for line in filter(None, (*summary(out, manifest, work.origins), work.account, *work.findings.notes)):
        click.echo(printable(line))
    if samples and (accuracy := manifest.clean_accuracy) is not None:
        click.echo(f"Clean accuracy: {100 * accuracy:.2f}% ({round(accuracy * samples)} of {samples})")
    else:
        click.echo("Clean accuracy was not measured: give --dataset and --data-dir for it.")
    for warning in work.findings.warnings:
        log.warning("%s", warning)
