"""One training step: its attack, its schedule and its options."""

import pytest
import torch
import torch.nn.functional as F
from pyautoattack.autopgd_base import APGDAttack

from muonbench import load_model
from muonbench.attacks.apgd_step import Stepper
from muonbench.runtime.device import Runtime
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.apgd import FIRST_SPARSITY, FixedAscent
from muonbench.training.learner import Learner
from muonbench.training.sampler import NormSampler
from tests.toys import THREATS, weights


@pytest.mark.parametrize("norm", THREATS)
def test_the_training_attack_reaches_pyautoattacks_loss(norm, toy_run, images):
    model, (x, y), radius = load_model(toy_run), images, THREATS[norm]
    points, _, fooled = FixedAscent(model, Stepper(get_norm(norm), radius, 10, share=FIRST_SPARSITY), CPU)(x, y, x, y)
    reference = APGDAttack(model, n_iter=10, norm=get_norm(norm).reference_name, eps=radius, device="cpu")
    reference.init_hyperparam(x)
    theirs = reference.attack_single_run(x, y, x_init=x)[0]
    assert F.cross_entropy(model(points), y) >= 0.97 * F.cross_entropy(model(theirs), y)
    assert get_norm(norm).size((points - x).flatten(1)).max() <= radius * (1 + 1e-5)
    assert torch.equal(fooled, model(points).argmax(1) != y) or fooled.sum() > (model(points).argmax(1) != y).sum()


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [("piecewise", 0, [1, 0.1, 0.01]), ("cosine", 0, [1, 0.75, 0.25]), ("constant", 0.5, [1 / 12, 0.75, 1])],
)
def test_every_parameter_group_follows_the_schedule(schedule, warmup, factors, plan):
    own = plan(schedule=schedule, warmup=warmup, epochs=3, lr=0.5, opt={"aux_lr": 0.01})
    learner = Learner(own, CPU)
    for number, factor in zip((0, 8, 16), factors, strict=True):
        step(learner, own, number)
        rates = [group["lr"] for group in learner.optimizer.param_groups]
        assert rates == pytest.approx([factor * rate for rate in (0.01, 0.5, 0.01, 0.01)])


@pytest.mark.parametrize("options", [{"optimizer": "sam"}, {"awp": 0.01}, {"optimizer": "sam", "awp": 0.01}])
def test_extra_passes_update_batchnorm_once(options, plan):
    buffers = []
    for own in (plan(), plan(**options)):
        step(Learner(own, CPU), own)
        buffers.append(dict(own.model.named_buffers()))
    torch.testing.assert_close(*buffers, atol=0, rtol=0)


def test_accumulation_leaves_the_step_unchanged(plan):
    vit = {"arch": "timm:vit_tiny_patch16_224", "arch_opt": {"depth": 1, "patch_size": 4}, "optimizer": "sgd"}
    plans = [plan(**vit, accumulate=parts) for parts in (1, 4)]
    for own in plans:
        step(Learner(own, CPU), own)
    torch.testing.assert_close(*(own.model.state_dict() for own in plans), atol=1e-4, rtol=0)


def test_norms_are_drawn_in_proportion_to_their_error():
    for choice, share in (("error", 0.25), ("uniform", 0.5)):
        sampler = NormSampler(2, choice, 32, 0)
        sampler.observe([90_000, 30_000], [100_000, 100_000])
        assert sum(sampler.choose(number)[0] for number in range(2000)) / 2000 == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    "extra",
    [{"ema": 0.9}, {"awp": 0.01}, {"label_smoothing": 0.1}, {"trades": 6}, {"norm_choice": "max"}],
    ids=lambda extra: next(iter(extra)),
)
def test_each_option_changes_the_result(extra, train):
    assert weights(train("a", train_samples=64, epochs=1, **extra).last) != weights(
        train("b", train_samples=64, epochs=1).last
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "sam", "timm:lion"])
def test_the_options_combine_with_every_optimizer(optimizer, train):
    extras = {"ema": 0.5, "awp": 0.005, "label_smoothing": 0.1, "trades": 1, "norm_choice": "max", "logit_pairing": 1}
    rows = train("run", optimizer=optimizer, lr=0.02, **extras).metrics
    assert rows[1]["train_loss"] < rows[0]["train_loss"] and rows[0]["share_l1"] == rows[0]["share_linf"] == 1


CPU = Runtime(torch.device("cpu"))


def step(learner, own, number=0):
    ids = torch.arange(32)
    return learner.step(number, own.training.take(ids), own.training.labels[ids], [0])
