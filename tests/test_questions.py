"""The guide to masks and errors runs as it is written, and both work with the commands around `attack`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import muonbench
from muonbench import Record
from tests.evaluation.test_masks import MASKS, MODEL, X, Y
from tests.test_docs import blocks, run_page
from tests.toys import ROOT, TINY, image_folder

GUIDE = "docs/questions.md"


@pytest.mark.parametrize("samples", ["24", pytest.param("1000", marks=pytest.mark.slow)])
def test_the_guide(samples, cli):
    shutil.copytree(ROOT / "checkpoints" / "reference", "checkpoints/reference")
    drawing, in_python = blocks(GUIDE, "python")
    names = {}
    exec(drawing, names)
    masked, listed, floors, *_ = run_page(GUIDE, cli, samples)
    assert "18.4% of an image" in masked and "images were left out" in listed and "For the class trouser" in floors
    assert "mask" in Path("page/index.html").read_text("utf-8")
    exec(in_python, names)
    Path("pyproject.toml").write_text(blocks(GUIDE, "toml")[0])
    assert cli("check", "chest.json").stdout == floors


def _folder_of_masks(photos):
    """The left half for class 0 and the top half for class 1, in the folders that the images have. None for others."""
    for label, half in enumerate((np.s_[:, :4], np.s_[:4])):
        region = np.zeros((8, 8), bool)
        region[half] = True
        for path in photos.glob(f"*/class-{label}/*.png"):
            place = Path("masks", path.relative_to(photos))
            place.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(region).save(place)


def test_a_folder_of_masks_through_resume_verify_and_the_gate(train, cli, refused):
    photos = image_folder("photos")
    run = train("run", dataset="photos", image_size=8, epochs=6, batch_size=8, augment=False)
    _folder_of_masks(photos)
    with pytest.raises(muonbench.MuonbenchError, match="masks.train has no mask for class-[23]"):
        train("masked", dataset="photos", image_size=8, mask="masks")
    question = ["--mask", "masks", "--errors", "class-0:*,class-1:class-0"]
    attack = ["attack", run.last, "--norms", "linf", "--eps", "linf=0.3", "--save-adversarial", "--out", "r.json"]
    refused("has no mask for", *attack, "--mask", "masks")
    cli(*attack, *question, "--time-limit", 0, code=143)
    cli(*attack, *question)
    record = Record.load("r.json")
    assert record.data.left_out and set(record.data.labels) == {0, 1} and record.outcomes[0].fooled
    assert "already done" in cli(*attack, *question).stderr
    refused("differs in its mask", *attack, *question[2:])
    cli("check", "r.json", "--min", "clean=0", *question)
    cli("verify", "r.json", "--seed", 0)

    Path("masks").rename("moved")
    refused("give --mask", "verify", "r.json")
    cli("verify", "r.json", "--seed", 0, "--mask", "moved")
    Image.new("1", (8, 8), 1).save("whole.png")
    refused("is not the mask of", "verify", "r.json", "--mask", "whole.png")


def test_verify_fails_a_record_whose_mask_was_taken_out(toy_run, cli):
    region = np.zeros((8, 8), bool)
    region[3, 3] = True
    Image.fromarray(region).save("dot.png")
    cli("attack", toy_run.best, "--norms", "linf", "--eps", "linf=0.3", "--mask", "dot.png", "--out", "r.json")
    record = Record.load("r.json")
    record.protocol.mask = None
    record.save("forged.json")
    assert "claimed survivors fell" in cli("verify", "forged.json", "--seed", 0, code=1).stdout


def test_a_study_resumes_with_its_mask_and_errors_and_refuses_another_mask(toy_data, cli, refused):
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")
    recipe = {"dataset": str(toy_data), "mask": "mask.png"} | TINY | {"epochs": 1}
    lines = ["[recipe]"]
    for key, value in recipe.items():
        pairs = value.items() if isinstance(value, dict) else ()
        lines += [f"{key}.{name} = {json.dumps(each)}" for name, each in pairs] or [f"{key} = {json.dumps(value)}"]
    table = ['attack = "pgd:steps=2"', 'checkpoints = ["last"]', 'mask = "other.png"', 'errors = "0:1"', "samples = 20"]
    Path("study.toml").write_text("\n".join([*lines, "[[attack]]", *table]))
    shutil.copy("mask.png", "other.png")
    cli("sweep", "study.toml", "--out", "study")
    (path,) = Path().glob("*/**/*-last-*.json")
    assert Record.load(path).restrictions[0] == "only class 0→class 1"
    assert "Starting" not in cli("sweep", "study.toml", "--out", "study").stderr
    Image.fromarray(~np.eye(8, dtype=bool)).save("other.png")
    refused("a difference in its mask", "sweep", "study.toml", "--out", "study")
    shutil.copy("other.png", "mask.png")
    refused("another --mask", "sweep", "study.toml", "--out", "study")


def _as_onnx():
    pytest.importorskip("onnx2pytorch")
    torch.onnx.export(MODEL, (X[:2],), "model.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    return "model.onnx"


def _as_black_box():
    return muonbench.BlackBox(lambda images: MODEL(torch.from_numpy(images)).detach().numpy())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shipped", [_as_onnx, _as_black_box])
def test_an_onnx_file_and_a_black_box_get_the_modules_figure(shipped):
    x, y, masks = (each[Y > 1][:8] for each in (X, Y, MASKS))
    question = {"threats": {"linf": 0.1}, "mask": masks, "errors": "*:0,*:1"}
    expected = muonbench.evaluate(MODEL, x, y, **question).robust["linf"]
    result = muonbench.evaluate(shipped(), x, y, **question)
    assert 0 < expected.sum() < len(x) and torch.equal(result.robust["linf"], expected)
    assert not ((result.adversarial["linf"] != x).any(1) & ~masks).any()
