"""Defences are broken or flagged, and sound models are neither flagged nor made to pay."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import defences
from benchmarks.defence_models import DEFENCES
from muonbench import Record, evaluate
from muonbench.attacks import unsigned_ascent
from muonbench.evaluation import engine, second_opinion
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

pytestmark = pytest.mark.usefixtures("brief")
CHEAP_ROWS = ("sawtooth", "router", "experts")
SHAPE = (1, 8, 8)
COARSE = linear(2, SHAPE, seed=1)
FINE = linear(4, SHAPE, seed=2)
GROUPS = torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in CHEAP_ROWS else pytest.mark.slow) for name in DEFENCES]
)
def test_a_defence_is_broken_or_flagged(name):
    outcome = defences.measure(name, samples=16 if name in CHEAP_ROWS else 50)
    assert outcome.holds and outcome.known < outcome.record.correct.bit_count()


class Router(nn.Module):
    """One linear model picks a group of classes, and another decides within it."""

    def __init__(self):
        super().__init__()
        self.coarse = COARSE
        self.fine = FINE

    def group(self, x):
        return self.coarse(x).argmax(1, keepdim=True)

    def forward(self, x):
        return self.fine(x).masked_fill(self.group(x) != GROUPS, -100.0)


class FrozenRouter(Router):
    @torch.no_grad()
    def group(self, x):
        return (self.coarse(x).diff().detach() > 0).long()


class OneByOne(Router):
    def forward(self, x):
        return torch.cat([Router.forward(self, image[None]) for image in x])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "threat"),
    [
        (Router, {"l2": 0.25}),
        (Router, {"l0": 2}),
        (FrozenRouter, {"linf": 0.04}),
        (OneByOne, {"linf": 0.04}),
        (lambda: torch.jit.trace(Router().eval(), torch.rand(2, *SHAPE)), {"linf": 0.04}),
    ],
    ids=["l2", "l0", "no_grad", "one by one", "TorchScript"],
)
def test_the_inner_attack_breaks_every_image_that_a_router_can_send_astray(build, threat):
    x, y = labelled(Router(), 8, SHAPE)
    (name,) = threat
    rerouted = ~evaluate(COARSE, x, GROUPS[y], threat).robust[name]
    attacks = ["inner-decisions:first_steps=4,steps=2"]
    result = evaluate(build(), x, y, threat, attacks=attacks)
    (survivors,) = result.record.outcomes[0].attacks.values()
    assert rerouted.any() and not any(survivors >> index & 1 for index in rerouted.nonzero()[:, 0].tolist())
    assert "jumps" in result.record.flags and result.record.unreliable


def test_a_randomised_router_has_its_jumps_found_under_eot(monkeypatch):
    monkeypatch.setattr(second_opinion.SecondOpinion, "run", lambda self: None)
    x, y = labelled(Router(), 8, SHAPE)
    for network, flags in ((Router(), ["jumps"]), (FINE, [])):
        noisy = Wrapped(network, lambda images: images + 0.01 * torch.randn_like(images))
        record = evaluate(noisy, x, y, {"linf": 0.01}, attacks=["pgd:steps=1"], eot=2).record
        assert [flag for flag in record.flags if flag != "clean"] == flags


def test_one_break_by_labels_alone_is_a_flag_and_the_attack_goes_on(monkeypatch):
    """The router leaves torch, and two other checks are put out of action, so nothing else can notice it."""
    monkeypatch.setattr(unsigned_ascent, "keep_going", lambda arena, rows, *_: arena.submit(rows, arena.x[rows]))
    monkeypatch.setattr(engine, "check_for_jumps", lambda *_: None)

    def model(x):
        group = COARSE(torch.from_numpy(x.detach().numpy())).argmax(1, keepdim=True)
        return FINE(x).masked_fill(group != GROUPS, -100.0)

    x, y = labelled(model, 24, SHAPE)
    result = evaluate(model, x, y, {"linf": 0.06}, attacks=["pgd:steps=10"])
    assert result.record.flags == ["masking"] and "sees only the predicted class" in result.warnings[0]
    assert (result.robust["linf"] & ~exactly_robust(COARSE, x, GROUPS[y], "linf", 0.06)).sum() <= 1


def test_a_weak_attack_on_a_sound_model_keeps_its_own_figure_and_gets_no_flag():
    result = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=["pgd:steps=1,step_size=0.01"])
    (own,) = result.record.outcomes[0].attacks.values()
    assert own == result.record.masks["linf"] and not result.record.flags
    assert any("the suite fast breaks some images" in note for note in result.record.notes)


def test_the_rounding_of_a_quantised_model_with_a_twin_is_no_jump():
    quantised = Wrapped(MODEL, lambda x: (15 * x).round() / 15, lambda logits: (8 * logits).round() / 8)
    x, y = labelled(quantised, 20)
    assert not evaluate(quantised, x, y, {"linf": 0.1}, gradients_from=MODEL).record.flags


class Counted(Wrapped):
    passes = 0

    def forward(self, x):
        Counted.passes += len(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: setattr(Counted, "passes", Counted.passes + len(gradient)))
        return super().forward(x)


@pytest.mark.parametrize(("side", "limit"), [(16, 2500), (224, 600)])
@pytest.mark.parametrize("members", [1, 3])
def test_a_sound_model_gets_every_check_within_the_budget_and_no_flag(side, limit, members, monkeypatch):
    network = convnet().eval()

    def ensemble(x):
        small = F.adaptive_avg_pool2d(x, 8)
        return sum(network(small.roll(shift, 3)).softmax(1) for shift in range(members)) / members

    x = F.interpolate(labelled(network, 8, (3, 8, 8))[0], side)
    y = ensemble(x).argmax(1)

    def counted():
        Counted.passes = 0
        radii = {norm: radius / 100 for norm, radius in RADII.items()}
        return evaluate(Counted(ensemble), x, y, radii, attacks=["pgd:steps=1", "race"]).record, Counted.passes

    record, with_checks = counted()
    monkeypatch.setattr(second_opinion.SecondOpinion, "run", lambda self: None)
    monkeypatch.setattr(engine.Evaluation, "_examine", lambda *_: None)
    assert limit / 2 < with_checks - counted()[1] <= limit and not record.unreliable
    assert {"gradients", "jumps", "folds", "unsigned-ascent", "labels-only"} <= set(record.checks)
    assert ("inner-decisions" in record.checks) == (members > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"]
)
def test_a_pretrained_model_gets_every_check_and_no_flag(source, shared, cli):
    """Downloads the weights. The radius is so small that most images survive, and are there to be checked."""
    pytest.importorskip("transformers" if source.startswith("hf:") else "timm")
    cli("import", source, "--dataset", shared / "data" / "imagenet-sample" / "labels.csv", "--out", "m")
    threat = ["--norms", "linf", "--eps", "linf=1/10000", "--attack", "pgd:steps=3", "--precision", "fp32"]
    cli("attack", "m", *threat, "--samples", 8, "--out", "r.json")
    record = Record.load("r.json")
    assert not record.flags and record.checks == ["gradients", "jumps", "folds", "unsigned-ascent", "labels-only"]
