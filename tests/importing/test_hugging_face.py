"""Classifiers of transformers, against its own pipeline."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from muonbench import evaluate, load_model
from muonbench.data.catalog import open_split
from muonbench.formats.manifest import Manifest
from tests.toys import seeded

transformers = pytest.importorskip("transformers")
NAMES = {0: "Zebra", 1: "ant, emmet", 2: "bee"}


def tiny(kind, **processing):
    if kind == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=NAMES, **sizes)
        processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, **processing)
    else:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[2], id2label=NAMES)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8, **processing)
    seeded(lambda: transformers.AutoModelForImageClassification.from_config(config)).save_pretrained("theirs")
    processor.save_pretrained("theirs")
    for number, name in enumerate(["zebra", "ant", "bee"] * 3):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Image.radial_gradient("L").resize((40, 20)).rotate(30 * number).convert("RGB").save(
            f"photos/{name}/{number}.png"
        )


@pytest.mark.parametrize("kind", ["vit", "resnet"])
@pytest.mark.parametrize("processing", [{}, {"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}])
def test_a_local_folder_keeps_its_preprocessing_and_its_class_names(kind, processing, cli):
    tiny(kind, **processing)
    assert "preprocess" not in cli("import", "theirs", "--dataset", "photos", "--out", "m").stderr
    manifest, pipeline = Manifest.load("m/manifest.json"), transformers.pipeline("image-classification", "theirs")
    shutil.rmtree("theirs")
    images = open_split("photos", None, "test", manifest.preprocessing, manifest.class_names).images
    for path, label, ours in zip(
        images.paths, images.labels, load_model("m")(images.take(torch.arange(9))), strict=True
    ):
        theirs = {each["label"]: each["score"] for each in pipeline(Image.open(path))}
        assert ours.softmax(0).tolist() == pytest.approx([theirs[name] for name in NAMES.values()], abs=2e-3)
        assert NAMES[int(label)].lower().startswith(path.parent.name)


def test_it_is_attacked_and_fine_tuned_by_name(cli):
    tiny("resnet")
    record = evaluate("hf:theirs", torch.rand(3, 3, 16, 16), [0, 1, 2], {"linf": 0.01}, attacks=["race"]).record
    assert record.complete and not record.unreliable
    flags = ["--dataset", "photos", "--optimizer", "muon", "--norms", "none", "--epochs", "1", "--workers", "0"]
    cli("train", "--init", "hf:theirs", *flags, "--out", "run")
    assert (
        json.loads(cli("attack", "run/last", "--eps", "l2=0.01", "--json").stdout)["data"]["class_names"][0] == "Zebra"
    )


def test_a_processor_that_does_more_or_is_unreadable_and_a_bare_backbone_are_refused(cli, refused):
    tiny("resnet")
    transformers.MobileViTImageProcessor(size={"shortest_edge": 20}, crop_size=16).save_pretrained("theirs")
    refused("channel order, which is BGR", "import", "theirs", "--out", "m")
    Path("theirs/preprocessor_config.json").write_text('{"image_processor_type": "Unheard')
    refused("can't read", "import", "theirs", "--image-size", 16, "--out", "m")
    cli("import", "theirs", "--image-size", 16, "--mean", 0.5, "--std", 0.5, "--out", "m")
    transformers.AutoModel.from_pretrained("theirs").save_pretrained("backbone")
    refused("not a trained classifier", "import", "backbone", "--out", "other")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_models_predict_as_in_transformers_own_pipeline(name, shared, cli):
    """Downloads the weights."""
    root = shared / "data" / "imagenet-sample"
    printed = cli("import", f"hf:{name}", "--dataset", root / "labels.csv", "--out", "m").stdout
    manifest, pipeline = Manifest.load("m/manifest.json"), transformers.pipeline("image-classification", name)
    images = open_split(str(root / "labels.csv"), None, "test", manifest.preprocessing).images
    with torch.no_grad():
        ours = [manifest.class_names[label] for label in load_model("m")(images.take(torch.arange(40))).argmax(1)]
    theirs = [pipeline(Image.open(path))[0]["label"] for path in images.paths]
    with (root / "labels.csv").open() as file:
        truth = {row["file"]: manifest.class_names[int(row["class_index"])] for row in csv.DictReader(file)}
    assert (
        ours == theirs and f"({sum(truth[f] == p for f, p in zip(images.names, theirs, strict=True))} of 40)" in printed
    )
