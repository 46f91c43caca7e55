"""The recipe `harden` on real, imbalanced data: three CIFAR-10 classes in shares of 10:2:1, saved as image files."""

from pathlib import Path

import click
import torch
from torchvision.transforms.functional import to_pil_image

from benchmarks.measure import TEST_DATA, show
from muonbench import evaluate, load_model, train
from muonbench.data.catalog import open_split
from muonbench.reporting.classes import balanced, by_class
from muonbench.runtime.device import keep_freed_memory

SHARES = {"airplane": (0, 10), "bird": (2, 2), "ship": (8, 1)}
"""By name: CIFAR-10's label, and the class's share."""
UNITS = {"train": 200, "test": 40}
THREAT = {"linf": "4/255"}


def write_images(home: Path) -> None:
    for split, unit in UNITS.items():
        images = open_split("cifar10", TEST_DATA / "data", split).images
        for name, (label, share) in SHARES.items():
            (folder := home / split / name).mkdir(parents=True, exist_ok=True)
            ids = (images.labels == label).nonzero()[: share * unit, 0]
            for number, image in zip(ids.tolist(), images.take(ids), strict=True):
                to_pil_image(image).save(folder / f"{number}.png")


@click.command(help=__doc__)
@click.argument("work", type=Path)
@click.option("--init", default="timm:resnet18.a1_in1k", show_default=True)
@click.option("--image-size", default=32, show_default=True)
@click.option("--epochs", default=4, show_default=True)
def main(work: Path, init: str, image_size: int, epochs: int) -> None:
    keep_freed_memory()
    write_images(photos := work / "photos")
    options = {"init": init, "dataset": photos, "image_size": image_size, "eps": THREAT, "epochs": epochs, "workers": 0}
    rows = []
    for name, norms in {"Fine-tuned normally": "none", "Hardened": "linf"}.items():
        run = train("harden", out=work / norms, norms=norms, **options)
        images = open_split(str(photos), None, "test", load_model(run.best).manifest.preprocessing).images
        record = evaluate(run.best, images.take(torch.arange(len(images))), images.labels, THREAT).record
        shares = [record.clean_accuracy, balanced(record, record.metrics["clean"]), record.score.share]
        shares += [balanced(record, record.score), *(each.share for each in by_class(record, record.score).values())]
        rows.append([name, *(f"{100 * share:.1f}" for share in shares)])
    show(["Model", "Clean", "Clean, balanced", "Robust", "Robust, balanced", *SHARES], rows)


if __name__ == "__main__":
    main()
