"""The recipe `harden` beside a plain PGD loop that gets the same processor time, and whose rate is tuned.

Each task has five classes of a data set, as image files. The time is that of one thread, and counts all from the
loaded model to the last step. Finished runs and attacks are kept in WORK, and the same command goes on from them.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from benchmarks.measure import TEST_DATA, show
from muonbench import Adversary, evaluate
from muonbench.data.catalog import open_split
from muonbench.reporting.classes import by_class
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.runtime.frozen import weights_frozen
from muonbench.store import write_atomic
from muonbench.training.batches import epoch_batches
from muonbench.training.fitting import fit_initial
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan, make_plan
from muonbench.training.run import resolve_recipe


class Backbone(NamedTuple):
    source: str
    image_size: int
    epochs: int
    loop_batch_size: int
    loop_rate: float
    """Where the search for the plain loop's rate begins."""


BACKBONES = {
    "resnet18": Backbone("timm:resnet18.a1_in1k", 64, 2, 32, 8e-3),
    "dinov2-small": Backbone("hf:facebook/dinov2-small", 70, 1, 16, 1e-4),
}
RADII = {"cifar10": "4/255", "fashion-mini": "8/255"}
CLASSES = 5
TRAINING_IMAGES = 1920
VALIDATION_IMAGES = 400
TEST_IMAGES = 200
PGD_STEPS = 3
RATE_FACTOR = 2.5
MOST_RATES = 5


class Figures(NamedTuple):
    clean: float
    robust: float
    by_class: list[float]
    """The robust accuracy of each."""


def most_robust(trials: dict[float, Figures]) -> float:
    return max(trials, key=lambda rate: trials[rate].robust)


def write_images(dataset: str) -> None:
    for split, number in (("train", TRAINING_IMAGES + VALIDATION_IMAGES), ("test", TEST_IMAGES)):
        images = open_split(dataset, TEST_DATA / "data", split).images
        ids = (images.labels < CLASSES).nonzero()[:number, 0]
        for index, image in zip(ids.tolist(), images.take(ids), strict=True):
            folder = Path(f"{dataset}-files", split, f"class-{images.labels[index]}")
            folder.mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(folder / f"{index}.png")


def harden(plan: Plan, runtime: Runtime) -> None:
    """The steps of `muonbench train`, without its self-check, its validation and its checkpoints."""
    fit_initial(plan, runtime)
    learner = Learner(plan, runtime)
    for epoch in range(plan.recipe.epochs):
        batches = epoch_batches(plan, epoch, slice(None), runtime.device, 0)
        for step, (images, labels) in enumerate(batches, epoch * plan.steps_per_epoch):
            learner.step(step, images, labels, [0])


def plain_loop(plan: Plan, runtime: Runtime, rate: float, seconds: float) -> None:
    """Madry's training with AdamW. It has the images, crops, precision and memory format of `harden`."""
    start = time.process_time()
    torch.manual_seed(plan.recipe.seed)
    model: nn.Module = plan.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    radius = float(plan.threats[0].radius)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        with runtime.autocast():
            return F.cross_entropy(model(images).float(), labels)

    def attacked(images: Tensor, labels: Tensor) -> Tensor:
        points = (images + torch.empty_like(images).uniform_(-radius, radius)).clamp(0, 1)
        for _ in range(PGD_STEPS):
            (gradient,) = torch.autograd.grad(loss(points.requires_grad_(), labels), points)
            points = points.detach() + 2.5 * radius / PGD_STEPS * gradient.sign()
            points = points.clamp(images - radius, images + radius).clamp(0, 1)
        return points

    for epoch in count():
        for images, labels in epoch_batches(plan, epoch, slice(None), runtime.device, 0):
            progress = (time.process_time() - start) / seconds
            if progress >= 1:
                return
            optimizer.param_groups[0]["lr"] = rate * min((progress + 0.01) / 0.1, (1 - progress) / 0.9)
            with weights_frozen(model.eval()):
                points = attacked(images, labels)
            model.train()
            optimizer.zero_grad()
            loss(points, labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def remembered(path: Path, work: Callable[[], Any]) -> Any:
    if not path.is_file():
        write_atomic(path, json.dumps(work()))
        click.echo(f"{path}: {path.read_text()}", err=True)
    return json.loads(path.read_text())


@dataclass
class Task:
    backbone: str
    dataset: str

    def plan(self, **options: Any) -> Plan:
        backbone = BACKBONES[self.backbone]
        settings = {
            "init": backbone.source,
            "image_size": backbone.image_size,
            "epochs": backbone.epochs,
            "dataset": f"{self.dataset}-files",
            "val_samples": VALIDATION_IMAGES,
            "norms": "linf",
            "eps": {"linf": RADII[self.dataset]},
        }
        return make_plan(resolve_recipe("harden", settings | options))

    def path(self, run: str, ending: str) -> Path:
        return Path(f"{self.backbone}-{self.dataset}", f"{run}.{ending}")

    def _train(self, run: str, method: Callable[[Plan, Runtime], None], **options: Any) -> float:
        """The seconds that it took."""

        def work() -> float:
            plan = self.plan(**options)
            start = time.process_time()
            method(plan, Runtime.choose("cpu"))
            seconds = time.process_time() - start
            weights = {name: tensor.contiguous() for name, tensor in plan.model.state_dict().items()}
            write_atomic(self.path(run, "safetensors"), save(weights))
            return seconds

        return remembered(self.path(run, "seconds.json"), work)

    def hardened(self, seed: int, strength: float = 1.0) -> str:
        run = f"harden-{strength:g}-s{seed}"
        self._train(run, harden, seed=seed, strength=strength)
        return run

    def seconds(self, run: str) -> float:
        return json.loads(self.path(run, "seconds.json").read_text())

    def looped(self, seed: int, rate: float) -> str:
        run = f"loop-{rate:g}-s{seed}"
        seconds = self.seconds(self.hardened(seed))
        batch_size = BACKBONES[self.backbone].loop_batch_size
        self._train(run, lambda *given: plain_loop(*given, rate, seconds), seed=seed, batch_size=batch_size)  # type: ignore[call-arg]
        return run

    def _reopened(self, run: str) -> Plan:
        plan = self.plan()
        plan.model.eval().load_state_dict(load_file(self.path(run, "safetensors")))
        return plan

    def validated(self, run: str) -> Figures:
        """On the validation images, under a short attack that serves to compare runs."""

        @torch.no_grad()
        def work() -> Figures:
            plan = self._reopened(run)
            images = plan.validation.take(torch.arange(len(plan.validation)))
            labels = plan.validation.labels
            adversary = Adversary({"linf": RADII[self.dataset]}, PGD_STEPS)
            with Runtime.choose("cpu").autocast():
                right = plan.model(images).argmax(1) == labels
                robust = right.clone()
                for ids in right.nonzero()[:, 0].split(64):
                    points = adversary(plan.model, images[ids], labels[ids])
                    robust[ids] = plan.model(points).argmax(1) == labels[ids]
            classes = labels.bincount(robust) / labels.bincount()
            return Figures(float(right.float().mean()), float(robust.float().mean()), classes.tolist())

        return Figures(*remembered(self.path(run, "validation.json"), work))

    def tested(self, run: str) -> Figures:
        """On the test images, under the suite `fast`."""

        def work() -> Figures:
            plan = self._reopened(run)
            images = open_split(plan.recipe.dataset, None, "test", plan.model.preprocessing).images
            pixels = images.take(torch.arange(len(images)))
            record = evaluate(plan.model, pixels, images.labels, {"linf": RADII[self.dataset]}).record
            classes = [each.share for each in by_class(record, record.score).values()]
            return Figures(record.clean_accuracy, record.score.share, classes)

        return Figures(*remembered(self.path(run, "test.json"), work))

    def loop_trials(self) -> dict[float, Figures]:
        """The plain loop at each rate that was tried. The search goes on while the best rate is at an edge."""
        first = BACKBONES[self.backbone].loop_rate
        rates = [first / RATE_FACTOR, first, first * RATE_FACTOR]
        while True:
            trials = {rate: self.validated(self.looped(0, rate)) for rate in sorted(rates)}
            best = most_robust(trials)
            if min(rates) < best < max(rates) or len(rates) == MOST_RATES:
                return trials
            rates.append(best / RATE_FACTOR if best == min(rates) else best * RATE_FACTOR)

    def validation_rows(self, strengths: tuple[float, ...]) -> Iterator[list[object]]:
        trials = {f"PGD loop at {rate:g}": figures for rate, figures in self.loop_trials().items()}
        for strength in sorted({1.0, *strengths}):
            trials[f"`harden` at strength {strength:g}"] = self.validated(self.hardened(0, strength))
        for title, figures in trials.items():
            yield [self.backbone, self.dataset, title, f"{100 * figures.clean:.1f}", f"{100 * figures.robust:.1f}"]

    def test_rows(self, seeds: int) -> Iterator[list[object]]:
        rate = most_robust(self.loop_trials())
        yield self.row(f"PGD loop at {rate:g}", [self.looped(seed, rate) for seed in range(seeds)])
        yield self.row("`harden`", [self.hardened(seed) for seed in range(seeds)])

    def row(self, title: str, runs: list[str]) -> list[object]:
        def with_range(shares: list[float]) -> str:
            spread = f" ({100 * min(shares):.0f}–{100 * max(shares):.0f})" if len(shares) > 1 else ""
            return f"{100 * fmean(shares):.1f}{spread}"

        clean, robust, classes = zip(*(self.tested(run) for run in runs), strict=True)
        accuracies = map(with_range, (list(clean), list(robust), list(map(min, classes))))
        return [self.backbone, self.dataset, title, len(runs), f"{fmean(map(self.seconds, runs)):.0f}", *accuracies]


@click.command(help=__doc__)
@click.argument("work", type=Path)
@click.option("--backbone", "backbones", multiple=True, type=click.Choice(list(BACKBONES)), default=list(BACKBONES))
@click.option("--dataset", "datasets", multiple=True, type=click.Choice(list(RADII)), default=list(RADII))
@click.option("--seeds", default=3, show_default=True)
@click.option("--strength", "strengths", multiple=True, type=float, help="Also harden and validate at this strength.")
def main(work: Path, backbones: list[str], datasets: list[str], seeds: int, strengths: tuple[float, ...]) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    work.mkdir(parents=True, exist_ok=True)
    with chdir(work):
        for dataset in datasets:
            write_images(dataset)
        tasks = [Task(*names) for names in product(backbones, datasets)]
        trials = [row for task in tasks for row in task.validation_rows(strengths)]
        print(f"On {VALIDATION_IMAGES} validation images, under {PGD_STEPS} steps of APGD, with one seed\n")
        show(["Model", "Images", "Training", "Clean", "Robust"], trials)
        rows = [row for task in tasks for row in task.test_rows(seeds)]
        print(f"On {TEST_IMAGES} test images, under the suite fast\n")
        show(["Model", "Images", "Training", "Seeds", "Seconds", "Clean", "Robust", "Least robust class"], rows)


if __name__ == "__main__":
    main()
