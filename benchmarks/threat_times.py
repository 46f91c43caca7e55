"""The time of each threat and of a curve, in Python and on the command line, on small images and on large ones."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import reference_models
from benchmarks.commands import timed
from benchmarks.measure import TEST_DATA
from muonbench import evaluate, load_dataset, load_model

_TWO_CONVS = f"""
import sys

sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks.reference_models import load


def build():
    return load("cifar10_mmr")
"""


class Question(NamedTuple):
    threats: dict[str, Any]
    flags: list[str]
    curve: bool = False


def _questions(linf: str, l2: float, l1: float, pixels: int, side: int) -> list[Question]:
    radii = {"linf": linf, "l2": l2, "l1": l1}
    return [
        *(Question({norm: size}, ["--norms", norm, "--eps", f"{norm}={size}"]) for norm, size in radii.items()),
        Question({"l0": pixels}, ["--threat", f"l0:pixels={pixels}"]),
        Question({"patch": side}, ["--threat", f"patch:side={side}"]),
        Question({"spatial": {"degrees": 30, "pixels": 3}}, ["--threat", "spatial:degrees=30,pixels=3"]),
        Question({"linf": linf}, ["--norms", "linf", "--eps", f"linf={linf}", "--curve"], curve=True),
    ]


def _seconds_a_pass(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """Of one image forwards and backwards, in a plain loop over a full batch: the best of three."""
    forward_times, backward_times = [], []
    for _ in range(3):
        start = time.perf_counter()
        logits = model(points := x.clone().requires_grad_())
        middle = time.perf_counter()
        torch.autograd.grad(logits[:, 0].sum(), points)
        forward_times.append(middle - start)
        backward_times.append(time.perf_counter() - middle)
    return min(forward_times) / len(x), min(backward_times) / len(x)


def _rows(model: nn.Module, x: Tensor, y: Tensor, command: list[object], questions: list[Question]) -> Iterator[list]:
    forward, backward = _seconds_a_pass(model.requires_grad_(False), x[:128])
    for question in questions:
        start = time.perf_counter()
        record = evaluate(model, x, y, question.threats, curve=question.curve).record
        seconds = time.perf_counter() - start
        command_seconds, _ = timed("attack", *command, "--samples", len(x), *question.flags, repeats=1)
        cost = record.cost
        ratio = seconds / (forward * cost.forwards + backward * cost.backwards)
        name = f"{record.threats[0]}, curve" if question.curve else record.threats[0]
        counts = [record.score.mask.bit_count(), f"{cost.forwards + cost.backwards:,}"]
        yield [name, *counts, f"{seconds:.1f}", f"{command_seconds:.1f}", f"{ratio:.1f}×"]


_COLUMNS = ["Threat", "Robust", "Passes", "Python, s", "Command, s", "Python over the search's passes alone"]


def small_times(seeds: int) -> Iterator[list]:
    """A network of two convs, 500 images of 32 pixels"""
    model = reference_models.load("cifar10_mmr")
    x, y = reference_models.images("cifar10_mmr", 500)
    evaluate(model, x[:20], y[:20], {"linf": "2/255"})  # The first call pays for imports.
    yield _COLUMNS
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "two_convs.py")
        source.write_text(_TWO_CONVS)
        data = ["--dataset", "cifar10", "--data-dir", TEST_DATA / "data"]
        yield from _rows(model, x, y, [f"{source}:build", "--trust-code", *data], _questions("2/255", 0.1, 2, 2, 2))


def large_times(seeds: int) -> Iterator[list]:
    """A pretrained ResNet-18, 8 images of 224 pixels"""
    source = "timm:resnet18.a1_in1k"
    photos = TEST_DATA / "data" / "imagenet-sample"
    model = load_model(source)
    x, y = load_dataset(str(photos), model=model)
    yield _COLUMNS
    with tempfile.TemporaryDirectory() as folder:
        imported = Path(folder, "model")
        timed("import", source, "--out", imported, repeats=1)
        yield from _rows(model, x[:8], y[:8], [imported, "--dataset", photos], _questions("1/2550", 0.1, 20, 50, 32))
