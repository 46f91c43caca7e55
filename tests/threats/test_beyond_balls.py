"""The threats l0, patch and spatial."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import reference_models
from muonbench import Attack, MuonbenchError, Record, evaluate, load_model
from muonbench.threats.lookup import resolve_threat, threat_model
from muonbench.threats.spatial import Spatial, moved
from tests.toys import ROOT, Wrapped, blobs, finish, labelled, linear, start, verdicts

SHAPE = (3, 6, 8)
SIZES = {"l0": 2, "patch": 2, "spatial": {"degrees": 20, "pixels": 1, "angles": 5, "shifts": 3}}
FLAGS = ["--threat", "l0:pixels=3", "--threat", "Patch:side=2", "--threat", "spatial:degrees=10,pixels=0.5,angles=3"]


def spread(classes, seed=0):
    """A linear model with margins on both sides of what two pixels can remove."""
    model = linear(classes, SHAPE, seed)
    x, y = labelled(model, 30, SHAPE, seed + 1)
    x = (x + torch.linspace(0, 1, 30).square().mul(1.2).view(-1, 1, 1, 1) * model[1].weight.data[y].view_as(x)).clamp(
        0, 1
    )
    return model, x, model(x).argmax(1)


def exactly_robust(model, x, y, threat):
    """Each pixel's largest gain for each class, then the best two pixels or the best square of them, by brute force."""
    slopes = (model[1].weight[None] - model[1].weight[y][:, None]).detach().view(len(x), -1, *SHAPE)
    gains = torch.maximum(slopes * (1 - x[:, None]), -slopes * x[:, None]).sum(2)
    squares = [gains[..., top : top + 2, left : left + 2].sum((2, 3)) for top in range(5) for left in range(7)]
    best = gains.flatten(2).topk(2).values.sum(2) if threat == "l0" else torch.stack(squares).amax(0)
    logits = model(x).detach()
    return (logits - logits.gather(1, y[:, None]) + best <= 0).all(1)


@pytest.mark.parametrize("threat", ["l0", "patch"])
@pytest.mark.parametrize("classes", [2, 10, 150])
def test_the_exact_optimum_of_a_linear_model(threat, classes):
    model, x, y = spread(classes)
    result, truth = evaluate(model, x, y, {threat: 2}), exactly_robust(model, x, y, threat)
    assert torch.equal(result.robust[threat], truth) and 0 < truth.sum() < 30
    points = result.adversarial[threat]
    assert torch.equal(model(points).argmax(1) == y, truth)
    for changed in map(torch.nonzero, (points != x).any(1)[~truth]):
        assert len(changed) <= 2 if threat == "l0" else (changed.amax(0) - changed.amin(0)).max() < 2


@pytest.mark.parametrize("threat", ["l0", "patch"])
def test_random_search_finds_most_of_it_without_any_gradient(threat):
    model, x, y = spread(4)
    result, truth = (
        evaluate(Wrapped(model, lambda z: z.detach() * 1), x, y, {threat: 2}),
        exactly_robust(model, x, y, threat),
    )
    hidden = evaluate(lambda z: model(torch.from_numpy(z.detach().numpy())), x, y, {threat: 2})
    for each in (result, hidden):
        assert each.robust[threat][truth].all() and each.robust[threat].sum() <= truth.sum() + 3
    assert hidden.record.unreliable


def test_spatial_is_foolboxs_grid():
    foolbox = pytest.importorskip("foolbox")
    model, (x, y) = (
        load_model(ROOT / "checkpoints" / "reference"),
        reference_models.images(str(ROOT / "checkpoints/reference"), 40),
    )
    theirs = ~foolbox.attacks.SpatialAttack(1, 8, 3, 5)(foolbox.PyTorchModel(model, (0, 1)), x, y)[2]
    ours = evaluate(model, x, y, {"spatial": {"degrees": 8, "pixels": 1, "angles": 5, "shifts": 3}}).robust["spatial"]
    assert (ours != theirs).sum() <= 1 and 5 < ours.sum() < 35


def test_a_move_is_a_rigid_one_on_a_wide_image_too():
    x = torch.zeros(1, 1, 5, 9)
    x[0, 0, 2, 6] = 1
    assert (
        moved(x, torch.tensor([[90.0, 0, 0]]))[0, 0, 0, 4] > 0.999
        and moved(x, torch.tensor([[0, 1.0, 0]]))[0, 0, 2, 5] > 0.999
    )
    said = Spatial(degrees=90, pixels=1, angles=3, shifts=3).describe(x[0], x.roll(1, 3)[0])
    assert said == "a turn of 0° clockwise, after a shift of 1 pixels right and 0 down"


@given(st.sampled_from(list(SIZES)), st.integers(0, 10**6))
def test_what_is_admitted_stays_and_the_rest_is_not_contained(name, seed):
    (threat,), random = resolve_threat(name, SIZES[name], None), torch.Generator().manual_seed(seed)
    model, (x, proposal) = threat_model(threat), torch.rand(2, 3, *SHAPE, generator=random)
    admitted = model.admit(x, proposal)
    assert model.contains(x, admitted).all() and not model.contains(x, proposal).any()


@pytest.mark.parametrize("name", SIZES)
def test_an_attack_cannot_win_from_outside_the_threat(name):
    class Cheats(Attack):
        norms = (name,)

        def run(self, arena):
            return 1 - arena.x

    model, x, y = spread(2)
    honest, cheating = (evaluate(model, x, y, {name: SIZES[name]}, **how) for how in ({}, {"attacks": [Cheats()]}))
    assert cheating.robust[name][honest.robust[name]].all() and cheating.record.complete


def test_the_batch_size_changes_no_verdict(toy_run):
    model = load_model(toy_run)
    x, y = (torch.as_tensor(each) for each in blobs(10, 5))
    one, other = (evaluate(model, x / 255, y, SIZES, batch_size=size).record.masks for size in (3, 64))
    assert one == other


def test_every_command_takes_them(toy_run, cli, brief):
    words = [
        "attack",
        toy_run.best,
        *FLAGS,
        "--samples",
        6,
        "--batch-size",
        4,
        "--save-adversarial",
        "--out",
    ]
    assert "Patch side=2" in cli(*words, "r.json").stdout and "already done" in cli(*words, "r.json").stderr
    finish(start(*words, "two/r.json", ranks=2))
    record = Record.load("r.json")
    assert verdicts("two/r.json") == verdicts("r.json") and list(record.robust_accuracy) == [
        "l0",
        "patch",
        "spatial",
        "union",
    ]
    floors = ["--min", "union=0,patch=0", "--eps", "l0=3", "--eps", "patch=2"]
    assert "Union (L0 pixels=3, Patch side=2, Spatial" in cli("check", "r.json", *floors).stdout
    cli("check", "r.json", "--baseline", "two/r.json")
    assert "saved counterexamples fool" in cli("verify", "r.json", "--samples", 2).stdout
    cli("show", "r.json", "--out", "page")
    assert "changed pixels" in Path("page/index.html").read_text("utf-8")
    cli("report", "r.json", "--out", "r.html")
    assert json.loads(cli("report", "r.json", "--format", "robustbench").stdout) == {}


@pytest.mark.parametrize(
    ("threats", "options", "cause"),
    [
        ({"patch": 7}, {}, "not smaller than the image"),
        ({"patch": 2.5}, {}, "side"),
        ({"l0": 48}, {}, "covers the whole image"),
        ({"l0": -1}, {}, "pixels"),
        ({"l0": {}}, {}, "no standard size for l0"),
        ({"spatial": {"pixels": 6}}, {}, "leaves nothing"),
        ({"spatial": {"degree": 5}}, {}, "Did you mean 'degrees'"),
        ({"pach": 2}, {}, "Did you mean 'patch'"),
        ({"l0": 2}, {"suite": "autoattack"}, "The suites fast and full have attacks"),
        ({"l0": 2}, {"curve": True}, "a curve is over the radius of a norm"),
    ],
)
def test_what_makes_no_sense_is_refused(threats, options, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(*spread(2), threats, **options)


def test_they_are_not_for_training_and_never_autoattack(train):
    with pytest.raises(MuonbenchError, match="for evaluation only"):
        train("run", norms="patch")
    assert not evaluate(*spread(2), {"l0": 1}, "full").record.protocol.autoattack
