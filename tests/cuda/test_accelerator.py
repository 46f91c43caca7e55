"""The CUDA path: what a CPU can check of it, and the tests that need a GPU."""

import json
import sys

import pytest
import torch

from muonbench import Muon, evaluate, load_model
from muonbench.attacks.apgd_step import Stepper
from muonbench.data.augment import Augmentation
from muonbench.data.npz import read_npz
from muonbench.models.classifier import build_network
from muonbench.runtime.backends import true_fp32, without_tf32
from muonbench.runtime.captured import Captured
from muonbench.runtime.compiled import Compiled
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import FrozenCopy
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.apgd import FixedAscent
from muonbench.training.learner import Learner
from muonbench.training.plan import make_plan
from muonbench.training.run import resolve_recipe
from tests.toys import RADII, THREATS, TINY, exactly_robust, labelled, linear

norms = pytest.mark.parametrize("norm", THREATS)
META = torch.device("meta")


def training_attack(model, norm, steps, runtime):
    searched = Compiled(model, runtime) if runtime.compile else model
    return FixedAscent(searched, Stepper(get_norm(norm), THREATS[norm], steps), runtime)


class OnMeta(Runtime):
    def autocast(self):
        return torch.autocast("cpu", enabled=False)


@pytest.fixture
def batch(toy_data):
    images = read_npz(toy_data, "test").images
    return images.take(torch.arange(48)), images.labels


@norms
def test_the_training_attack_reads_no_value_back(norm):
    """A tensor on `meta` has no values, so any host sync raises."""
    model = FrozenCopy(build_network("wrn-10-1", {}, 4, (1, 8, 8))).to(META)
    x, y = torch.empty(4, 1, 8, 8, device=META), torch.empty(4, dtype=torch.long, device=META)
    assert training_attack(model, norm, 2, OnMeta(META))(x, y, x, y)[0].shape == x.shape


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "sam"])
def test_a_whole_step_reads_no_value_back(optimizer, toy_data):
    extras = {"ema": 0.9, "awp": 0.01, "trades": 1, "norm_choice": "max", "logit_pairing": 1, "norms": "linf,l2"}
    plan = make_plan(resolve_recipe(None, TINY | extras | {"dataset": toy_data, "optimizer": optimizer}))
    learner = Learner(plan, OnMeta(torch.device("cpu")))
    for model in (learner.model, learner.frozen, learner.average):
        for tensor in (*model.parameters(), *model.buffers()):
            moved = tensor.detach().to(META)
            torch.utils.swap_tensors(
                tensor,
                torch.nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else moved,
            )
    x, y = next(plan.training.stream(torch.arange(32)[None], Augmentation(1), META, 0))
    assert learner.step(0, x, y, [0, 1])[0].device == META


@norms
def test_the_attack_step_compiles_without_a_graph_break(norm, toy_run, batch, monkeypatch):
    compile, (x, y) = torch.compile, batch
    monkeypatch.setattr(
        torch, "compile", lambda part, **options: compile(part, backend="eager", fullgraph=True, **options)
    )
    torch.compiler.reset()
    model = FrozenCopy(load_model(toy_run), subpixel=False)
    eager, compiled = (
        training_attack(model, norm, 1, Runtime(x.device, compile=flag))(x, y, x, y) for flag in (False, True)
    )
    torch.testing.assert_close(eager[1], compiled[1], atol=1e-3, rtol=0)


def test_a_bf16_search_gives_fp32s_verdicts(toy_run, batch):
    model = load_model(toy_run)
    exact, quick = (evaluate(model, *batch, THREATS, attacks=["race"], precision=name) for name in ("fp32", "bf16"))
    assert quick.record.environment["precision"] == "bf16" and quick.record.masks == exact.record.masks
    assert not quick.warnings


def test_bf16_training_learns_as_fp32_does(train, toy_run):
    rows = train("run", epochs=8, precision="bf16").metrics
    assert rows[-1]["train_loss"] == pytest.approx(toy_run.metrics[-1]["train_loss"], rel=0.1)


@pytest.mark.gpu
@norms
@pytest.mark.parametrize(
    "suite", ["fast", *(pytest.param(name, marks=pytest.mark.slow) for name in ("apgd", "autoattack"))]
)
def test_gpu_attacks_reach_the_exact_optimum(norm, suite, device):
    if suite != "fast" and "tests.cuda.simulator" in sys.modules:
        pytest.skip("minutes of work on the simulator")
    model = linear()
    x, y = labelled(model, 40)
    result = evaluate(model, x, y, {norm: RADII[norm]}, suite, device=device)
    truth = exactly_robust(model, x, y, norm, RADII[norm])
    assert result.robust[norm][truth].all() and result.robust[norm].sum() <= truth.sum() + (suite == "autoattack")


@pytest.mark.gpu
@norms
def test_gpu_graph_replays_what_the_eager_attack_does(norm, toy_run, batch, cuda_only):
    runtime = Runtime.choose("cuda", "fp32", compile=True)
    model, (x, y) = FrozenCopy(load_model(toy_run).cuda()), (tensor.cuda() for tensor in batch)
    captured, eager = (
        Captured(training_attack(model, norm, 3, runtime)),
        training_attack(model, norm, 3, Runtime(runtime.device)),
    )
    for images, labels in ((x, y), (x.flip(0), y.flip(0))):
        losses = (attack(images, labels, images, labels)[1].mean() for attack in (captured, eager))
        torch.testing.assert_close(*losses, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_gpu_step_makes_no_host_sync(toy_data, cuda_only):
    plan, runtime = make_plan(resolve_recipe(None, TINY | {"dataset": toy_data})), Runtime.choose("cuda")
    learner, (x, y) = (
        Learner(plan, runtime),
        next(plan.training.stream(torch.arange(32)[None], Augmentation(1), runtime.device, 0)),
    )
    learner.step(0, x, y, [0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = learner.step(1, x, y, [0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
def test_gpu_training_learns_and_says_what_ran(train, cli, device):
    run = train("run", epochs=8, device=device)
    assert run.metrics[-1]["val_clean"] > 0.7
    printed = cli("attack", run.best, "--attack", "race", "--norms", "linf", "--device", device, "--json").stdout
    environment = json.loads(printed)["environment"]
    assert environment["precision"] == Runtime.choose(device).precision and environment["tf32"] is False


@pytest.mark.gpu
def test_gpu_verdicts_are_in_true_fp32(cuda_only):
    matrix = torch.randn(512, 512, device="cuda")
    with without_tf32():  # Undoes the next line after the test.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with torch.autocast("cuda"), true_fp32(matrix.device):
            assert ((matrix @ matrix) - (matrix.double() @ matrix.double())).abs().max() < 1e-3


@pytest.mark.gpu
def test_gpu_muon_matches_the_cpus(device):
    gradient, weights = torch.randn(32, 8, 3, 3), [torch.zeros(32, 8, 3, 3, device=d) for d in ("cpu", device)]
    for weight in weights:
        weight.grad = gradient.to(weight.device)
        Muon([weight], lr=1).step()
    torch.testing.assert_close(weights[0], weights[1].cpu(), atol=5e-3, rtol=0)
