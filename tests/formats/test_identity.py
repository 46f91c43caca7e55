"""Which models, evaluations and runs count as the same, in the gate, in tables and in resume."""

import json
import random
import runpy
import shutil
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import muonbench
from muonbench import Record, assert_robust, evaluate, load_model, plugins
from muonbench.data.catalog import open_split
from muonbench.errors import Interrupted
from muonbench.formats.identity import same_behaviour, same_model
from muonbench.formats.manifest import Manifest
from muonbench.formats.masks import members
from muonbench.models.adapter import as_module
from muonbench.models.behaviour import behaviour, fixed_images
from muonbench.models.fingerprint import Subject
from muonbench.reporting.leaderboard import boards
from muonbench.training.loop import Loop
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import THREATS, Wrapped, labelled, linear, verdicts, weights


def attacked(model, x=X, y=Y, **options):
    return evaluate(model, x, y, {"linf": 0.06}, attacks=["pgd:steps=5"], **options).record


class Gated(nn.Module):
    """A defence that decides in Python, and that never acts on the images here."""

    def __init__(self, limit):
        super().__init__()
        self.model, self.limit = MODEL, limit

    def forward(self, x):
        return self.model(x * 0.5 if x.mean().item() > self.limit else x)


def through_numpy(levels):
    def model(x):
        return MODEL(x + (torch.from_numpy(np.round(x.detach().numpy() * levels) / levels).float() - x).detach())

    return model


class TwoHeads(nn.Module):
    def __init__(self, head=0, dim=1, shift=0.0):
        super().__init__()
        self.model, self.head, self.dim, self.shift = MODEL, head, dim, np.float32(shift)

    def forward(self, x):
        logits = self.model(x.flip(dims=[self.dim]) + self.shift)
        return (logits, logits.roll(1, 1))[self.head]


def test_each_defence_around_the_same_weights_is_another_model():
    models = [
        MODEL,
        *(Wrapped(MODEL, lambda x, low=low: x.clamp(low, 1)) for low in (0.1, 0.2)),
        *(nn.Sequential(MODEL, layer) for layer in (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), nn.ReLU())),
        *(through_numpy(levels) for levels in (2**20, 2**21)),
        *(TwoHeads(), TwoHeads(head=1), TwoHeads(dim=2), TwoHeads(shift=0.02)),
        Wrapped(MODEL, after=lambda logits: 2 * logits),
    ]
    seen = [Subject.identify(as_module(model), X[:1]).info for model in models]
    assert len({each.identity for each in seen}) == len(models)
    assert not any(same_model(one, other) for one, other in combinations(seen, 2))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randn_like(x),
        lambda x: random.gauss(0, 1),
        lambda x: torch.from_numpy(np.random.randn(*x.shape)).float(),
        lambda x: torch.from_numpy(np.random.default_rng().normal(size=x.shape)).float(),
    ],
)
def test_a_randomised_model_is_itself_whatever_it_draws_from(draw):
    model, states = Wrapped(MODEL, lambda x: x + 0.05 * draw(x)), (random.getstate(), np.random.get_state()[1].tolist())
    one, other = (Subject.identify(model, X[:1]).info for _ in range(2))
    assert same_model(one, other) and one.identity == other.identity and one.behaviour.spread
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_rounding_does_not_make_another_model_but_a_change_among_many_classes_does():
    model = linear(1000)
    plain, nudged, swapped = (
        behaviour(Wrapped(model, after=change), fixed_images((1, 4, 4)))
        for change in (lambda z: z, lambda z: z * (1 + 1e-5), lambda z: z[:, [*range(998), 999, 998]])
    )
    assert same_behaviour(plain, nudged) and not same_behaviour(plain, swapped)


@pytest.mark.parametrize("build", [lambda: convnet(1), lambda: Gated(2), lambda: torch.jit.script(convnet(1).eval())])
def test_a_copy_is_the_same_model_in_any_mode_and_with_any_seed_or_batch(build):
    model = build()
    x, y = (X, Y) if isinstance(model, Gated) else labelled(model.eval(), 8, (1, 8, 8))
    one, other = attacked(model, x, y), attacked(build().train(), x[1:], y[1:], seed=3, batch_size=2)
    assert one.model.identity == other.model.identity


def with_two_survivors(record, model):
    """A sound baseline that is far less robust than `record`, as if it were of that `model`."""
    (entry,) = record.outcomes
    two = sum(1 << sample for sample in members(entry.survived)[:2])
    weaker = entry.model_copy(update={"survived": two, "fooled": record.correct & ~two})
    return record.model_copy(update={"model": model, "outcomes": [weaker]})


def test_a_better_defence_passes_the_gate_and_has_its_own_best_known():
    weak, strong = attacked(Wrapped(MODEL, after=lambda z: z.roll(1, 1))), attacked(Wrapped(MODEL))
    assert weak.model.weights_sha256 == strong.model.weights_sha256
    assert_robust(strong, with_two_survivors(strong, weak.model))
    assert [row.best_known for row in boards([weak, strong])[0].rows] == [strong.robust_accuracy["union"], 0]


def test_a_record_without_an_identity_is_compared_by_its_weights():
    weak, strong = attacked(Wrapped(MODEL, after=lambda z: z.roll(1, 1))), attacked(Wrapped(MODEL))
    weak.model.identity = weak.model.behaviour = None
    assert [row.best_known for row in boards([weak, strong])[0].rows] == [0]
    with pytest.raises(AssertionError, match="the attack got weaker"):
        assert_robust(strong, with_two_survivors(strong, weak.model))


def test_an_attack_is_the_same_as_an_instance_and_by_name():
    named = attacked(MODEL)
    instance = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=[plugins.ATTACKS.get("pgd")[0](steps=5)]).record
    assert named.question == instance.question


def test_a_folder_is_the_model_that_it_loads_and_its_normalisation_counts(toy_run, toy_data, cli):
    shutil.copytree(toy_run.best, "edited")
    manifest = Manifest.load("edited/manifest.json")
    manifest.preprocessing.std = [0.26]
    manifest.save("edited/manifest.json")
    plain, edited = (
        json.loads(cli("attack", model, "--attack", "pgd:steps=1", "--json").stdout)["model"]["identity"]
        for model in (toy_run.best, "edited")
    )
    assert plain == attacked(load_model(toy_run), torch.rand(2, 1, 8, 8), Y[:2] % 4).model.identity != edited


def test_attack_and_evaluate_give_one_record(toy_run, toy_data, cli):
    cli("attack", toy_run.best, "--attack", "pgd:steps=5", "--out", "r.json")
    images, stored = open_split(str(toy_data), None, "test").images, Record.load("r.json")
    for model in (toy_run.best, load_model(toy_run)):
        ours = evaluate(model, images.take(torch.arange(48)), images.labels, THREATS, attacks=["pgd:steps=5"]).record
        assert (ours.identity, ours.model, ours.training) == (stored.identity, stored.model, stored.training)
        assert ours.metrics == stored.metrics


def test_a_loaded_model_that_was_changed_loses_its_history(toy_run):
    model = load_model(toy_run)
    next(model.parameters()).data += 0.1
    own = attacked(model, torch.rand(2, 1, 8, 8), Y[:2] % 4)
    assert own.training is None and own.model.source is None


PLUGIN = """
import muonbench

@muonbench.register_attack("mine")
class Mine(muonbench.Attack):
    def run(self, arena):
        return arena.x + SHARE * arena.radius * (0.5 - arena.x).sign()
"""


@pytest.mark.parametrize("how", ["overwrite", "delete the record"])
def test_a_plug_in_whose_code_changed_meets_no_old_shard(how, toy_run, cli, refused, registries):
    words = ["attack", toy_run.best, "--plugin", "mine.py", "--attack", "mine", "--norms", "linf", "--eps", "linf=0.3"]
    Path("mine.py").write_text(PLUGIN.replace("SHARE", "0"))
    for _ in range(2):
        done = cli(*words, "--out", "old/r.json").stderr
    before = verdicts("old/r.json")
    Path("mine.py").write_text(PLUGIN.replace("SHARE", "1"))
    refused("plug-in code", *words, "--out", "old/r.json")
    if how == "delete the record":
        Path("old/r.json").unlink()
    cli(*words, "--out", "old/r.json", *["--overwrite"] * (how == "overwrite"))
    cli(*words, "--out", "new/r.json")
    assert "already done" in done and verdicts("old/r.json") == verdicts("new/r.json") != before


PARTS = """
import muonbench, torch

@muonbench.register_optimizer("mine")
def mine(params, lr=0.01):
    return torch.optim.SGD(params, lr=lr)

@muonbench.register_objective("mine")
def loss(model, images, labels, adversary):
    return torch.nn.functional.cross_entropy(model(images), labels)

@muonbench.register_architecture("mine")
def network(classes, shape):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))

def unused():
    from helpers.inner import VALUE
"""


def write_parts(value):
    Path("helpers").mkdir(exist_ok=True)
    Path("helpers/inner.py").write_text("from . import deep")
    Path("helpers/deep.py").write_text(f"VALUE = {value}")
    Path("parts.py").write_text(PARTS)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("--optimizer mine", "optimizer"),
        ("--optimizer sam --opt base=mine", "base optimizer"),
        ("--objective mine", "objective"),
        ("--arch mine", "arch"),
    ],
)
def test_a_run_is_not_done_once_a_file_of_its_plug_in_changes(flags, part, toy_data, cli, refused, registries):
    words = (
        f"train --plugin parts.py --arch small-cnn --optimizer sgd --norms none --epochs 1 --out run {flags}".split()
    )
    words += ["--dataset", toy_data, "--train-samples", 32]
    write_parts(1)
    cli(*words)
    assert "already done" in cli(*words).stderr
    write_parts(2)
    refused(f"other code for its {part}", *words)


@pytest.mark.parametrize("kept", ["records", "tuning"])
def test_a_study_is_not_done_once_its_optimizer_changes(kept, toy_data, cli, refused, registries):
    recipe = f'dataset = "{toy_data}"\narch = "mine"\noptimizer = "mine"\nnorms = "none"\nepochs = 1\neps = "linf=0.1"'
    tables = '[tuning.trials.mine]\nlr = [0.1]\n[[attack]]\nattack = "pgd:steps=1"\nsamples = 4'
    Path("s.toml").write_text(f"[recipe]\n{recipe}\n{tables}")
    write_parts(1)
    for _ in range(2):
        cli("sweep", "s.toml", "--plugin", "parts.py")
    shutil.rmtree("checkpoints")
    for path in Path("results/s").glob("*.json" if kept == "tuning" else "tuning/*"):
        path.unlink()
    write_parts(2)
    refused("other code", "sweep", "s.toml", "--plugin", "parts.py")


@pytest.mark.parametrize("init", ["weights.pt", "first/last"])
def test_init_trains_the_network_as_its_files_are_now(init, train, monkeypatch):
    layers = "nn.Flatten(), nn.Linear(64, 8), Activation(), nn.Linear(8, 4)"
    Path("net.py").write_text(
        f"from torch import nn\nfrom my_layers import *\ndef build(): return nn.Sequential({layers})"
    )
    Path("my_layers.py").write_text("from torch.nn import ReLU as Activation")
    monkeypatch.syspath_prepend(".")
    torch.save(runpy.run_path("net.py")["build"]().state_dict(), "weights.pt")
    options = {"arch": "net.py:build", "arch_opt": {}, "optimizer": "sgd", "norms": "none", "trust_code": True}
    train("first", init="weights.pt", **options)
    Path("my_layers.py").write_text("from torch.nn import Softplus as Activation")
    assert isinstance(load_model(train("second", init=init, **options), True).network[2], nn.Softplus)
    del sys.modules["my_layers"]


def test_a_shorthand_is_the_objective_that_it_stands_for(train):
    assert train("run", trades=6, epochs=1).path == train("run", objective="trades", epochs=1).path


def test_overwrite_attacks_afresh(toy_run, cli, monkeypatch):
    words = ["attack", toy_run.best, "--attack", "pgd:steps=5", "--norms", "linf", "--out", "r.json"]
    with monkeypatch.context() as patch:
        patch.setattr("muonbench.attacks.pgd.PGD.run", lambda self, arena: arena.x)
        cli(*words)
    idle = Record.load("r.json")
    cli(*words, "--overwrite")
    assert Record.load("r.json").robust_accuracy["union"] < idle.robust_accuracy["union"] == idle.clean_accuracy


def test_a_plug_in_architecture_whose_code_changed_is_another_model(train, cli, refused, registries):
    def register(activation):
        layers = lambda classes: [nn.Flatten(), nn.Linear(64, 8), activation(), nn.Linear(8, classes)]  # noqa: E731
        muonbench.register_architecture("mine")(lambda classes, shape: nn.Sequential(*layers(classes)))

    register(nn.ReLU)
    words = [
        "attack",
        train("run", arch="mine", arch_opt={}, optimizer="sgd").last,
        "--attack",
        "pgd:steps=1",
        "--out",
        "r.json",
    ]
    cli(*words)
    register(nn.Tanh)
    refused("differs in its model", *words)


@pytest.mark.parametrize(("first", "then"), [("bf16", "auto"), ("fp32", "bf16")])
def test_a_run_goes_on_at_its_own_precision(first, then, train, monkeypatch):
    def stop(_):
        raise Interrupted("stopped")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_log_epoch", stop)
        train("cut", precision=first, train_samples=64)
    cut, whole = train("cut", precision=then, train_samples=64), train("whole", precision=first, train_samples=64)
    assert weights(cut.last) == weights(whole.last) and cut.info.precision == first
