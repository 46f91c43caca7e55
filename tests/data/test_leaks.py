"""Test images that a model was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from muonbench import evaluate, load_model
from tests.toys import blobs

(SEEN, SEEN_LABELS), (NEW, NEW_LABELS) = blobs(288, 0), blobs(20, 7)


@pytest.fixture
def attack(cli):
    return lambda model, data: json.loads(
        cli("attack", model, "--dataset", data, "--attack", "pgd:steps=1", "--norms", "linf", "--json").stdout
    )


@pytest.mark.parametrize("count", [0, 1, 20])
@pytest.mark.parametrize("form", ["bytes", "floats", "test split", "files"])
def test_training_images_are_recognised_in_any_form(count, form, toy_run, attack):
    x, y = np.r_[NEW[count:], SEEN[100 : 100 + count]], np.r_[NEW_LABELS[count:], SEEN_LABELS[100 : 100 + count]]
    arrays = {"floats": {"x": x / 255, "y": y}, "test split": {"x_test": x, "y_test": y}}.get(form, {"x": x, "y": y})
    np.savez("other.npz", **arrays)
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        Path("files", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).convert("RGB").save(f"files/{label}/{index}.bmp")
    record = attack(toy_run.best, "files" if form == "files" else "other.npz")
    assert record["flags"] == ["leak"] * bool(count)
    assert all(warning.startswith(f"{count} of the 20") for warning in record["warnings"])


def test_the_images_of_the_initial_model_count(toy_run, train, attack):
    x, y = blobs(80, 8)
    np.savez("second.npz", x=x, y=y)
    np.savez("first.npz", x=SEEN[:20], y=SEEN_LABELS[:20])
    tuned = train("tuned", dataset="second.npz", init=toy_run.best, epochs=1)
    assert "leak" in attack(tuned.last, "first.npz")["flags"]


def test_a_loaded_model_knows_its_training_images(toy_run):
    result = evaluate(load_model(toy_run), SEEN[:9] / 255, SEEN_LABELS[:9], {"linf": 0.01}, attacks=["pgd:steps=1"])
    assert result.record.flags == ["leak"]


def test_a_version_1_model_is_checked_against_its_data_set(toy_run, attack):
    path = shutil.copytree(toy_run.best, Path("old")) / "manifest.json"
    content = json.loads(path.read_text())
    del content["training_images"]
    path.write_text(json.dumps(content | {"version": 1}))
    np.savez("part.npz", x=SEEN[:20], y=SEEN_LABELS[:20])
    assert attack("old", "part.npz")["flags"] == ["leak"]
