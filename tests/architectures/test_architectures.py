from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import muonbench
from muonbench.formats.manifest import Manifest
from muonbench.models.classifier import build_network
from muonbench.optimizers.build import parameter_roles
from muonbench.runtime.frozen import frozen_copy
from tests.toys import Wrapped, blobs, seeded

CIFAR = (3, 32, 32)
OPTIMIZERS = ["sgd", "adamw", "muon", "sam"]


@pytest.mark.parametrize(
    ("name", "count", "stem", "head"),
    [
        ("preact-resnet18", 11_172_170, "conv1", "linear"),
        ("wrn-34-10", 46_160_474, "conv1", "linear"),
        ("wrn-34-20", 184_531_674, "conv1", "linear"),
        ("vit-b", 85_658_890, "patch_embed.proj", "head"),
        ("vit-l", 303_115_274, "patch_embed.proj", "head"),
        ("resnet50", 23_528_522, "conv1", "fc"),
    ],
)
def test_parameter_counts_and_muons_split(name, count, stem, head, monkeypatch):
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))  # timm 1.0.9 reads its values.
    with torch.device("meta"):
        network = build_network(name, {}, 10, CIFAR)
        roles = parameter_roles(network, torch.empty(2, *CIFAR))
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    for key, parameter in network.named_parameters():
        inner = "hidden" if parameter.ndim in (2, 4) else "vector"
        assert roles[key] == {f"{stem}.weight": "stem", f"{head}.weight": "head"}.get(key, inner)


def test_small_cnn_takes_two_to_four_million_multiply_adds():
    with FlopCounterMode(display=False) as counter:
        build_network("small-cnn", {}, 10, CIFAR).eval()(torch.rand(1, *CIFAR))
    assert 2e6 <= counter.get_total_flops() / 2 <= 4e6


@pytest.mark.parametrize("shape", [CIFAR, (1, 11, 8)])
@pytest.mark.parametrize("name", ["small-cnn", "wrn-10-1"])
def test_the_frozen_copy_has_the_models_logits_and_gradients(name, shape):
    network = seeded(lambda: build_network(name, {}, 10, shape)).double()
    x = seeded(lambda: torch.rand(4, *shape, dtype=torch.float64))
    network(x)  # BatchNorm gets statistics that are worth folding.
    frozen = frozen_copy(network.eval(), x)
    assert any(isinstance(module, torch.nn.Identity) for module in frozen.modules())
    torch.testing.assert_close(
        *(torch.autograd.functional.vjp(m, x, x[:, 0, :2, :5].flatten(1)) for m in (frozen, network))
    )


def test_a_model_that_cannot_be_copied_is_searched_as_given():
    model = Wrapped(build_network("small-cnn", {}, 10, CIFAR)).eval()
    model.handle = (letter for letter in "no generator can be copied")
    assert frozen_copy(model, torch.rand(2, *CIFAR)) is None


def take_steps(optimizer, side, **options):
    x, y = blobs(6, 0)
    np.savez("d.npz", x=np.kron(x, np.ones((1, 3, side // 8, side // 8), np.uint8)), y=y)
    short = {"epochs": 1, "batch_size": 2, "attack_steps": 1, "val_samples": 2, "val_steps": 1, "diagnostics_every": 0}
    settings = short | {"dataset": "d.npz", "norms": "linf", "eps": "linf=0.03", "lr": 1e-3} | options
    run = muonbench.train(optimizer=optimizer, out="run", **settings)
    training = Manifest.load(run.last / "manifest.json").training
    assert training.steps >= 2 and training.status == "finished" and np.isfinite(run.metrics[0]["train_loss"])
    assert ("muon/hidden" in training.parameter_split) == (optimizer == "muon")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("arch", "options"), [("wrn-10-1", {}), ("timm:vit_tiny_patch16_224", {"depth": 1, "patch_size": 4})]
)
def test_small_members_of_each_family_train(arch, options, optimizer):
    take_steps(optimizer, 8, arch=arch, arch_opt=options)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("arch", ["preact-resnet18", "resnet50", "wrn-34-10", "wrn-34-20", "vit-b", "vit-l"])
def test_the_papers_architectures_train(arch, optimizer):
    take_steps(optimizer, 32, arch=arch)


@pytest.mark.slow
def test_resnet50_trains_on_imagenet_files(shared):
    data = {"dataset": "imagenet", "data_dir": shared / "data" / "imagenet-sample" / "val", "train_samples": 8}
    take_steps("muon", 8, arch="resnet50", **data, batch_size=4, norms="linf,l1", attack_steps="linf=1,l1=2", workers=2)
