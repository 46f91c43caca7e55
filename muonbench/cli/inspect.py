from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from muonbench.cli import flags as shared
from muonbench.cli.declared import Command
from muonbench.cli.flags import COUNT, PATH
from muonbench.errors import inert_json


def _paragraphs(found: dict[str, Any]) -> Iterator[str]:
    from tabulate import tabulate

    from muonbench.errors import printable
    from muonbench.formats.threat import label

    layers = found["layers"]
    columns = {"role": "Role", "spectral_norm": "Spectral norm", "condition": "Condition", "stable_rank": "Stable rank"}
    if any(layer["ceiling"] for layer in layers.values()):
        columns["ceiling"] = "Ceiling (Theorem 2.1)"
    rows = [[name, "×".join(map(str, each["shape"])), *(each[key] for key in columns)] for name, each in layers.items()]
    yield printable(" ".join(filter(None, ("Model", found["name"], found["checkpoint"]))))
    yield tabulate(rows, ["Layer", "Shape", *columns.values()], floatfmt=".4g")
    bound = found["lipschitz_bound"]
    yield "Lipschitz bound in L2 (Theorem 2.2): " + (
        f"not available: {found['no_certificate']}" if bound is None else f"{bound:.4g}"
    )
    if "radii" not in found:
        yield "Radii need images: give --dataset or --data-dir."
        return
    keys = ("estimate", "certified", "certified_accuracy")
    rows = [[label(norm), *(each.get(key) for key in keys)] for norm, each in found["radii"].items()]
    heads = ["Norm", "First-order estimate", "Certified radius", "Certified accuracy"]
    yield tabulate(rows, heads, floatfmt=("", ".3g", ".3g", ".1%"), missingval="–")
    yield f"Radii are medians over the correct ones of {found['samples']} test images. The estimate proves nothing."


@click.command("inspect", cls=Command, example="inspect checkpoints/reference")
@click.argument("model", type=PATH)
@shared.dataset
@shared.data_dir
@click.option("--samples", type=COUNT, default=256, show_default=True, help="The number of images to measure on.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@shared.trust_code
def command(model: Path, as_json: bool, **options: Any) -> None:
    """Print a model's spectra, radius estimate and Lipschitz certificate."""
    from muonbench.diagnostics.inspection import inspect_model

    found = inspect_model(model, **options)
    click.echo(inert_json(found) if as_json else "\n\n".join(_paragraphs(found)))
