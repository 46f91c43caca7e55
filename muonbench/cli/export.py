from pathlib import Path

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import printable


@click.command("export", cls=Command, example="export checkpoints/reference --out reference.onnx")
@click.argument("model", type=PATH)
@click.option("--out", required=True, type=PATH, metavar="FILE.pt2|FILE.onnx", help="ONNX needs the extra `onnx`.")
@shared.trust_code
def command(model: Path, out: Path, trust_code: bool) -> None:
    """Write a model as one file that runs without muonbench.

    The file takes any batch of images in [0,1]. A run stands for its best model.
    """
    from muonbench.importing.exporting import export

    beside, difference = export(model, out, trust_code)
    click.echo(printable(f"Exported {out}. Reopened, it gives the model's logits to within {difference:.1e}."))
    click.echo(printable(f"It carries its description. Its resize, crop and class names are also in {beside}."))
