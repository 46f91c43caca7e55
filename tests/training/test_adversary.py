"""`muonbench.Adversary`."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from muonbench import Adversary, MuonbenchError, load_model
from muonbench.arena.losses import divergence
from muonbench.plugins import ADVERSARIES
from muonbench.threats.norm import get_norm
from tests.test_docs import write_files
from tests.toys import RADII, THREATS, Wrapped, best_gain, blobs, finish, labelled, linear, seeded, start

methods = pytest.mark.parametrize("method", ADVERSARIES.names())
norms = pytest.mark.parametrize("norm", RADII)


def network():
    def build():
        convs = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()]
        return nn.Sequential(*convs, nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, 4))

    return seeded(build)


def batch(count=16, seed=0):
    x, y = blobs(count, seed)
    return torch.from_numpy(x) / 255, torch.from_numpy(y)


def lengths(norm, change):
    return get_norm(norm).size(change.flatten(1))


def leads(model, x, y):
    logits = model(x)
    return logits.gather(1, 1 - y[:, None])[:, 0] - logits.gather(1, y[:, None])[:, 0]


@norms
@pytest.mark.parametrize("masked", [False, True])
def test_it_reaches_the_optimum_of_a_linear_model(norm, masked):
    model = linear(2)
    x, y = labelled(model, 6)
    mask = torch.rand(6, 4, 4, generator=torch.Generator().manual_seed(1)) < (0.5 if masked else 1)
    adversary = Adversary({norm: RADII[norm]}, 30, method="apgd-dense-l1", precision="fp32")
    attacked = adversary(model, x, y, mask=mask if masked else None)
    assert (lengths(norm, attacked - x) <= RADII[norm] + 1e-5).all()
    assert torch.equal(attacked, attacked.clamp(0, 1)) and torch.equal(attacked[:, 0][~mask], x[:, 0][~mask])
    weight = model[1].weight.detach().double()
    slopes = (weight[1 - y] - weight[y]) * mask.flatten(1)
    best = [best_gain(*pair, norm, RADII[norm]) for pair in zip(slopes.numpy(), x.flatten(1).numpy(), strict=True)]
    assert (leads(model, attacked, y) - leads(model, x, y)).tolist() == pytest.approx(best, rel=0.03)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("steps", [1, 3, 10])
def test_it_reaches_at_least_the_loss_of_pgd(norm, steps, toy_run):
    foolbox = pytest.importorskip("foolbox")
    model = load_model(toy_run)
    x, y = batch(64, 1)
    rival = {"linf": foolbox.attacks.LinfPGD, "l2": foolbox.attacks.L2PGD}[norm](rel_stepsize=0.25, steps=steps)
    theirs = seeded(lambda: rival(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=THREATS[norm])[1])
    ours = Adversary({norm: THREATS[norm]}, steps, precision="fp32")(model, x, y)
    assert F.cross_entropy(model(ours), y) >= 0.999 * F.cross_entropy(model(theirs), y)


def test_in_one_norm_a_call_costs_one_pass_for_each_step():
    model = network().eval()
    x, y = batch()
    sizes = []
    model[0].register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    adversary = Adversary({"linf": 0.1}, 3, precision="fp32")
    adversary(model, x, y)
    assert sizes.count(len(x)) == 3


@methods
@pytest.mark.parametrize("can_be_copied", [True, False])
def test_the_model_stays_as_it_was_even_in_the_middle_of_a_step(method, can_be_copied):
    model = network()
    model[4].eval()
    model[0].bias.requires_grad_(False)
    if not can_be_copied:
        model.held = (each for each in ())
    x, y = batch()
    model(x).sum().backward()
    pending = model(x).sum()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
        flags = [*(m.training for m in model.modules()), *(p.requires_grad for p in model.parameters())]
        return [each.tolist() for each in tensors], flags, x.tolist()

    before = state()
    adversary = Adversary(THREATS, 2, method=method)
    for _ in range(2):
        attacked = adversary(model, x, y)
    assert state() == before
    assert not attacked.requires_grad and (attacked != x).flatten(1).any(1).all()
    pending.backward()


@methods
@pytest.mark.parametrize("shape", [(8, 8), (16, 8, 8)])
def test_every_method_keeps_to_the_mask(method, shape):
    model = network().eval()
    x, y = batch()
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.3
    adversary = Adversary(THREATS, 3, method=method, norm_choice="max")
    for loss in ({}, {"loss": divergence, "extra": model(x)}):
        changed = (adversary(model, x, y, mask=mask.numpy(), **loss) != x)[:, 0]
        assert changed.flatten(1).any(1).all() and not (changed & ~mask).any()


def test_norms_are_drawn_by_the_batch_or_the_worst_is_taken():
    model = linear()
    x, y = labelled(model)
    alone = [Adversary({norm: radius}, 3)(model, x, y) for norm, radius in RADII.items()]
    evenly = Adversary(RADII, 3, norm_choice="uniform")
    drawn = seeded(lambda: [evenly(model, x, y) for _ in range(12)])
    assert {tuple(torch.equal(each, one) for one in alone).index(True) for each in drawn} == {0, 1, 2}
    by_error = Adversary(RADII, 3)  # It scores its last step, and so may keep an earlier point.
    drawn = seeded(lambda: [by_error(model, x, y) for _ in range(12)])
    assert {int((torch.stack(alone) - each).flatten(1).norm(dim=1).argmin()) for each in drawn} == {0, 1, 2}
    worst = Adversary(RADII, 3, norm_choice="max")(model, x, y)
    losses = torch.stack([F.cross_entropy(model(each), y, reduction="none") for each in (worst, *alone)])
    torch.testing.assert_close(losses[0], losses[1:].amax(0), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model[1].weight.data.neg_(),
        lambda model: setattr(model, "after", torch.neg),
        lambda model: model.model.append(seeded(lambda: nn.Linear(5, 7))),
        lambda model: model.model.__setitem__(1, seeded(lambda: nn.Linear(16, 9))),
    ],
    ids=["weights", "attribute", "new layer", "other head"],
)
def test_it_attacks_the_model_as_it_is_now(change):
    model = Wrapped(linear())
    x, y = labelled(model)
    kept = Adversary({"linf": 0.1}, 2)
    first = kept(model, x, y)
    change(model)
    assert torch.equal(kept(model, x, y), Adversary({"linf": 0.1}, 2)(model, x, y))
    assert not torch.equal(kept(model, x, y), first)


@methods
def test_autocast_and_inference_mode_change_nothing_and_leave_the_weights_their_gradients(method):
    model = network()
    x, y = batch()
    adversary = Adversary({"l2": 0.45}, 2, method=method, precision="fp32")
    expected = seeded(lambda: adversary(model, x, y))
    with torch.inference_mode():
        fresh = copy.deepcopy(adversary)
        assert torch.equal(seeded(lambda: fresh(model, x.clone(), y.clone())), expected)
    with torch.autocast("cpu", torch.bfloat16):
        fresh = pickle.loads(pickle.dumps(adversary))
        attacked = seeded(lambda: fresh(model, x, y))
        F.cross_entropy(model(attacked), y).backward()
    assert torch.equal(attacked, expected) and all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types_layouts_and_outputs(dtype):
    model = Wrapped(linear(5, (3, 4, 4)), after=lambda logits: {"logits": logits}).to(dtype)
    x, y = labelled(linear(5, (3, 4, 4)), shape=(3, 4, 4))
    x = x.to(dtype, memory_format=torch.channels_last)
    attacked = Adversary("linf=0.1", 2)(model, x, y.int())
    assert attacked.dtype == dtype
    assert F.cross_entropy(model(attacked)["logits"], y) > 1.2 * F.cross_entropy(model(x)["logits"], y)


X, Y = labelled(linear(), 4)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("one radius for each", lambda: Adversary({"linf": [0.1, 0.2]})),
        ("one radius for each", lambda: Adversary({"patch": 3})),
        ("one radius for each", lambda: Adversary({})),
        ("steps", lambda: Adversary(RADII, 0)),
        ("norm of this adversary 'l1'", lambda: Adversary({"linf": 0.1}, {"l1": 3})),
        ("Did you mean 'single-step'", lambda: Adversary(RADII, method="singlestep")),
        ("Did you mean 'noise'", lambda: Adversary(RADII, method="single-step", nois=1)),
        ("torch.nn.Module", lambda: Adversary(RADII)(linear().forward, X, Y)),
        ("Move their normalisation", lambda: Adversary(RADII)(linear(), 4 * X - 2, Y)),
        ("must lie in", lambda: Adversary(RADII)(linear(), X * torch.nan, Y)),
        ("float tensor", lambda: Adversary(RADII)(linear(), (255 * X).byte(), Y)),
        ("soft labels", lambda: Adversary(RADII)(linear(), X, F.one_hot(Y).float())),
        ("5 classes", lambda: Adversary(RADII)(linear(), X, Y + 5)),
        ("mask must be bools", lambda: Adversary(RADII)(linear(), X, Y, mask=torch.ones(4, 4))),
    ],
)
def test_refusals(cause, call):
    with pytest.raises(MuonbenchError, match=cause):
        call()


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_example_learns_under_attack():
    lightning = pytest.importorskip("lightning")
    write_files("docs/training.md#In your own loop")
    example = Path("robust.py").read_text().replace('"l1": 12}, steps=10', '"l1": 1}, steps=2')
    Path("robust.py").write_text(example)
    module = runpy.run_path("robust.py")["Robust"](network())
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=4, precision="bf16-mixed", **options)
    loaders = (DataLoader(TensorDataset(*batch(count, count)), 32) for count in (256, 64))
    seeded(lambda: trainer.fit(module, *loaders))
    assert trainer.callback_metrics["attacked_accuracy"] > 0.6
    assert module.adversary(module.network, *batch()).shape == (16, 1, 8, 8)


DDP = """
import torch, muonbench
from tests.training.test_adversary import F, THREATS, batch, network
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(network())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for method in ("apgd", "single-step"):
    adversary = muonbench.Adversary(THREATS, 2, method=method)
    for step in range(3):
        x, y = batch(8, 10 * rank + step)
        clean = model(x)
        for _ in range(1 + rank):  # The attack waits for no other rank.
            attacked = adversary(torch.compile(model), x, y)
        optimizer.zero_grad()
        F.cross_entropy(clean, y).backward()
        F.cross_entropy(model(attacked), y).backward()
        optimizer.step()
torch.save([weight.detach() for weight in model.parameters()], f"{rank}.pt")
"""


@pytest.mark.slow
def test_under_ddp_the_ranks_keep_one_set_of_weights():
    Path("loop.py").write_text(DDP)
    finish(start(module="loop", ranks=2, env={"PYTHONPATH": str(Path(__file__).parents[2])}))
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), atol=0, rtol=0)
    assert not torch.equal(torch.load("0.pt")[0], network()[0].weight)
