"""The strength and the cost of `fast`: one table for each part that is named, or for all."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import click
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import reference_models
from benchmarks import strength as strength_table
from benchmarks import threats as threat_table
from benchmarks.measure import TEST_DATA, show_as_it_comes, side_by_side
from benchmarks.threat_times import large_times, small_times
from muonbench import Record, evaluate, load_dataset, load_model
from muonbench.data.npz import read_npz
from muonbench.runtime.device import keep_freed_memory

Rows = Iterator[list[object]]
RESNET18 = "timm:resnet18.a1_in1k"
PRETRAINED = [
    (RESNET18, "1/2550", 16),
    ("hf:microsoft/resnet-50", "1/2550", 6),
    ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "1/2550", 6),
]
"""The source, a radius in L∞ at which about half of the images survive, and the number of images."""
MARABOU_IMAGES = [1500, 2007, 2170, 2467, 4935, 5047, 7129, 7234, 9108]
"""Of CIFAR-10's test set. Zhang et al. (ICML 2022) broke these by branch and bound, and by no gradient attack."""


def passes(record: Record) -> int:
    return record.cost.forwards + record.cost.backwards


def robust(record: Record) -> int:
    return record.score.mask.bit_count()


def imagenet(source: str, count: int, **options: Any) -> tuple[nn.Module, Tensor, Tensor]:
    model = load_model(source, **options)
    x, y = load_dataset(str(TEST_DATA / "data" / "imagenet-sample"), model=model)
    return model, x[:count], y[:count]


def strength(seeds: int) -> Rows:
    """`fast` against the best known attack"""
    return strength_table.rows(strength_table.CASES, seeds, "fp32")


def threats(seeds: int) -> Rows:
    """Threats that are no balls; each pair is the rival / ours"""
    return threat_table.rows(["cifar10_resnet4b"], threat_table.CASES)


def company(seeds: int) -> Rows:
    """Robust images of 200 on fashion_mmr at L2 1.15, by the company that they are attacked in"""
    model = reference_models.load("fashion_mmr")
    x, y = reference_models.images("fashion_mmr", 200)

    def survivors(ids: Tensor, seed: int) -> Tensor:
        return ids[evaluate(model, x[ids], y[ids], {"l2": 1.15}, seed=seed, precision="fp32").robust["l2"]]

    yield ["Seed", "Together", "In tenths", "The survivors again", "Those, each alone"]
    for seed in range(seeds):
        together = survivors(torch.arange(200), seed)
        tenths = sum(len(survivors(ids, seed)) for ids in torch.arange(200).chunk(10))
        alone = sum(len(survivors(image, seed)) for image in together[:, None])
        yield [seed, len(together), tenths, len(survivors(together, seed)), alone]


def solver(seeds: int) -> Rows:
    """Images that only a solver had broken"""
    hard = read_npz(TEST_DATA / "data" / "mnist-hard-20.npz", "test").images
    x, y = reference_models.images("cifar10_marabou", 10_000)
    cases = [
        ("mnist_madry_tiny", "0.3", hard.take(torch.arange(len(hard))), hard.labels),
        ("cifar10_marabou", "2/255", x[MARABOU_IMAGES], y[MARABOU_IMAGES]),
    ]
    yield ["Model", "L∞", "Images", "Broken, by seed"]
    for name, radius, x, y in cases:
        model = reference_models.load(name)
        records = [evaluate(model, x, y, {"linf": radius}, seed=seed, precision="fp32").record for seed in range(seeds)]
        yield [f"`{name}`", radius, len(y), ", ".join(str(len(y) - robust(record)) for record in records)]


def pretrained(seeds: int) -> Rows:
    """Pretrained models at 224 pixels: robust images (passes)"""
    yield ["Model", "L∞", "Images", "Correct", "`fast` in fp32", "`fast` in bf16", "`apgd`"]
    for source, radius, count in PRETRAINED:
        attack = partial(evaluate, *imagenet(source, count), {"linf": radius})
        records = [attack(precision="fp32").record, attack(precision="bf16").record, attack(suite="apgd").record]
        cells = [f"{robust(record)} ({passes(record):,})" for record in records]
        yield [f"`{source}`", radius, count, records[0].correct.bit_count(), *cells]


def curve(seeds: int) -> Rows:
    """A curve on a normally trained ResNet-18 at 64 pixels"""
    model, x, _ = imagenet(RESNET18, 16, image_size=64)
    y = model(x).argmax(1)
    yield ["Norm", "Median distance", "Passes an image"]
    for norm in ("linf", "l2"):
        result = evaluate(model, x, y, {norm: None}, curve=True, precision="fp32")
        yield [norm, f"{result.distance[norm].median():.4g}", passes(result.record) // len(x)]


def _attack_large_images() -> tuple[float, int]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 32 * 32, 10)).eval()
    x = torch.randint(256, (260, 3, 512, 512), dtype=torch.uint8)
    with torch.no_grad():
        y = torch.tensor([int(model(image[None] / 255).argmax()) for image in x])
    batches = DataLoader(range(len(x)), 10, collate_fn=lambda ids: (x[ids] / 255, y[ids]))
    start = time.perf_counter()
    record = evaluate(model, batches, threats={"linf": 0.0002}).record
    return time.perf_counter() - start, robust(record)


def memory(seeds: int) -> Rows:
    """260 images of 512 pixels on a tiny model"""
    (timing,) = side_by_side({"fast": _attack_large_images}, repeats=1).values()
    yield ["Robust", "Peak MB"]
    yield [timing.result, f"{timing.megabytes:,.0f}"]


_ALL = (strength, threats, company, solver, pretrained, curve, small_times, large_times, memory)
PARTS = {part.__name__.replace("_", "-"): part for part in _ALL}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--seeds", default=3, show_default=True, help="For strength, company and solver.")
def main(parts: tuple[str, ...], seeds: int) -> None:
    keep_freed_memory()
    logging.disable(logging.WARNING)
    for name in parts or PARTS:
        print(PARTS[name].__doc__, end="\n\n")
        show_as_it_comes(PARTS[name](seeds))


if __name__ == "__main__":
    main()
