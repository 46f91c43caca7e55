"""Certificates from training to the gate."""

import json
from pathlib import Path

import pytest
import torch

import muonbench
from muonbench import Certifier, MuonbenchError, NotAvailable, Record, evaluate
from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.models.classifier import build_network
from tests.toys import RADII, Wrapped, exactly_robust, labelled, linear

CERTIFIED = {"arch": "lipschitz-cnn", "objective": "certified", "norms": "l2", "epochs": 3}


@pytest.mark.parametrize(("optimizer", "orthogonal"), [("sgd", True), ("adamw", False), ("sam", True), ("soap", False)])
def test_every_optimizer_trains_for_certificates(optimizer, orthogonal, train):
    run = train(
        "run", **CERTIFIED | {"epochs": 2}, optimizer=optimizer, arch_opt={"width": 8, "orthogonal": orthogonal}
    )
    first, last = run.metrics
    assert run.info.recipe["select"] == "certified" and "val_union" not in last
    assert last["train_loss"] < first["train_loss"] and last["val_certified"] <= last["val_clean"]


def test_a_bracket_is_stored_gated_and_verified(train, cli, refused):
    run = train("run", **CERTIFIED | {"epochs": 8}, lr=0.1, opt={"aux_lr": 0.03})
    printed = cli("attack", run.best, "--norms", "l2", "--certify", "--out", "r.json").stdout
    record = Record.load("r.json")
    share = record.metrics["certified"].share
    assert 0.25 < share <= record.score.share < record.clean_accuracy and f"{100 * share:.2f}" in printed
    cli("check", "r.json", "--min", "certified=25")
    cli("check", "r.json", "--min", f"certified={100 * share + 1}", code=1)
    assert "Certified" in cli("report", "r.json").stdout and "0 of the" in cli("verify", "r.json", "--seed", "0").stdout

    forged = evaluate(muonbench.load_model(run.best), *_test_images(run), {"l2": 0.45}).record.outcomes[0].survived
    assert forged != record.outcomes[0].certified
    record.outcomes[0].certified = forged & record.outcomes[0].survived
    record.save("forged.json")
    assert "could not be proved again" in cli("verify", "forged.json", "--seed", "0", code=1).stdout

    cli("attack", run.best, "--norms", "l2", "--out", "plain.json")
    refused("--certify", "check", "plain.json", "--min", "certified=1")
    refused("ball", "attack", run.best, "--threat", "l0:pixels=1", "--certify")
    assert json.loads(Path("plain.json").read_text())["outcomes"][0]["certified"] is None


def _test_images(run):
    from muonbench.data.npz import read_npz

    images = read_npz(Path(muonbench.load_model(run.best).manifest.dataset), "test").images
    return images.take(torch.arange(len(images))), images.labels


def test_the_objective_needs_a_network_with_a_bound(train):
    with pytest.raises(MuonbenchError, match="lipschitz-cnn"):
        train("run", objective="certified", norms="l2")


def test_attention_is_not_available_and_never_zero():
    vit = build_network("small-vit", {"depth": 1, "width": 6}, 3, (1, 8, 8)).eval()
    result = evaluate(vit, *labelled(vit, 4, (1, 8, 8)), {"l2": 0.01}, attacks=["pgd:steps=1"], certify=True)
    assert result.certified == {} and "not available: no bound is known for" in result.warnings[-1]


def test_a_certified_image_that_is_fooled_stops_the_run(registries):
    @muonbench.register_certifier("credulous")
    class Credulous(Certifier):
        def certify(self, images, labels, norm, radius):
            return torch.ones_like(labels, dtype=torch.bool)

    model = Wrapped(linear(), lambda x: x.sqrt().square())
    with pytest.raises(MuonbenchError, match="credulous proved images that were fooled"):
        evaluate(model, *labelled(model), {"l2": RADII["l2"]}, attacks=["race"], certify=True)


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("method", ["__init__", "prove"])
@pytest.mark.parametrize(
    ("error", "words"),
    [(MemoryError(), "ran out of memory"), (NotAvailable("it is late"), "it is late"), (KeyError(7), "KeyError: 7")],
)
def test_the_attack_is_kept_when_no_certifier_can_finish(method, error, words, monkeypatch):
    for kind in (Lipschitz, LinearBounds):
        monkeypatch.setattr(kind, method, raising(error))
    x, y = labelled(linear())
    result = evaluate(linear(), x, y, {"linf": RADII["linf"]}, attacks=["race"], certify=True)
    assert torch.equal(result.robust["linf"], exactly_robust(linear(), x, y, "linf", RADII["linf"]))
    assert result.certified == {} and result.record.flags == ["no certificate"] and words in result.warnings[-1]


def test_a_certifier_that_gives_up_late_loses_its_proofs_to_the_next(monkeypatch):
    def credulous_and_then_out_of_memory(self, images, labels, norm, radius):
        if radius > RADII["linf"] + 1e-3:
            raise MemoryError
        return torch.ones_like(labels, dtype=torch.bool)

    monkeypatch.setattr(Lipschitz, "prove", credulous_and_then_out_of_memory)
    x, y = labelled(linear())
    result = evaluate(linear(), x, y, RADII, attacks=["race"], certify=True)
    assert torch.equal(result.certified["linf"], exactly_robust(linear(), x, y, "linf", RADII["linf"]))
    assert not result.record.flags and "lipschitz could not finish" in result.record.notes[-1]


def test_a_certifier_that_runs_out_of_memory_gets_fewer_images(registries):
    @muonbench.register_certifier("frugal")
    class Frugal(Certifier):
        def certify(self, images, labels, norm, radius):
            if len(images) > 5:
                raise MemoryError
            return exactly_robust(linear(), images, labels, "linf", radius)

    model = Wrapped(linear(), lambda x: x.square().sqrt())
    x, y = labelled(model)
    result = evaluate(model, x, y, {"linf": RADII["linf"]}, attacks=["pgd:steps=1"], certify=True)
    assert torch.equal(result.certified["linf"], exactly_robust(linear(), x, y, "linf", RADII["linf"]))
