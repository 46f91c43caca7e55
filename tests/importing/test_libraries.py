"""Models from timm, torchvision and RobustBench."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from muonbench import Record, load_model
from tests.toys import seeded


def test_a_torchvision_architecture_keeps_its_own_preprocessing(cli):
    from torchvision.models import squeezenet1_1

    network = seeded(squeezenet1_1).eval()
    torch.save(network.state_dict(), "w.pt")
    cli("import", "torchvision:squeezenet1_1", "--weights", "w.pt", "--out", "m")
    x, mean, std = torch.rand(1, 3, 224, 224), torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(load_model("m")(x), network((x - mean[:, None, None]) / std[:, None, None]))


@pytest.mark.slow
def test_timms_resnet18_on_the_imagenet_sample(shared, cli):
    """Downloads the weights."""
    data = ["--data-dir", shared / "data" / "imagenet-sample"]
    assert "(31 of 40)" in cli("import", "timm:resnet18.a1_in1k", *data, "--out", "m").stdout
    cli("attack", "m", *data, "--norms", "linf", "--out", "r.json")
    assert Record.load("r.json").robust_accuracy["union"] == 0


@pytest.mark.skipif(not find_spec("robustbench"), reason="needs the extra zoo")
def test_a_robustbench_model_from_its_checkpoint_folder(cli, refused, monkeypatch):
    from muonbench.architectures import zoo

    network = seeded(zoo.Entry("Wong2020Fast", "cifar10", "Linf").facts["model"]).eval()
    state = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    words = ["import", "robustbench:Wong2020Fast", "--model-dir", "zoo", "--out"]
    monkeypatch.setattr("robustbench.utils.download_gdrive_new", lambda _, path: path.write_text("<html>"))
    refused("Put it at zoo/cifar10/Linf/Wong2020Fast.pt by hand", *words, "m")
    torch.save({"state_dict": state}, "zoo/cifar10/Linf/Wong2020Fast.pt")
    cli(*words, "m")
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load_model("m")(x), network(x))
    torch.save(dict(list(state.items())[:-1]), "zoo/cifar10/Linf/Wong2020Fast.pt")
    refused("missing keys", *words, "other")


def _before_timm_moved_its_layers(state):
    """Older Swin checkpoints have each downsampling layer one stage earlier, and a plain head."""
    moved = (re.sub(r"layers\.(\d)\.down", lambda m: f"layers.{int(m[1]) - 1}.down", name) for name in state)
    return {name.replace("head.fc.", "head."): tensor for name, tensor in zip(moved, state.values(), strict=True)}


@pytest.mark.skipif(not find_spec("robustbench"), reason="needs the extra zoo")
@pytest.mark.parametrize(
    ("name", "dataset", "layout"),
    [
        ("Andriushchenko2020Understanding", "cifar10", lambda w: {"best": {k: -t for k, t in w.items()}, "last": w}),
        ("Debenedetti2022Light_XCiT-S12", "cifar10", dict),
        ("Debenedetti2022Light_XCiT-S12", "cifar100", dict),
        ("Debenedetti2022Light_XCiT-S12", "imagenet", dict),
        ("Standard_R50", "imagenet", dict),
        ("Liu2023Comprehensive_Swin-B", "imagenet", _before_timm_moved_its_layers),
    ],
)
def test_the_zoos_other_layouts(name, dataset, layout, cli):
    from muonbench.architectures import zoo

    entry = zoo.Entry(name, dataset, "Linf")
    network, path = seeded(entry.build).eval(), Path("zoo", entry.checkpoint)
    path.parent.mkdir(parents=True)
    torch.save(layout(getattr(network, "model", network).state_dict()), path)
    cli("import", f"robustbench:{name}", "--dataset", dataset, "--model-dir", "zoo", "--out", "m")
    x = torch.rand(1, *entry.preprocessing.shape)
    torch.testing.assert_close(load_model("m")(x), network(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("aux_logits", [False, True])
def test_googlenets_transform_of_its_input_is_named_and_can_be_set(aux_logits, cli):
    from torchvision.models import googlenet

    network = seeded(lambda: googlenet(num_classes=3, aux_logits=aux_logits, init_weights=False)).eval()
    torch.save(network.state_dict(), "w.pt")
    words = ["import", "torchvision:googlenet", "--weights", "w.pt", "--image-size", 32, "--mean", 0, "--std", 1]
    result = cli(*words, "--out", "theirs")
    assert "transform_input=true" in result.stdout and "--arch-opt transform_input=false" in result.stderr
    assert not cli(*words, "--arch-opt", "transform_input=false", "--out", "m").stderr
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(load_model("m")(x), network(x)) and load_model("theirs").network.transform_input


def test_an_option_reaches_torchvisions_constructor_but_none_that_would_load_a_file(cli, refused):
    from torchvision.models import squeezenet1_1

    torch.save(squeezenet1_1(num_classes=3).state_dict(), "w.pt")
    words = ["import", "torchvision:squeezenet1_1", "--weights", "w.pt", "--image-size", 32, "--out", "m"]
    refused("not an architecture option", *words, "--arch-opt", "weights=DEFAULT")
    refused("dropuot", *words, "--arch-opt", "dropuot=0.25")
    assert "Options: dropout=0.25" in cli(*words, "--arch-opt", "dropout=0.25").stdout
    assert load_model("m").network.classifier[0].p == 0.25
