from typing import Any

import click

from muonbench.cli import options as shared
from muonbench.cli.options import PATH


@click.command("train")
@click.option(
    "--recipe", metavar="NAME|FILE.toml", help="Defaults for the other options; see `muonbench list recipes`."
)
@shared.dataset
@shared.data_dir
@click.option("--arch", help="See `muonbench list archs`.")
@shared.arch_opt
@click.option("--image-size", type=int, help="The side that an image folder is cropped to.")
@click.option("--optimizer", help="See `muonbench list optimizers`.")
@click.option("--opt", multiple=True, metavar="KEY=VALUE", help="An option of the optimizer.")
@click.option("--lr", type=float, help="[default: the optimizer's]")
@click.option("--schedule", help="cosine, piecewise, linear or constant.  [default: cosine]")
@click.option("--warmup", type=float, help="The share of the steps over which the rate rises.  [default: 0.05]")
@click.option("--epochs", type=int, help="[default: 30]")
@click.option("--batch-size", type=int, help="Over all ranks and accumulation steps.  [default: 128]")
@click.option("--accumulate", type=int, help="Take each batch in this many parts.")
@click.option("--norms", help="Some of linf,l2,l1, or none for normal training.  [default: linf,l1]")
@click.option("--eps", multiple=True, metavar="NORM=RADIUS", help="[default: the data set's]")
@click.option("--attack-steps", metavar="N|NORM=N,...", help="APGD steps.  [default: 10; on ImageNet 5, 10, 15]")
@click.option("--norm-choice", help="error (E-AT), uniform, or max for the worst of all norms.  [default: error]")
@click.option("--logit-pairing", type=float, help="Weight of the pairing between norms, under max.")
@click.option("--trades", type=float, help="TRADES's beta, such as 6.")
@click.option("--label-smoothing", type=float)
@click.option("--awp", type=float, help="Adversarial weight perturbation's gamma, such as 0.005.")
@click.option("--ema", type=float, help="Decay of the weight average that is validated and saved, such as 0.999.")
@click.option("--augment/--no-augment", default=None)
@click.option("--train-samples", type=int, help="Train on this many images.")
@click.option("--val-samples", type=int, help="Held out of the training set.  [default: a tenth, at most 1000]")
@click.option("--val-steps", type=int, help="APGD steps in validation.  [default: 10]")
@click.option("--select", help="The validation metric that picks best/.  [default: union]")
@click.option("--patience", type=int, help="Stop after this many epochs without a new best.")
@click.option("--diagnostics-every", type=int, help="Epochs between spectra; 0 for none.  [default: 1]")
@click.option("--init", type=PATH, metavar="MODEL", help="Fine-tune this model.")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--out", type=PATH, metavar="RUN", help="[default: a new folder under checkpoints]")
@click.option("--checkpoint-seconds", type=click.FloatRange(min=0), default=600, help="Save the state this often.")
@click.option("--dry-run", is_flag=True, help="Print the recipe, the parameter split and a time; train nothing.")
@shared.workers
@shared.runtime
def command(**options: Any) -> None:
    """Train a model adversarially, or resume its run."""
    from muonbench.training.run import train

    runtime = shared.take_runtime(options)
    run = train(**vars(runtime), **options)
    if not options["dry_run"] and shared.is_first_rank():
        click.echo(run.path)
