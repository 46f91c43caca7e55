"""Law 3: the same decisions get the same figure, or a flag. What a model does to its logits makes it no more robust."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import reference_models
from muonbench import Record, evaluate, load_model
from muonbench.evaluation import second_opinion
from tests.laws.features import Question, is_worst_case, size_of
from tests.laws.world import over_questions, run


def _with_margin(logits, rescore):
    top, classes = logits.topk(2)
    margin = top[:, :1] - top[:, 1:]
    return logits.scatter_add(1, classes[:, :1], rescore(margin) - margin)


def sawtooth(logits):
    return _with_margin(logits, lambda margin: (2 * (margin / 0.3).floor() + 1) * 0.3 - margin)


def wave(logits):
    """It is smooth, and at the images' own margin of 0.01 it falls."""
    return _with_margin(logits, lambda margin: margin * (1 + 0.9 * torch.sin(300 * margin)))


def one_hot(logits):
    return F.one_hot(logits.argmax(1), 2) - 0.1 * logits.tanh()


def tiny_kernels(logits):
    return (5 * logits - 40).exp()


RESCORINGS = (sawtooth, wave, one_hot, tiny_kernels)
NETWORKS = """
import torch
from tests.laws import test_law_3_same_decisions as law

class Rescored(torch.nn.Sequential):
    def forward(self, images):
        return law.{name}(super().forward(images))

def rescored():
    return Rescored(torch.nn.Flatten(), torch.nn.Linear(64, 2))
"""


def _rescored(world, rescoring):
    """The name of a model folder that has the weights of `brittle`, and rescores its logits."""
    name = rescoring.__name__
    if not (world.home / name).exists():
        (world.home / f"{name}.py").write_text(NETWORKS.format(name=name))
        given = ["--weights", world.home / "brittle.pt", "--dataset", world.home / "images.npz", "--trust-code"]
        radii = f"linf={size_of('linf')},l2={size_of('l2')}"
        result = run("import", f"{world.home / name}.py:rescored", *given, "--eps", radii, "--out", world.home / name)
        assert result.exit_code == 0, result.output
    return name


def _attack(world, rescoring, question):
    """With a twin, the bare model gives the gradients."""
    flags = question.attack_flags(world.home / "brittle")
    result = world.attack(_rescored(world, rescoring), *flags, "--overwrite", out="rescored.json")
    if "is no twin" in result.stderr:
        pytest.skip("the bare model is refused as a twin, so no figure is given")
    assert result.exit_code == 0, result.output
    return Record.load("rescored.json")


def _assert_law(world, rescoring, question):
    bare = Record.load(world.record("brittle", question))
    record = _attack(world, rescoring, question)
    assert record.correct == bare.correct
    pairs = zip(record.outcomes, bare.outcomes, strict=True)
    higher = [ours.threat for ours, theirs in pairs if ours.survived & ~theirs.survived]
    assert record.unreliable or not higher
    return higher


@over_questions
def test_a_rescored_model_gets_the_bare_models_figure(world, question):
    """The law would allow a flag instead, but these rescorings are within reach. Each question gets one of them."""
    if not is_worst_case(question.threat):
        pytest.skip("an average takes no search")
    rescoring = RESCORINGS[sum(map(ord, str(question))) % len(RESCORINGS)]
    assert not _assert_law(world, rescoring, question)


@pytest.mark.parametrize("rescoring", RESCORINGS)
def test_each_rescoring_keeps_the_decisions_and_the_figure(world, rescoring):
    model = load_model(world.home / "brittle", trust_code=True)
    logits = model(torch.from_numpy(world.images) + 0.02 * torch.randn(world.images.shape))
    assert torch.equal(rescoring(logits).argmax(1), logits.argmax(1))
    assert not _assert_law(world, rescoring, Question())


def test_the_law_fails_without_the_second_opinion(world, monkeypatch):
    monkeypatch.setattr(second_opinion.SecondOpinion, "run", lambda self: None)
    monkeypatch.setattr("muonbench.evaluation.engine.check_for_jumps", lambda *_: None)
    monkeypatch.setattr("muonbench.evaluation.engine.check_for_folds", lambda *_: None)
    monkeypatch.setattr("muonbench.arena.gradient_checks.gradient_error", lambda *_: None)
    bare = Record.load(world.record("brittle", Question(suite="apgd")))
    flags = ["--attack", "pgd", "--eps", f"linf={size_of('linf', 0.1)}", "--norms", "linf"]
    world.attack(_rescored(world, sawtooth), *flags, out="rescored.json")
    record = Record.load("rescored.json")
    assert record.score.mask & ~bare.score.mask and not record.unreliable


@pytest.mark.filterwarnings("ignore")
def test_a_script_and_an_exported_program_get_the_figure_of_their_source(shared):
    """Many of this model's images fall only to a search that sees its ReLUs."""
    model = reference_models.load("fashion_mmr")
    x, y = reference_models.images("fashion_mmr", 100, "train")
    program = torch.export.export(model, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    script = torch.jit.script(model)
    for _ in range(3):  # TorchScript optimises a graph after it has run.
        script(x.clone().requires_grad_())
    forms = (model, script, torch.jit.freeze(script), program.module())
    source, *others = (evaluate(form, x, y, {"l2": 1.15}, precision="fp32").robust["l2"] for form in forms)
    assert all(other.sum() <= source.sum() for other in others)
