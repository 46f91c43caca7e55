"""What `harden` does to the model of --init: the fitted layers, the anchor, the strength, and the closing figures."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from muonbench import evaluate, load_model, register_architecture, register_objective
from muonbench.formats.manifest import Manifest
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.training.fitting import fit_initial
from muonbench.training.learner import Learner
from muonbench.training.plan import make_plan
from muonbench.training.run import resolve_recipe
from tests.toys import blobs, seeded, weights

CPU = Runtime(torch.device("cpu"))


@pytest.fixture
def other_classes():
    x, y = blobs(400, 0, classes=3)
    np.savez("three.npz", x_train=x[:352], y_train=y[:352], x_test=x[352:], y_test=y[352:])
    return "three.npz"


def test_a_new_head_is_fitted_and_a_trained_one_is_kept(plan, toy_run, other_classes):
    fresh = plan(init=toy_run.last, dataset=other_classes, fit_head=True)
    fit_initial(fresh, CPU)
    held_out = fresh.validation
    assert (fresh.model(held_out.take(torch.arange(len(held_out)))).argmax(1) == held_out.labels).float().mean() > 0.9

    kept = plan(init=toy_run.last, fit_head=True)
    fit_initial(kept, CPU)
    assert all(map(torch.equal, kept.model.state_dict().values(), load_model(toy_run.last).state_dict().values()))


def test_the_smoothed_stem_is_the_best_copy_of_the_old_one_under_noise(plan, toy_run):
    """The Wiener filter is the least-squares map from noisy patches to the old outputs for the clean ones."""
    smoothed = plan(init=toy_run.last, norms="linf", eps={"linf": 0.05}, smooth_stem=4, train_samples=128)
    old = copy_of(smoothed.model)
    fit_initial(smoothed, CPU)
    before, after = (next(m for m in each.modules() if isinstance(m, nn.Conv2d)) for each in (old, smoothed.model))
    inputs = old.normalize(smoothed.training.take(torch.arange(128)))
    patches = F.unfold(inputs, before.kernel_size, padding=before.padding, stride=before.stride).mT.flatten(0, 1)
    patches = patches.repeat(100, 1)
    noisy = patches + 4 * 0.05 / old.normalize.std.mean() * seeded(lambda: torch.randn_like(patches))
    best = torch.linalg.lstsq(noisy, patches @ before.weight.flatten(1).T).solution.T
    assert (after.weight.flatten(1) - best).norm() < 0.03 * best.norm() < (before.weight.flatten(1) - best).norm()


@pytest.mark.parametrize("objective", ["cross-entropy", "trades"])
def test_the_anchor_adds_the_drift_of_the_features(objective, plan, toy_run, images):
    def learner(anchor):
        options = {"init": toy_run.last, "norms": "linf", "objective": objective, "anchor": anchor}
        return Learner(plan(**options), CPU)

    def features(model, points):
        seen = []
        head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
            model(points)
        return seen[0]

    anchored = learner(2)
    losses = [each.backward(each.parts(*images, [], ("key",))) for each in (anchored, learner(0))]
    target = features(load_model(toy_run.last), images[0])
    drift = (features(anchored.model, images[0]) - target).square().mean() / target.var(0, correction=0).mean()
    assert drift > 0 and float(losses[0] - losses[1]) == pytest.approx(2 * float(drift), rel=1e-3)


@pytest.mark.parametrize("strength", [0.5, 1.5])
def test_the_strength_scales_the_attack_and_keeps_it_in_the_box(strength, plan, images, registries):
    seen = []

    @register_objective("watched")
    def watched(model, images, labels, adversary):
        seen.append(adversary(images, labels))
        return F.cross_entropy(model(seen[-1]), labels)

    Learner(plan(objective="watched", norms="linf", eps={"linf": 0.1}, strength=strength), CPU).step(0, *images, [0])
    assert (seen[0] - images[0]).abs().max() == pytest.approx(0.1 * strength)
    assert torch.equal(seen[0], seen[0].clamp(0, 1))


def test_the_rate_of_harden_goes_by_batch_norm_unless_it_is_given(toy_run, toy_data, registries):
    def rate(init, **options):
        given = {"init": init, "dataset": toy_data, "eps": {"linf": 0.1, "l1": 1}} | options
        return make_plan(resolve_recipe("harden", given)).recipe.lr

    @register_architecture("flat")
    def flat(classes, shape):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))

    torch.save(flat(4, None).state_dict(), "flat.pt")
    assert rate(toy_run.last) == 0.006
    assert rate("flat.pt", arch="flat") == 0.0015
    assert rate(toy_run.last, lr=0.1) == 0.1
    assert rate(toy_run.last, optimizer="sgd") == 0.05


def test_a_run_ends_with_what_fast_finds_before_and_after(train, plan, toy_run, caplog):
    caplog.set_level(logging.INFO, "muonbench")
    options = {"init": toy_run.last, "norms": "linf", "eps": {"linf": 0.2}, "epochs": 1, "precision": "fp32"}
    run = train("run", **options)
    held_out = plan(init=toy_run.last).validation
    x = held_out.take(torch.arange(len(held_out)))
    for name, model in {"Before": toy_run.last, "After": run.best}.items():
        record = evaluate(model, x, held_out.labels, options["eps"], precision="fp32").record
        printed = re.search(rf"{name} +([\d.]+) +([\d.]+)", caplog.text).groups()
        assert printed == (f"{100 * record.clean_accuracy:.1f}", f"{100 * record.score.share:.1f}")


def test_a_new_head_is_measured_as_fitted_and_inside_the_mask(train, toy_run, other_classes, caplog):
    """In one pixel, this radius breaks few images. Without the mask it would break all."""
    caplog.set_level(logging.INFO, "muonbench")
    corner = np.zeros((8, 8), np.uint8)
    corner[0, 0] = 255
    Image.fromarray(corner).save("mask.png")
    options = {"norms": "linf", "eps": {"linf": 0.45}, "mask": "mask.png", "epochs": 1, "train_samples": 64}
    train("run", init=toy_run.last, dataset=other_classes, precision="fp32", **options)
    clean, robust = map(float, re.search(r"Before +([\d.]+) +([\d.]+)", caplog.text).groups())
    assert clean > 90 and robust > 50


@pytest.mark.slow
def test_a_compiled_model_keeps_its_anchor(plan, toy_run, images, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend="aot_eager"))

    def losses(runtime, anchor):
        learner = Learner(plan(init=toy_run.last, norms="linf", adversary="few-step", anchor=anchor), runtime)
        return [float(learner.step(step, *images, [0])[0]) for step in range(2)]

    compiled = Runtime(CPU.device, compile=True)
    assert losses(compiled, 0) != losses(compiled, 3) == pytest.approx(losses(CPU, 3), rel=1e-3)


def test_a_stopped_run_finds_its_anchor_again(train, toy_run, other_classes):
    options = {"init": toy_run.last, "dataset": other_classes, "norms": "linf", "train_samples": 64, "compare": False}
    options |= {"anchor": 3, "smooth_stem": 4, "fit_head": True, "precision": "fp32"}

    def stop(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("stopped", callbacks=[stop], **options)
    assert weights(train("stopped", **options).last) == weights(train("whole", **options).last)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_bare_backbone_is_hardened_without_a_doubt(classes, cli):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=4
    )
    seeded(lambda: transformers.AutoModel.from_config(config)).save_pretrained("backbone")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("backbone")
    for number in range(40):
        colour = ("red", "blue", "green")[number % classes]
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8 + number), colour).save(f"photos/{colour}/{number}.png")
    words = ["--dataset", "photos", "--image-size", 8, "--norms", "linf", "--eps", "linf=1/255", "--epochs", 1]
    printed = cli(
        "train", "--recipe", "harden", "--init", "backbone", *words, "--workers", 0, "--no-compare", "--out", "run"
    )
    manifest = Manifest.load("run/best/manifest.json")
    assert (manifest.classes, manifest.clean_accuracy, manifest.flags, manifest.warnings) == (classes, 1, [], [])
    assert "Warning" not in printed.stderr
