from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import PATH
from muonbench.errors import printable


@click.command(
    "train",
    cls=Command,
    options="muonbench.formats.recipe:RecipeOptions",
    example="train --recipe cifar10-quick\ntrain --recipe harden --init timm:resnet18.a1_in1k --dataset photos",
    groups={
        "Start from": "recipe init arch arch-opt seed",
        "Fine-tuning": "anchor smooth-stem fit-head batch-norm-lr",
        "Images": "dataset data-dir columns image-size train-samples balance extra-data extra-share",
        "Augmentation": "augment flip crop-padding crop-area",
        "Optimizer": "optimizer lr opt schedule warmup epochs batch-size accumulate clip-norm decay-vectors ema",
        "Threat": "norms eps mask strength radius-warmup",
        "Training attack": "adversary adversary-opt attack-steps apgd-epochs norm-choice",
        "Loss": "objective objective-opt label-smoothing trades logit-pairing awp gradient-projection",
        "Validation": "select val-norms val-samples val-steps patience diagnostics-every",
        "Output": "out dry-run checkpoint-seconds tensorboard compare",
    },
)
@click.option(
    "--recipe", metavar="NAME|FILE.toml", help="Defaults for the other options; see `muonbench list recipes`."
)
@shared.data_dir
@click.option("--out", type=PATH, metavar="RUN", help="The run's folder.  [default: a new folder under checkpoints]")
@click.option("--checkpoint-seconds", type=click.FloatRange(min=0), default=600, help="Save the state this often.")
@click.option("--dry-run", is_flag=True, help="Print the recipe, the parameter split and a time; train nothing.")
@click.option("--tensorboard", is_flag=True, help="Also write the metrics to RUN/tensorboard.")
@click.option(
    "--compare/--no-compare", default=True, help="After --init, measure the model before and after.  [default: on]"
)
@shared.trust_code
@shared.workers
@shared.runtime
def command(**options: Any) -> None:
    """Train a model adversarially, or resume its run."""
    from muonbench.training.run import train

    runtime = shared.take_runtime(options)
    run = train(**runtime.keywords(), **options)
    if not options["dry_run"] and shared.is_first_rank():
        click.echo(printable(str(run.path)))
