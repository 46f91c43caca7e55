"""Checkpoints and training data whose classes are not those that a network was built for."""

from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from muonbench import MuonbenchError, load_model
from muonbench.models.head import replace_head
from tests.importing.toys import IMPORT, TRAIN, folders
from tests.toys import seeded

PRETRAINED = """
import torch
from torch import nn
def build():
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 5), nn.ReLU(), nn.Linear(5, 10))
    network[1].load_state_dict({"weight": torch.eye(5, 48), "bias": torch.ones(5)})
    return network
"""


class Heads(nn.Module):
    """Its hidden layer and its gate are as wide as its heads."""

    def __init__(self, combine):
        super().__init__()
        self.combine = combine
        self.body, self.one, self.other, self.gate, self.aux = (nn.Linear(size, 2) for size in (48, 2, 2, 2, 2))

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x.flatten(1))
        logits = self.combine(self, features)
        return (logits, self.aux(features)) if self.training else logits


@pytest.mark.parametrize(
    "combine",
    [
        lambda net, x: (net.one(x) + net.other(x)) / 2,
        lambda net, x: net.one(x).relu_().maximum(net.other(x).log_softmax(1)),
        lambda net, x: (torch.stack([net.one(x), net.other(x)], 2) * net.gate(x).softmax(1)[:, None]).sum(2),
    ],
    ids=["mean", "max", "experts"],
)
def test_every_head_is_replaced_and_no_other_layer(combine):
    network = Heads(combine)
    body = network.body.weight
    replace_head(network, 7, (3, 4, 4))
    assert [each.shape for each in network(torch.rand(3, 3, 4, 4))] == [(3, 7)] * 2 and network.body.weight is body


def test_a_head_that_cannot_be_replaced_is_refused_for_that():
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 2), nn.BatchNorm1d(2))
    with pytest.raises(MuonbenchError, match="does not end in linear layers"):
        replace_head(network, 3, (3, 4, 4))


def test_a_distilled_transformer_is_trained_on_new_classes(cli):
    small = {"img_size": 16, "embed_dim": 6, "depth": 1}
    torch.save(timm.create_model("deit_tiny_distilled_patch16_224", num_classes=5, **small).state_dict(), "w.pt")
    options = [word for pair in ("embed_dim=6", "depth=1") for word in ("--arch-opt", pair)]
    words = ["--arch", "timm:deit_tiny_distilled_patch16_224", *options, "--image-size", 16, *TRAIN]
    cli("train", "--init", "w.pt", *words, "--dataset", folders("p", "abc"), "--out", "run")
    assert load_model("run")(torch.rand(2, 3, 16, 16)).shape == (2, 3)


@pytest.mark.parametrize(
    "layout",
    [
        lambda head: {f"fc.{name}": tensor for name, tensor in head.items()},
        dict,
        lambda head: {"epoch": 3, "state_dict": {f"module.linear.{name}": tensor for name, tensor in head.items()}},
    ],
    ids=["by its name", "alone", "linear probe"],
)
@pytest.mark.parametrize("source", ["timm:test_resnet", "theirs"])
def test_the_weights_of_only_a_head_load_onto_the_pretrained_backbone(layout, source, cli, monkeypatch):
    network = seeded(lambda: timm.create_model("test_resnet")).eval()
    published = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    timm.models.save_for_hf(network, "theirs", safe_serialization=True)
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda model, *_, **__: model.load_state_dict(published)
    )
    network.fc = nn.Linear(network.num_features, 3)
    torch.save(layout(network.fc.state_dict()), "w.pt")
    assert (
        "holds only fc.weight, fc.bias"
        in cli("import", source, "--weights", "w.pt", "--image-size", 32, "--out", "m").stdout
    )
    x = torch.rand(2, 3, 32, 32)
    assert torch.allclose(load_model("m")(x), network(2 * x - 1), atol=1e-6)


def test_a_head_goes_onto_the_weights_of_a_function_but_not_onto_random_ones(cli, refused):
    Path("net.py").write_text(PRETRAINED)
    torch.save({"3.weight": torch.eye(3, 5), "3.bias": torch.zeros(3)}, "w.pt")
    cli(*IMPORT, "--image-size", 4, "--out", "m")
    x = torch.rand(2, 3, 4, 4)
    assert torch.allclose(load_model("m", trust_code=True)(x), x.flatten(1)[:, :3] + 1)
    Path("net.py").write_text(PRETRAINED.replace("network[1].load_state_dict", "dict"))
    refused("missing keys: 1.weight", *IMPORT, "--image-size", 4, "--out", "m")


def test_a_head_goes_onto_a_bare_backbone_of_transformers(cli):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    network = seeded(lambda: transformers.ResNetForImageClassification(config)).eval()
    config.num_labels = 2
    network.resnet.save_pretrained("backbone")
    save_file(network.classifier.state_dict(), "w.safetensors")
    flags = ["--weights", "w.safetensors", "--image-size", 16, "--mean", 0, "--std", 1, "--arch-opt", "hidden_act=gelu"]
    cli("import", "backbone", *flags, "--out", "m")
    x = torch.rand(2, 3, 16, 16)
    config.update({"num_labels": 3, "hidden_act": "gelu"})
    twin = transformers.ResNetForImageClassification(config).eval()
    twin.load_state_dict(network.state_dict())
    assert torch.allclose(load_model("m")(x), twin(x).logits, atol=1e-6) and not torch.allclose(
        twin(x).logits, network(x).logits
    )


def test_a_library_network_with_one_output_is_imported_and_fine_tuned(cli):
    network = seeded(lambda: timm.create_model("test_resnet", num_classes=1)).eval()
    torch.save(network.state_dict(), "w.pt")
    cli(
        "import",
        "timm:test_resnet",
        "--weights",
        "w.pt",
        "--image-size",
        32,
        "--dataset",
        folders("p", "ab"),
        "--out",
        "m",
    )
    x = torch.rand(2, 3, 32, 32)
    assert torch.allclose(load_model("m")(x).diff(), network(2 * x - 1), atol=1e-6)
    cli("train", "--init", "m", *TRAIN, "--out", "run")
    assert load_model("run").network.fc.out_features == 1
