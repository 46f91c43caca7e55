import logging
import re
from pathlib import Path
from typing import Any

import click

from muonbench.cli import options as shared
from muonbench.cli.options import COUNT, PATH

log = logging.getLogger(__name__)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--mean 0.5 0.5 0.5` is `--mean 0.5,0.5,0.5`."""
        joined: list[str] = []
        for word in args:
            if len(joined) > 1 and joined[-2] in ("--mean", "--std") and re.fullmatch(r"-?[\d.]+,?", word):
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _numbers(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[float]:
    return [click.FLOAT.convert(word, option, ctx) for text in texts for word in re.findall(r"[^\s,()\[\]]+", text)]


@click.command("import", cls=_Command)
@click.argument("source")
@click.option("--out", required=True, type=PATH, metavar="MODEL")
@click.option("--weights", type=PATH, metavar="FILE", help="A .safetensors or PyTorch file.")
@shared.dataset
@shared.data_dir
@click.option("--mean", multiple=True, callback=_numbers, metavar="R,G,B", help="Subtracted from pixels in [0,1].")
@click.option("--std", multiple=True, callback=_numbers, metavar="R,G,B", help="Divides them after that.")
@click.option("--image-size", type=COUNT, help="[default: the library's or the data's]")
@click.option("--channels", type=COUNT, help="1 reads an image folder as grey.")
@click.option("--classes", type=click.IntRange(2, 10**6), help="[default: the data set's]")
@shared.arch_opt
@click.option("--eps", multiple=True, metavar="NORM=RADIUS", help="The radii that `attack` will default to.")
@click.option("--samples", type=COUNT, help="Images for the clean accuracy.  [default: up to 10000]")
@click.option("--threat", default="Linf", show_default=True, help="RobustBench's threat model.")
@click.option("--model-dir", type=PATH, default="models", show_default=True, help="RobustBench's checkpoint folder.")
@click.option("--extra-data", is_flag=True, help="Mark the model as trained with extra data.")
@shared.trust_code
@shared.device
def command(out: Path, arch_opt: tuple[str, ...], **options: Any) -> None:
    """Turn anyone's model into a model folder.

    SOURCE is an architecture from `muonbench list archs` with --weights, timm:NAME, torchvision:NAME,
    robustbench:NAME, or file.py:function.
    """
    from muonbench.evaluation.importer import Import
    from muonbench.specs.documents import parse_pairs

    runtime = shared.take_runtime(options)
    manifest, samples, warnings = Import(runtime=runtime, arch_opt=parse_pairs(arch_opt), **options).run(out)
    spec = manifest.preprocessing
    click.echo(f"{out}: {manifest.classes} classes, images of shape {spec.shape}, mean {spec.mean}, std {spec.std}")
    if (accuracy := manifest.clean_accuracy) is None:
        click.echo("Clean accuracy was not measured: give --dataset and --data-dir for it.")
    else:
        click.echo(f"Clean accuracy: {100 * accuracy:.2f}% ({round(accuracy * samples)} of {samples})")
    for warning in warnings:
        log.warning("%s", warning)
