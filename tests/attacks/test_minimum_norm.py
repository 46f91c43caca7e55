"""`--curve`: each sample's smallest perturbation."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from scipy.optimize import brentq

from benchmarks import reference_models
from muonbench import MuonbenchError, Record, assert_robust, evaluate, load_model
from muonbench.data.npz import read_npz
from muonbench.formats.masks import members
from muonbench.threats.norm import get_norm
from tests.toys import RADII, ROOT, THREATS, best_gain, labelled, linear


def exact_distance(model, x, label, norm, radius):
    weight, bias = (parameter.detach().double().numpy() for parameter in model[1].parameters())
    point, nearest = x.flatten().double().numpy(), math.inf
    for other in (weight @ point + bias).argsort()[-2::-1]:
        slope = weight[other] - weight[label]

        def lead(size, slope=slope, other=other):
            return slope @ point + bias[other] - bias[label] + (best_gain(slope, point, norm, size) if size else 0)

        if lead(min(radius, nearest)) > 0:
            nearest = brentq(lead, 0, min(radius, nearest), rtol=1e-4)
    return nearest


@pytest.mark.parametrize("classes", [2, 5, 30])
@pytest.mark.parametrize("norm", RADII)
def test_distances_on_a_linear_model_are_exact(norm, classes):
    model, radius = linear(classes), RADII[norm] * 1.5
    x, y = labelled(model, 12, seed=1)
    truth = torch.tensor([exact_distance(model, *each, norm, radius) for each in zip(x, y.tolist(), strict=True)])
    y[0], truth[0] = (y[0] + 1) % classes, 0
    distance = evaluate(model, x, y, {norm: radius}, attacks=["race"], curve=True).distance[norm]
    assert truth[1:].isfinite().any()
    torch.testing.assert_close(distance, truth.float(), rtol=0.01, atol=0)


def test_each_distance_is_that_of_a_counterexample_and_agrees_with_every_radius(toy_run, toy_data, brief):
    model, images = load_model(toy_run), read_npz(toy_data, "test").images
    x, y = images.take(torch.arange(48)), images.labels
    threats = {norm: [radius / 2, radius, 2 * radius] for norm, radius in THREATS.items()}
    result = evaluate(model, x, y, threats, attacks=["pgd:steps=1"], curve=True)
    for norm, distance in result.distance.items():
        found, points = distance.isfinite(), result.adversarial[norm]
        torch.testing.assert_close(get_norm(norm).size((points - x).flatten(1))[found], distance[found])
        assert torch.equal(model(points).argmax(1) != y, found)
    for entry in result.record.outcomes:
        assert (
            members(entry.survived)
            == (result.distance[entry.norm] > float(entry.threat.radius)).nonzero()[:, 0].tolist()
        )
    result.save("r.json")
    assert Record.load("r.json") == result.record
    result.record.outcomes[-1].distance[members(result.record.outcomes[-1].fooled)[0]] = math.inf
    result.save("r.json")
    with pytest.raises(MuonbenchError, match="distances and its masks disagree"):
        Record.load("r.json")


def test_the_median_is_printed_reported_and_gated(toy_run, cli, refused):
    words = ["attack", toy_run.best, "--attack", "race", "--norms", "l2", "--eps", "l2=3", "--out"]
    assert "Median L2 distance" in cli(*words, "r.json", "--curve").stdout
    median = Record.load("r.json").median_distance["l2"]
    tables = json.loads(cli("report", "r.json", "--format", "json", "--tables", "distance", "--figures", "f").stdout)
    assert tables["tables"][0]["rows"][0][1] == f"{median:.4g}" and Path("f/radius.png").is_file()
    cli("check", "r.json", "--min-distance", f"l2={0.99 * median:.5f}")
    assert "under the floor" in cli("check", "r.json", "--min-distance", f"l2={1.01 * median:.5f}", code=1).stdout
    with pytest.raises(AssertionError, match="median distance"):
        assert_robust("r.json", min_distance={"l2": 2.9})
    refused("beyond the attacked radius", "check", "r.json", "--min-distance", "l2=4")
    refused("its --curve", *words, "r.json")
    cli(*words, "plain.json")
    refused("--curve", "check", "plain.json", "--min-distance", "l2=0.1")


@pytest.mark.parametrize("norm", RADII)
def test_the_median_is_no_larger_than_fmns(norm, shared):
    from benchmarks.curves import compare

    ours, theirs, _ = compare("cifar10_resnet2b", norm, 32 if norm == "l1" else 16)
    assert ours <= 1.005 * theirs  # Both often find the same point, and then rounding decides.


def test_a_curve_without_any_radius_finds_its_own_range():
    model = linear()
    result = evaluate(model, *labelled(model, 40), {"linf": None, "l1": None}, curve=True)
    for norm, distances in result.distance.items():
        end = result.record.headline[norm].threat.radius
        assert distances.isfinite().float().mean() >= 0.9 > (distances < float(end) / 2.6).float().mean()


def test_a_far_curve_is_as_low_as_plain_attacks_along_it():
    folder = str(ROOT / "checkpoints/reference")
    model, (x, y) = reference_models.load(folder), reference_models.images(folder, 40)
    distances = evaluate(model, x, y, {"l1": 60}, curve=True).distance["l1"]
    for radius in (5, 9):
        assert (distances > radius).sum() <= evaluate(model, x, y, {"l1": radius}, attacks=["race"]).robust[
            "l1"
        ].sum() + 1


def test_a_nan_that_only_the_curves_race_meets_leaves_no_image_robust(monkeypatch):
    def proposes_nan(arena):
        arena.submit(arena.rows, torch.full_like(arena.x, torch.nan))

    monkeypatch.setattr("muonbench.attacks.minimum_norm._RaceForNearer", lambda **_: SimpleNamespace(run=proposes_nan))
    folder = str(ROOT / "checkpoints/reference")
    record = evaluate(folder, *reference_models.images(folder, 8), {"l2": None}, attacks=["race"], curve=True).record
    (entry,) = record.outcomes
    assert entry.curve_radius and entry.errored and not entry.survived and not record.complete
