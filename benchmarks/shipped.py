"""Models as they ship, beside their sources: ONNX files, int8, and functions that give only scores or labels.

The attacks by queries, ours and the rivals', get only the images that the white-box attack breaks. The others count
as standing for all alike, which saves most of the queries.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import foolbox
import numpy as np
import torch
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

import muonbench
from benchmarks import reference_models
from benchmarks.measure import TEST_DATA, show
from benchmarks.onnx_files import quantised
from muonbench.evaluation.result import Result
from muonbench.formats.threat import Threat
from muonbench.importing.exporting import export
from muonbench.importing.importer import Import
from muonbench.importing.options import ImportOptions
from muonbench.runtime.device import Runtime, keep_freed_memory

PHOTOS = TEST_DATA / "data" / "imagenet-sample" / "labels.csv"
KERAS = TEST_DATA / "models" / "cifar10_resnet8"
_CALIBRATION = 64


class Case(NamedTuple):
    model: str
    norm: str
    radius: str
    int8: tuple[str, ...] = ()
    """The forms to take instead of the usual ones, if those ruin the model."""

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.radius)

    def load(self, samples: int) -> tuple[nn.Module, Tensor, Tensor]:
        if not self.model.startswith("timm:"):
            return reference_models.load(self.model), *reference_models.images(self.model, samples)
        model = muonbench.load_model(self.model)
        images, _ = muonbench.load_dataset(PHOTOS, model=model, samples=min(samples, 40))
        with torch.no_grad():  # With its own answers as labels, every one of these few photos is attacked.
            return model, images, model(images).argmax(1)

    def run(self, model: object, x: Tensor, y: Tensor, **options: object) -> Result:
        return muonbench.evaluate(model, x, y, {self.norm: self.radius}, precision="fp32", **options)

    def stand(self, result: Result) -> Tensor:
        return result.robust[self.norm]


EXPORTS = [
    Case("checkpoints/reference", "linf", "0.1"),
    Case("checkpoints/cifar10-quick", "linf", "8/255"),
    Case("checkpoints/cifar10-single-step", "linf", "8/255"),
    Case("checkpoints/cifar10-vit", "linf", "8/255"),
    Case("checkpoints/cifar10-certified", "l2", "36/255"),
    Case("timm:resnet18.a1_in1k", "linf", "1/2550"),
    Case("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "linf", "1/2550", int8=("dynamic",)),
]
SMALL = [
    Case("cifar10_resnet2b", "linf", "2/255"),
    Case("cifar10_resnet2b", "l2", "0.25"),
    Case("checkpoints/reference", "linf", "0.1"),
    Case("checkpoints/reference", "l2", "1"),
]
LARGE = [Case("timm:resnet18.a1_in1k", "linf", "1/255")]


def _passes(result: Result) -> int:
    return result.record.cost.forwards + result.record.cost.backwards


def _exported(case: Case, folder: Path) -> Path:
    source = Path(case.model)
    if case.model.startswith("timm:"):
        source = folder / "imported"
        Import(case.model, ImportOptions(), Runtime.choose("cpu"), measures=False).run(source)
    export(source, folder / "model.onnx")
    return folder / "model.onnx"


def _left_by_transfer(file: nn.Module, x: Tensor, y: Tensor, counterexamples: Tensor) -> int:
    return int(((file(x).argmax(1) == y) & (file(counterexamples).argmax(1) == y)).sum())


def export_rows(case: Case, samples: int, forms: tuple[str, ...]) -> Iterator[list[object]]:
    model, x, y = case.load(samples)
    source = case.run(model, x, y)
    with tempfile.TemporaryDirectory() as folder:
        exported = _exported(case, Path(folder))
        for form in ("float", *(case.int8 or forms)):
            file = muonbench.load_model(exported if form == "float" else quantised(exported, form, x[:_CALIBRATION]))
            result = case.run(file, x, y)
            counts = [int(case.stand(each).sum()) for each in (source, result)]
            left = _left_by_transfer(file, x, y, source.adversarial[case.norm])
            share = f"{_passes(result) / _passes(source):.2f}×"
            yield [form, len(x), counts[0], left, counts[1], share, " ".join(result.record.flags)]


def _as_black_box(model: nn.Module, access: str) -> muonbench.BlackBox:
    def predict(images: np.ndarray) -> np.ndarray:
        scores = model(torch.from_numpy(images)).detach().numpy()
        return scores if access == "scores" else scores.argmax(1)

    return muonbench.BlackBox(predict)


@torch.no_grad()
def square(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, queries: int) -> int:
    """The number of images that pyautoattack's Square leaves standing."""
    norm = {"linf": "Linf", "l2": "L2"}[threat.norm]
    attack = SquareAttack(model, norm, queries, float(threat.radius), device="cpu", resc_schedule=True)
    return int((model(attack.perturb(x.clone(), y)).argmax(1) == y).sum())


class _OutOfQueries(Exception):
    pass


def hop_skip_jump(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, queries: int) -> int:
    """The same for foolbox's HopSkipJump. Every point that it asks about counts, once projected onto the ball."""
    distance = {"linf": foolbox.distances.linf, "l2": foolbox.distances.l2}[threat.norm]
    standing = torch.ones(len(x), dtype=torch.bool)
    asked = 0

    class Counted(nn.Module):
        def forward(self, points: Tensor) -> Tensor:
            nonlocal asked
            if asked >= queries:
                raise _OutOfQueries
            asked += 1
            logits = model(points)
            standing[(logits.argmax(1) != y) & (distance(x, points) <= float(threat.radius) + 1e-6)] = False
            return logits

    torch.manual_seed(0)
    attack = foolbox.attacks.HopSkipJumpAttack(constraint=threat.norm, steps=1000)
    try:
        with torch.no_grad():
            attack.run(foolbox.PyTorchModel(Counted().eval(), (0, 1), "cpu"), x, y)
    except _OutOfQueries:
        pass
    return int(standing.sum())


def query_rows(case: Case, samples: int, queries: int, accesses: tuple[str, ...]) -> Iterator[list[object]]:
    model, x, y = case.load(samples)
    stand = case.stand(case.run(model, x, y))
    with torch.no_grad():
        broken = ~stand & (model(x).argmax(1) == y)
    white_box = int(stand.sum())
    for access in accesses:
        ours = case.stand(case.run(_as_black_box(model, access), x[broken], y[broken], queries=queries))
        name, rival = ("Square", square) if access == "scores" else ("HopSkipJump", hop_skip_jump)
        theirs = rival(model, x[broken], y[broken], case.threat, queries)
        yield [access, len(x), f"{queries:,}", white_box, white_box + int(ours.sum()), f"{white_box + theirs} ({name})"]


def tflite(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """The predict function of a file that takes one image, channels last, from 0 to 255 (less 128 in int8)."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (answer,) = interpreter.get_input_details(), interpreter.get_output_details()
    shift = 128 if given["dtype"] == np.int8 else 0

    def one(image: np.ndarray) -> np.ndarray:
        pixels = 255 * image.transpose(1, 2, 0)[None]
        interpreter.set_tensor(given["index"], ((pixels.round() - shift) if shift else pixels).astype(given["dtype"]))
        interpreter.invoke()
        return interpreter.get_tensor(answer["index"])[0].astype(np.float32) + shift

    return lambda images: np.stack([one(image) for image in images])


def keras_rows(files: tuple[Path, ...], samples: int, queries: int) -> Iterator[list[object]]:
    """`files` are the Keras network as ONNX. The first gives the white-box figure, and serves as a twin."""
    case = Case("cifar10_resnet2b", "linf", "1/255")  # The model names only the data set here.
    x, y = reference_models.images(case.model, samples)
    models = [muonbench.load_model(file, std="1/255", mean="128/255" if "int8" in file.name else 0) for file in files]
    results = [case.run(model, x, y) for model in models]
    for file, result in zip(files, results, strict=True):
        yield [file.name, "gradients", len(x), result.record.correct.bit_count(), int(case.stand(result).sum())]
    stand = case.stand(results[0])
    for file in (KERAS.with_suffix(".tflite"), KERAS.with_name(f"{KERAS.name}_int8.tflite")):
        predict = tflite(file)
        correct = torch.from_numpy(predict(x.numpy()).argmax(1)) == y
        for access, twin in (("scores", None), ("scores and a twin", models[0])):
            result = case.run(muonbench.BlackBox(predict), x[~stand], y[~stand], queries=queries, gradients_from=twin)
            robust = int((stand & correct).sum() + case.stand(result).sum())
            yield [file.name, access, len(x), int(correct.sum()), robust]


def _table(columns: list[str], cases: list[Case], only: str, rows: Callable[[Case], Iterator[list[object]]]) -> None:
    found = []
    for case in (case for case in cases if only in case.model):
        for row in rows(case):
            found.append([f"`{case.model}`", str(case.threat), *row])
            click.echo(" ".join(map(str, found[-1])), err=True)
    show(["Model", "Threat", *columns], found)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["exports", "scores", "labels", "large", "keras"]))
@click.option("--samples", default=200, show_default=True, help="Of a timm model, at most the 40 photos.")
@click.option("--queries", default=10_000, show_default=True)
@click.option("--model", "only", default="", help="Only the models whose name has this text.")
@click.option("--int8", "forms", multiple=True, default=["qdq", "qoperator"], show_default=True)
@click.option("--keras-onnx", "files", multiple=True, type=click.Path(exists=True, path_type=Path))
def main(
    parts: tuple[str, ...], samples: int, queries: int, only: str, forms: tuple[str, ...], files: tuple[Path, ...]
) -> None:
    keep_freed_memory()
    parts = parts or ("exports", "scores", "labels", "large", *["keras"] * bool(files))
    by_queries = ["Access", "Images", "Queries", "White box", "Ours", "Rival"]
    if "exports" in parts:
        columns = ["File", "Images", "Source", "Left by its counterexamples", "File's own", "Passes", "Flags"]
        _table(columns, EXPORTS, only, lambda case: export_rows(case, samples, forms))
    if accesses := tuple(each for each in ("scores", "labels") if each in parts):
        _table(by_queries, SMALL, only, lambda case: query_rows(case, samples, queries, accesses))
    if "large" in parts:
        _table(by_queries, LARGE, only, lambda case: query_rows(case, samples, queries, ("scores",)))
    if "keras" in parts:
        if not files:
            raise click.UsageError("give the Keras network as --keras-onnx FILE: docs/shipped.md says how to make it")
        show(["File", "Access", "Images", "Clean", "Robust at L∞ 1/255"], list(keras_rows(files, samples, queries)))


if __name__ == "__main__":
    main()
