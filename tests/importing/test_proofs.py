"""Every import is either refused or gives the logits that its library gives for a real photo."""

import json
import random
from pathlib import Path

import pytest
import timm
import torch
from click.testing import CliRunner
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import save_file

from muonbench import load_model, plugins
from muonbench.cli import main
from muonbench.data.catalog import open_split
from muonbench.data.files import prepared
from muonbench.formats.manifest import Preprocessing
from muonbench.models.classifier import build_network
from tests.toys import seeded

pytestmark = pytest.mark.filterwarnings("ignore")
HUGE = {"vit-b", "vit-l"}


def photo(seed):
    """In a file, at a size of its own."""
    draw = random.Random(seed)
    Path("photos/0").mkdir(parents=True)
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        image.crop((60, 50, draw.randrange(250, 500), draw.randrange(250, 500))).save("photos/0/a.png")
    return Image.open("photos/0/a.png")


def ours(source, *flags):
    """The logits for the photo, or None after a refusal."""
    result = CliRunner().invoke(main, ["import", source, *map(str, flags), "--out", "m"], catch_exceptions=False)
    if result.exit_code:
        assert result.exit_code == 2 and not Path("m").exists()
        return None
    model = load_model("m")
    return model(open_split("photos", None, "test", model.manifest.preprocessing).images.take(torch.arange(1)))


def close(one, other):
    return (one - other).norm() <= 0.02 * other.norm()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in HUGE else [])
        for name in (each.replace("D-K", "10-1") for each in plugins.ARCHITECTURES.names() if ":" not in each)
    ],
)
def test_every_registered_architecture(name):
    network, image = seeded(lambda: build_network(name, {}, 3, (3, 32, 32))).eval(), photo(0)
    save_file({key: each.contiguous() for key, each in network.state_dict().items()}, "w.safetensors")
    logits = ours(name, "--weights", "w.safetensors", "--classes", 3, "--image-size", 32)
    assert close(logits, network(prepared(image, Preprocessing(shape=(3, 32, 32)))[None]))


@pytest.mark.parametrize("seed", range(10))
def test_timm_folders(seed):
    draw, image = random.Random(seed), photo(seed)
    name = draw.choice(["test_resnet", "test_byobnet", "test_efficientnet", "test_vit"])
    side = 160 if name == "test_vit" else draw.choice([32, 45, 64])
    config = {
        "input_size": [3, side, side],
        "crop_pct": draw.choice([0.875, 0.9, 0.95, 1.0]),
        "mean": [draw.random()] * 3,
    }
    config |= {"std": [0.2, 0.3, 0.4], "interpolation": draw.choice(["bilinear", "bicubic"])}
    config["crop_mode"] = ["center", "squash", "center", "border"][seed % 4]
    network = seeded(lambda: timm.create_model(name, num_classes=3)).eval()
    Path("theirs").mkdir()
    save_file({key: each.contiguous() for key, each in network.state_dict().items()}, "theirs/model.safetensors")
    whole = {"architecture": name, "num_classes": 3, "label_names": ["c", "a", "b"], "pretrained_cfg": config}
    whole["model_args"] = {"num_classes": 3}
    Path("theirs/config.json").write_text(json.dumps(whole))
    logits = ours(*(["theirs"] if seed % 2 else [f"timm:{name}", "--weights", "theirs/model.safetensors"]))
    if config["crop_mode"] == "border":
        assert logits is None
    else:
        assert close(logits, network(timm.data.create_transform(**config)(image)[None]))
        assert load_model("m").manifest.class_names == ["c", "a", "b"]


PROCESSORS = {
    "ViT": lambda side: {"size": {"height": side, "width": side}},
    "DeiT": lambda side: {
        "size": {"height": side + 5, "width": side + 5},
        "crop_size": {"height": side, "width": side},
    },
    "Bit": lambda side: {"size": {"shortest_edge": side + 3}, "crop_size": {"height": side, "width": side}},
    "ConvNext": lambda side: {"size": {"shortest_edge": side}, "crop_pct": 0.875},
    "MobileNetV2": lambda side: {"size": {"shortest_edge": side + 8}, "crop_size": {"height": side, "width": side}},
    "PoolFormer": lambda side: {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}},
    "Levit": lambda side: {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}},
    "EfficientNet": lambda side: {"size": {"height": side, "width": side}},
    "MobileViT": lambda side: {"size": {"shortest_edge": side + 4}, "crop_size": {"height": side, "width": side}},
}
MUST_WORK = {"ViT", "DeiT", "Bit", "ConvNext", "MobileNetV2"}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(PROCESSORS)))
def test_transformers_folders(seed, kind):
    transformers, draw, image = pytest.importorskip("transformers"), random.Random(seed), photo(seed)
    settings = PROCESSORS[kind](draw.choice([32, 47, 64])) | {
        "image_mean": [draw.random()] * 3,
        "resample": draw.choice([2, 3]),
    }
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    network = seeded(lambda: transformers.ResNetForImageClassification(config)).eval()
    for part in (network, processor):
        part.save_pretrained("theirs")
    if (logits := ours("theirs")) is None:
        assert kind not in MUST_WORK
    else:
        assert close(logits, network(**processor(image, return_tensors="pt")).logits)
