from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.check import GATE_GROUPS
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import printable


@click.command(
    "show",
    cls=Command,
    options="muonbench.audit.options:ShowOptions",
    example="show new.json --baseline old.json --out page",
    groups=GATE_GROUPS,
)
@click.argument("record", type=PATH, metavar="RECORD")
@click.option("--out", required=True, type=PATH, metavar="DIR", help="The folder for index.html and the PNG files.")
@shared.runtime
def command(record: Path, out: Path, **options: Any) -> None:
    """Write the page about one model: its verdict, its figures, and the images that broke."""
    from muonbench.audit.options import ShowOptions
    from muonbench.audit.show import show
    from muonbench.formats.documents import validate

    runtime = shared.take_runtime(options)
    page, cards, total = show(record, out, validate(ShowOptions, options, "options"), runtime)
    found = [each for card in cards for each in card.breaks if each.predicted]
    click.echo(printable(f"Page: {page}"))
    click.echo(f"It shows {len(cards)} of the {total} images that broke." if total else "No image broke.")
    if found:
        files = sum(bool(each.file) for each in found)
        click.echo(f"{files} of their {len(found)} counterexamples still fool the model as 8-bit files.")
