"""Networks as people have them, in `evaluate`, `import` and `train` alike."""

import shutil
import threading
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import muonbench
from muonbench import MuonbenchError, evaluate, load_model
from muonbench.formats.manifest import Manifest
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import TINY_FLAGS, Wrapped, labelled, linear

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def exported(model, x, **options):
    return torch.export.export(model, (x,), **options)


def locked():
    model = Wrapped(MODEL)
    model.lock = threading.Lock()
    return model


FORMS = {
    "dict": lambda: Wrapped(MODEL, after=lambda z: {"features": 2 * z, "logits": z}),
    "dict of one": lambda: Wrapped(MODEL, after=lambda z: {"out": z}),
    "attribute": lambda: Wrapped(MODEL, after=lambda z: SimpleNamespace(logits=z)),
    "named tuple": lambda: Wrapped(MODEL, after=lambda z: namedtuple("Out", "aux logits")(-z, z)),
    "with feature maps": lambda: lambda x: (x, MODEL(x), None),
    "unflattened": lambda: Wrapped(MODEL, after=lambda z: z[:, :, None, None]),
    "squeeze": lambda: Wrapped(MODEL, after=torch.squeeze),
    "squeeze and softmax": lambda: Wrapped(MODEL, after=lambda z: z.squeeze().log_softmax(1)),
    "one image at a time": lambda: lambda x: MODEL(x.view(1, 16)),
    "exported": lambda: exported(MODEL, X, dynamic_shapes=({0: torch.export.Dim.AUTO},)).module(),
    "exported at one size": lambda: Wrapped(exported(MODEL, X[:7]).module()),
    "traced": lambda: torch.jit.trace(MODEL, X),
    "cannot be copied": locked,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model_gets_the_plain_verdicts(form):
    plain, result = (evaluate(each, X, Y, {"linf": 0.06}, attacks=["race"]).record for each in (MODEL, FORMS[form]()))
    assert result.masks == plain.masks and not result.flags


@pytest.mark.parametrize("after", [lambda z: z, torch.squeeze, lambda z: z[:, 0], torch.sigmoid, lambda z: z / 100])
def test_one_output_is_two_classes(after):
    two = linear(2)
    x, y = labelled(two)
    one = Wrapped(two, after=lambda z: after(z[:, 1:] - z[:, :1]))
    plain, result = (evaluate(each, x, y, {"linf": 0.1}, attacks=["race"]).record for each in (two, one))
    assert result.masks == plain.masks and not result.flags and "one output" in result.notes[0]


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (lambda z: (z, -z), r"lambda x: model\(x\)\[0\]"),
        (lambda z: {"a": z, "b": z}, r"\['a'\]"),
        (lambda z: z.argmax(1), "floats"),
    ],
)
def test_an_ambiguous_output_is_refused_with_the_wrapper_to_write(after, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(Wrapped(MODEL, after=after), X, Y, {"linf": 0.06})


def test_lazy_layers_work():
    assert evaluate(
        nn.Sequential(nn.Flatten(), nn.LazyLinear(5)), X, Y, {"linf": 0.06}, attacks=["race"]
    ).record.complete


@pytest.mark.parametrize("kind", ["pt2", "pt2 at one size", "script", "trace"])
def test_an_exported_file_goes_through_every_command(kind, toy_run, toy_data, cli, refused):
    model, x, file = (
        load_model(toy_run).network,
        torch.rand(4, 1, 8, 8),
        "src/net.pt2" if "pt2" in kind else "src/net.pt",
    )
    Path("src").mkdir()
    if "pt2" in kind:
        free = {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)} if kind == "pt2" else {}
        torch.export.save(exported(model, x, **free), file)
    else:
        (torch.jit.script(model) if kind == "script" else torch.jit.trace(model, x)).save(file)
    words = [
        "import",
        file,
        "--dataset",
        toy_data,
        "--mean",
        "0.5",
        "--std",
        "0.25",
        "--eps",
        "linf=0.08",
        "--out",
        "m",
    ]
    refused("--trust-code", *words)
    refused("give it as the source", "import", "small-cnn", "--weights", file, "--dataset", toy_data, "--out", "m")
    cli(*words, "--trust-code")
    shutil.rmtree("src")
    refused("--trust-code", "attack", "m")
    flags = ["--attack", "race", "--norms", "linf", "--samples", "17", "--trust-code"]
    for name, folder in (("theirs", "m"), ("ours", toy_run.best)):
        cli("attack", folder, *flags, "--out", f"{name}.json")
    assert muonbench.Record.load("theirs.json").masks == muonbench.Record.load("ours.json").masks
    assert "head" in cli("inspect", "m", "--trust-code").stdout
    tune = ["--optimizer", "muon", "--norms", "linf", "--epochs", "1", "--attack-steps", "1", "--train-samples", "16"]
    cli("train", "--init", "m", *tune, "--val-steps", "1", "--ema", "0.5", "--trust-code", "--out", "run")
    assert not torch.equal(*(load_model(each, trust_code=True)(x) for each in ("m", "run")))


OWN = """
from torch import nn
from layers import Heads

def build(classes, shape, width=4):
    return Heads(shape[0] * shape[1] * shape[2], width, classes)
"""
LAYERS = """
from torch import nn

class Heads(nn.Module):
    def __init__(self, pixels, width, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(pixels, width), nn.Linear(width, width))
        self.head, self.aux = nn.Linear(width, classes), nn.Linear(width, classes)

    def forward(self, x):
        features = self.body(x)
        return (self.head(features), self.aux(features)) if self.training else {"logits": self.head(features)}
"""


def test_a_network_of_ones_own_trains_and_its_run_opens_from_anywhere(toy_data, cli, refused):
    Path("Src").mkdir()
    Path("Src/Net.py").write_text(OWN)
    Path("Src/layers.py").write_text(LAYERS)
    words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--arch", "Src/Net.py:build", "--epochs", "2", "--out", "run"]
    refused("--trust-code", *words)
    refused("Did you mean 'width'", *words, "--trust-code", "--arch-opt", "widht=3")
    cli(*words, "--trust-code")
    assert "already done" in cli(*words, "--trust-code").stderr
    Path("Src/layers.py").write_text(LAYERS + "# changed")
    refused("other code for its --arch", *words, "--trust-code")
    shutil.rmtree("Src")
    assert evaluate("run", torch.rand(2, 1, 8, 8), Y[:2] % 4, {"l2": 0.1}, trust_code=True).record.model.name == "run"
    assert load_model("run", trust_code=True).network.head.in_features == 8
    assert Manifest.load("run/last/manifest.json").clean_accuracy > 0.5


def test_init_takes_a_checkpoint_of_the_architecture(train, registries):
    network = convnet(1)
    muonbench.register_architecture("test-convnet")(lambda classes, shape: convnet(1))
    torch.save({"state_dict": {f"net.{name}": 0.5 * value for name, value in network.state_dict().items()}}, "w.ckpt")
    run = train("run", arch="test-convnet", arch_opt={}, optimizer="sgd", lr=1e-9, init="w.ckpt", epochs=1)
    torch.testing.assert_close(load_model(run).network[0].weight, 0.5 * network[0].weight)
    assert load_model(run).classes == 4
