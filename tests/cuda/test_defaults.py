"""What is chosen for an accelerator: its batch sizes, its layout, and when to compile."""

import pytest
import torch
from torch import nn

from muonbench import evaluate
from muonbench.arena.probe import PROBED
from muonbench.runtime import layout
from muonbench.runtime.frozen import FrozenCopy
from tests.toys import RADII, exactly_robust, labelled, linear, seeded

pytestmark = pytest.mark.gpu
MOST_BATCH_SIZES = 10
"""Five for the attack, and as many small ones at which the model is probed before it."""


def small_cnn():
    return seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(8, 5))).eval()


@pytest.mark.parametrize("attack", ["race", "pgd:steps=20", pytest.param("autoattack", marks=pytest.mark.slow)])
def test_an_attack_keeps_to_a_few_batch_sizes_and_reaches_the_optimum(attack, device, brief):
    model = linear()
    x, y = labelled(model, 100)
    sizes = {"cpu": set(), device: set()}
    results = {}
    for where, seen in sizes.items():
        with model.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.add(len(inputs[0]))):
            options = {"attacks": [attack], "batch_size": 256, "precision": "fp32", "device": where}
            results[where] = evaluate(model, x, y, {"linf": RADII["linf"]}, **options)
    assert len(sizes[device]) <= MOST_BATCH_SIZES
    larger = {where: {size for size in seen if size > PROBED} for where, seen in sizes.items()}
    assert larger[device] <= {64, 128, 256} and not larger["cpu"] <= {64, 128, 256}
    truth = exactly_robust(model, x, y, "linf", RADII["linf"])
    assert results[device].robust["linf"][truth].all()
    assert attack != "race" or torch.equal(results[device].robust["linf"], truth)


@pytest.mark.parametrize(
    ("compile", "is_long", "expected"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_an_attack_compiles_when_it_is_long_or_asked_to(compile, is_long, expected, cuda_only, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda model, **_: compiled.append(model) or model)
    if is_long:
        monkeypatch.setattr("muonbench.runtime.compiled._COMPILE_SECONDS", 0)
    model = linear()
    x, y = labelled(model, 4)
    result = evaluate(model, x, y, {"linf": RADII["linf"]}, attacks=["race"], device="cuda", compile=compile)
    assert bool(compiled) == result.record.environment["compile"] == expected
    assert torch.equal(result.robust["linf"], exactly_robust(model, x, y, "linf", RADII["linf"]))


@pytest.mark.parametrize("channels_last_is_faster", [True, False])
def test_in_fp32_the_faster_layout_is_taken(channels_last_is_faster, device, train, monkeypatch):
    timed = layout.seconds_for_a_pass
    layouts = []

    def rigged(frozen, images):
        assert timed(frozen, images) > 0
        return float(frozen.channels_last != channels_last_is_faster)

    forward = FrozenCopy.forward
    monkeypatch.setattr(layout, "seconds_for_a_pass", rigged)
    monkeypatch.setattr(FrozenCopy, "forward", lambda self, x: layouts.append(self.channels_last) or forward(self, x))
    evaluate(small_cnn(), *labelled(small_cnn(), 4), {"linf": 0.01}, attacks=["race"], device=device, precision="fp32")
    assert layouts[-1] == channels_last_is_faster
    layouts.clear()
    brief_run = {"norms": "linf", "epochs": 1, "train_samples": 8, "val_samples": 2, "val_steps": 1}
    train("run", device=device, precision="fp32", compile=False, **brief_run)
    assert layouts[-1] == channels_last_is_faster
