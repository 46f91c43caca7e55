"""Models as they ship, beside their sources: ONNX files, int8, and functions that give only scores or labels.

The attacks by queries, ours and the rivals', get only the images that the white-box attack breaks. The others count
as standing for all alike, which saves most of the queries.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from torch import Tensor, nn

import muonbench
from benchmarks import reference_models
from benchmarks.measure import TEST_DATA, show
from benchmarks.onnx_files import INT8_FORMS, quantised
from benchmarks.query_rivals import hop_skip_jump, square
from muonbench.evaluation.result import Result
from muonbench.formats.threat import Threat
from muonbench.importing.exporting import export
from muonbench.importing.importer import Import
from muonbench.importing.options import ImportOptions
from muonbench.runtime.device import Runtime, keep_freed_memory
from muonbench.store import write_atomic

PHOTOS = TEST_DATA / "data" / "imagenet-sample" / "labels.csv"
KERAS = TEST_DATA / "models" / "cifar10_resnet8"
PARTS = ("exports", "scores", "labels", "large", "keras")
_CALIBRATION = 64
_RIVALS = {"scores": square, "labels": hop_skip_jump}

Predict = Callable[[np.ndarray], np.ndarray]
Row = list[object]


class Case(NamedTuple):
    model: str
    norm: str
    radius: str
    int8: tuple[str, ...] = ()
    """The forms to take instead of the usual ones, if those ruin the model."""

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.radius)

    @property
    def is_pretrained(self) -> bool:
        return self.model.startswith("timm:")

    def run(self, model: object, x: Tensor, y: Tensor, **options: object) -> Result:
        return muonbench.evaluate(model, x, y, {self.norm: self.radius}, precision="fp32", **options)

    def standing(self, model: object, x: Tensor, y: Tensor, **options: object) -> list[bool]:
        return self.run(model, x, y, **options).robust[self.norm].tolist()

    def exported(self, folder: Path) -> Path:
        source = Path(self.model)
        if self.is_pretrained:
            source = folder / "imported"
            Import(self.model, ImportOptions(), Runtime.choose("cpu"), measures=False).run(source)
        export(source, folder / "model.onnx")
        return folder / "model.onnx"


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
LARGE = [Case("timm:mobilenetv3_small_100.lamb_in1k", "linf", "1/255")]
KERAS_FILES = [Case(KERAS.name + ending, "linf", "1/255") for ending in (".tflite", "_int8.tflite")]


def tflite(path: Path) -> Predict:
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


def _predict_function(model: nn.Module) -> Predict:
    return lambda images: model(torch.from_numpy(images)).detach().numpy()


class _AsModule(nn.Module):
    """For the rivals. They get the logarithms of probabilities, which serve them better."""

    def __init__(self, predict: Predict, gives_probabilities: bool) -> None:
        super().__init__()
        self.predict = predict
        self.gives_probabilities = gives_probabilities

    def forward(self, images: Tensor) -> Tensor:
        scores = torch.from_numpy(self.predict(images.contiguous().numpy()))
        return scores.clamp_min(1e-37).log() if self.gives_probabilities else scores


class _Target(NamedTuple):
    """What an attack by queries is measured on."""

    model: _AsModule
    white_box: nn.Module
    x: Tensor
    y: Tensor


def _passes(result: Result) -> int:
    return result.record.cost.forwards + result.record.cost.backwards


@dataclass
class Benchmark:
    samples: int
    photos: int
    queries: int
    forms: tuple[str, ...]
    keras_onnx: tuple[Path, Path] | None
    kept_file: Path | None

    def kept(self, key: list[object], measure: Callable[[], Any]) -> Any:
        """What `measure` returns. With a file, it is measured only once."""
        if self.kept_file is None:
            return measure()
        name = " ".join(map(str, key))
        figures = json.loads(self.kept_file.read_text()) if self.kept_file.exists() else {}
        if name not in figures:
            figures[name] = measure()
            write_atomic(self.kept_file, json.dumps(figures))
        return figures[name]

    def load(self, case: Case) -> tuple[nn.Module, Tensor, Tensor]:
        if not case.is_pretrained:
            return reference_models.load(case.model), *reference_models.images(case.model, self.samples)
        model = muonbench.load_model(case.model)
        images, _ = muonbench.load_dataset(PHOTOS, model=model, samples=self.photos)
        with torch.no_grad():  # With its own answers as labels, every one of these few photos is attacked.
            return model, images, model(images).argmax(1)

    def export_rows(self, case: Case, folder: Path) -> Iterator[Row]:
        model, x, y = self.load(case)
        source = cache(lambda: case.run(model, x, y))
        exported = cache(lambda: case.exported(folder))

        def row(form: str) -> Row:
            file = muonbench.load_model(
                exported() if form == "float" else quantised(exported(), form, x[:_CALIBRATION])
            )
            result = case.run(file, x, y)
            is_left = (file(x).argmax(1) == y) & (file(source().adversarial[case.norm]).argmax(1) == y)
            counts = [int(each.sum()) for each in (source().robust[case.norm], is_left, result.robust[case.norm])]
            return [*counts, f"{_passes(result) / _passes(source()):.2f}×", " ".join(result.record.flags)]

        for form in ("float", *(case.int8 or self.forms)):
            yield [form, len(x), *self.kept([*case[:3], len(x), form], lambda form=form: row(form))]

    def by_queries(self, case: Case, target: _Target, access: str, twin: nn.Module | None = None) -> list[int]:
        """The images that stand against gradients, against our attack by queries, and against its rival.

        With a `twin` for its gradients, our attack has no rival.
        """
        model, white_box, x, y = target
        key = [*case[:3], len(x)]
        stands = torch.tensor(self.kept([*key, "white box"], lambda: case.standing(white_box, x, y)))
        is_correct = model(x).argmax(1) == y
        broken = x[is_correct & ~stands], y[is_correct & ~stands]
        box = muonbench.BlackBox(
            model.predict if access == "scores" else lambda images: model.predict(images).argmax(1)
        )
        options = {"queries": self.queries, "gradients_from": twin}
        key += [self.queries, access]
        left = [self.kept([*key, "twin" if twin else "ours"], lambda: sum(case.standing(box, *broken, **options)))]
        if not twin:
            left.append(self.kept([*key, "rival"], lambda: _RIVALS[access](model, *broken, case.threat, self.queries)))
        return [int(stands.sum()), *(int((stands & is_correct).sum()) + count for count in left)]

    def query_rows(self, case: Case, folder: Path, access: str) -> Iterator[Row]:
        """A pretrained model answers through its export, which onnxruntime runs faster."""
        model, x, y = self.load(case)
        predict = _predict_function(muonbench.load_model(case.exported(folder)) if case.is_pretrained else model)
        target = _Target(_AsModule(predict, gives_probabilities=False), model, x, y)
        yield [len(x), f"{self.queries:,}", *self.by_queries(case, target, access)]

    def keras_rows(self, case: Case) -> Iterator[Row]:
        if self.keras_onnx is None:
            raise click.UsageError("give the Keras network to --keras-onnx: docs/shipped.md says how to convert it")
        float_file = muonbench.load_model(self.keras_onnx[0], std="1/255")
        int8_file = muonbench.load_model(self.keras_onnx[1], mean="128/255", std="1/255")
        x, y = reference_models.images("cifar10_resnet2b", self.samples)
        model = _AsModule(tflite(KERAS.with_name(case.model)), gives_probabilities=True)
        target = _Target(model, (float_file, int8_file)[KERAS_FILES.index(case)], x, y)
        as_onnx, with_twin = self.by_queries(case, target, "scores", twin=float_file)
        _, *by_scores = self.by_queries(case, target, "scores")
        yield [len(x), f"{self.queries:,}", int((model(x).argmax(1) == y).sum()), as_onnx, with_twin, *by_scores]

    def table(self, part: str) -> tuple[list[str], list[Case], Callable[[Case, Path], Iterator[Row]]]:
        """Its columns after the model and the threat, its cases, and what makes a case's rows in a scratch folder."""
        if part == "exports":
            columns = ["File", "Images", "Source", "Left by its counterexamples", "File's own", "Passes", "Flags"]
            return columns, EXPORTS, self.export_rows
        if part == "keras":
            columns = ["Images", "Queries", "Clean", "As ONNX", "Scores and a twin", "Scores", "Square"]
            return columns, KERAS_FILES, lambda case, _: self.keras_rows(case)
        access = "labels" if part == "labels" else "scores"
        columns = ["Images", "Queries", "Gradients", access.title(), "HopSkipJump" if part == "labels" else "Square"]
        return columns, LARGE if part == "large" else SMALL, lambda case, folder: self.query_rows(case, folder, access)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--samples", default=200, show_default=True)
@click.option("--photos", default=40, type=click.IntRange(1, 40), show_default=True, help="For a timm model.")
@click.option("--queries", default=10_000, show_default=True)
@click.option("--model", "only", default="", help="Only the models whose name has this text.")
@click.option(
    "--int8", "forms", multiple=True, type=click.Choice(INT8_FORMS), default=INT8_FORMS[:2], show_default=True
)
@click.option("--keras-onnx", nargs=2, type=click.Path(exists=True, path_type=Path), metavar="FLOAT INT8")
@click.option("--keep", "kept_file", type=Path, help="A file for finished figures, which are not measured again.")
def main(parts: tuple[str, ...], only: str, **options: Any) -> None:
    keep_freed_memory()
    benchmark = Benchmark(**options)
    for part in parts or [each for each in PARTS if each != "keras" or benchmark.keras_onnx]:
        columns, cases, rows_of = benchmark.table(part)
        rows = []
        for case in (case for case in cases if only in case.model):
            with tempfile.TemporaryDirectory() as folder:
                for row in rows_of(case, Path(folder)):
                    rows.append([f"`{case.model}`", str(case.threat), *row])
                    click.echo(" ".join(map(str, rows[-1])), err=True)
        show(["Model", "Threat", *columns], rows)


if __name__ == "__main__":
    main()
