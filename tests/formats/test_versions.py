"""Files stored by a release open in every later one. Never regenerate a fixture: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import safetensors
import torch

from muonbench import Record, load_model
from muonbench.data.catalog import open_split
from muonbench.formats.masks import to_mask
from muonbench.formats.tuning import TuningResult
from muonbench.training.folder import Run
from tests.toys import ROOT
from tools.write_schemas import DOCUMENTS

V1, V2, V3, V4 = (ROOT / "tests" / "fixtures" / name for name in ("v1", "v2", "v3", "v4"))
RECIPE = """--dataset fashion-mini --arch small-cnn --arch-opt width=4 --optimizer muon --epochs 2 --train-samples 1024
--batch-size 32 --attack-steps 1 --val-samples 64 --val-steps 1 --ema 0.5"""
RECIPE_V2 = RECIPE.replace("--attack-steps 1", "--adversary single-step --objective mart --no-decay-vectors")
RECIPE_V3 = """--dataset fashion-mini --arch lipschitz-cnn --arch-opt width=8 --optimizer muon --objective certified
--norms l2 --eps l2=0.3 --epochs 2 --train-samples 1024 --batch-size 32 --val-samples 64
--radius-warmup 0.25 --balance --opt aux_lr=0.03"""
RECIPE_V4 = """--dataset fashion-mini --arch small-cnn --arch-opt width=4 --optimizer muon --norms linf --epochs 2
--train-samples 1024 --batch-size 32 --attack-steps 1 --val-samples 64 --mask mask.png --precision fp32"""
FILES = {"manifest": "run/best/manifest.json", "run": "run/run.json", "record": "record.json", "tuning": "tuning.json"}


def schema(name):
    return json.loads((ROOT / "docs" / "schemas" / f"{name}.json").read_text("utf-8"))


def test_a_version_1_record_opens(cli):
    record = Record.load(V1 / "record.json")
    assert [mask.bit_count() for mask in record.masks.values()] == [9, 5, 6, 5, 5]
    assert "22.50" in cli("report", V1 / "record.json").stdout
    assert "unreliable (gradients, masking)" in cli("check", V1 / "record.json", "--min", "union=1", code=1).stdout


def test_a_record_of_older_attacks_is_done_until_it_is_overwritten(cli, brief):
    shutil.copy(V1 / "record.json", "r.json")
    words = ["attack", V1 / "run" / "best", "--attack", "pgd:steps=5", "--samples", "40", "--out", "r.json"]
    assert "older revision" in cli(*words).stderr
    assert Path("r.json").read_bytes() == (V1 / "record.json").read_bytes()
    cli(*words, "--overwrite")
    assert "older revision" not in cli(*words).stderr


def test_a_version_1_model_classifies_as_it_did():
    images = open_split("fashion-mini", None, "test").images
    right = load_model(V1 / "run" / "best")(images.take(torch.arange(40))).argmax(1) == images.labels[:40]
    assert sum(1 << index for index in right.nonzero()[:, 0].tolist()) == Record.load(V1 / "record.json").correct


def test_a_version_1_run_resumes(cli):
    shutil.copytree(V1 / "run", "run")
    assert "Resuming at step 60 of 64" in cli("train", *RECIPE.split(), "--out", "run").stderr
    assert [row["train_loss"] for row in Run(Path("run")).metrics] == pytest.approx([2.3521, 2.2386], abs=0.01)


def test_a_version_1_tuning_result_opens():
    assert TuningResult.load(V1 / "tuning.json").chosen == {"lr": 0.3}


def test_a_version_2_record_opens(cli):
    record = Record.load(V2 / "record.json")
    assert [mask.bit_count() for mask in record.masks.values()] == [26, 3, 3]
    assert (record.model.citation.title, record.data.labels[:3]) == ("Fixture", [9, 2, 1])
    assert "0.5967" in cli("check", V2 / "record.json", "--min-distance", "l2=0.59").stdout
    assert "ankle boot" in cli("report", V2 / "record.json", "--tables", "classes").stdout


def test_a_version_2_model_is_still_the_model_of_its_record(cli):
    shutil.copytree(V2 / "imported", "imported")
    assert cli("verify", V2 / "record.json", "--model", "imported", "--trust-code").stdout.endswith("pass\n")


def test_a_version_2_run_resumes(cli):
    shutil.copytree(V2 / "run", "run")
    assert "Resuming at step 60 of 64" in cli("train", *RECIPE_V2.split(), "--out", "run").stderr
    assert [row["train_loss"] for row in Run(Path("run")).metrics] == pytest.approx([2.5090, 2.4233], abs=0.01)


@pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder in (V1, V2, V3, V4) for name, file in FILES.items() if (folder / file).exists()],
    ids=lambda value: Path(value).name,
)
def test_stored_and_rewritten_files_fit_their_schema(folder, name):
    kind, own = DOCUMENTS[name], schema(name)
    stored, rewritten = json.loads((folder / FILES[name]).read_text()), kind.load(folder / FILES[name]).to_dict()
    for content in (stored, rewritten):
        jsonschema.validate(content, own)
    assert set(rewritten) == set(own["properties"]), "run `make schemas`"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(stored | {"version": 0}, own)


def test_stored_and_new_states_fit_their_schema(cli):
    shutil.copytree(V1 / "run", "run")
    cli("train", *RECIPE.split(), "--out", "run")
    own = schema("state")
    for folder in (V1 / "run", V2 / "run", V3 / "run", V4 / "run", Path("run")):
        with safetensors.safe_open(folder / "state.safetensors", "pt") as file:
            jsonschema.validate(file.metadata(), own)
            jsonschema.validate(json.loads(file.metadata()["tree"]), {"$ref": "#/$defs/node", "$defs": own["$defs"]})


def test_version_3_files_open(cli):
    record = Record.load(V3 / "record.json")
    assert {name: metric.count for name, metric in record.metrics.items()} == pytest.approx(
        {"clean": 5.0, "l2": 5.0, "patch": 5.0, "union": 5.0, "certified": 5.0, "corruptions": 4.466667}
    )
    assert record.headline["l2"].curve_end.radius > record.headline["l2"].threat.radius
    assert "Corruptions (generated)" in cli("report", V3 / "record.json").stdout
    assert TuningResult.load(V3 / "tuning.json").samples == 2000
    images = open_split("fashion-mini", None, "test").images
    right = load_model(V3 / "run" / "best")(images.take(torch.arange(12))).argmax(1) == images.labels[:12]
    assert to_mask(right.tolist()) == record.correct


def test_a_version_3_run_resumes(cli):
    shutil.copytree(V3 / "run", "run")
    assert "Resuming at step 32 of 64" in cli("train", *RECIPE_V3.split(), "--out", "run").stderr
    assert [row["train_loss"] for row in Run(Path("run")).metrics] == pytest.approx([2.2206, 1.6858], abs=0.01)


def test_a_version_3_record_serves_as_a_baseline(cli):
    cli("attack", V3 / "run" / "best", "--samples", "200", "--precision", "fp32", "--out", "new.json")
    assert cli("check", "new.json", "--baseline", V3 / "baseline.json").stdout.endswith("pass\n")


def test_a_version_4_record_keeps_its_question(cli):
    record = Record.load(V4 / "record.json")
    assert record.protocol.errors == [(2, 6), (4, None), (6, None)] and record.protocol.search["doubt"] == 0.9
    assert [mask.bit_count() for mask in record.masks.values()] == [6, 5, 5]
    assert "pullover" in cli("report", V4 / "record.json", "--tables", "confusions").stdout
    question = ["--mask", V4 / "mask.png", "--errors", "coat:*,pullover:shirt,shirt:*", "--eps", "linf=0.1"]
    assert cli("check", V4 / "record.json", *question, "--min", "linf=45").stdout.endswith("pass\n")


def test_a_version_4_onnx_model_is_still_the_model_of_its_record(cli):
    shutil.copytree(V4 / "imported", "imported")
    assert cli("verify", V4 / "onnx.json", "--model", "imported").stdout.endswith("pass\n")


def test_a_version_4_run_resumes(cli):
    shutil.copytree(V4 / "run", "run")
    shutil.copy(V4 / "mask.png", "mask.png")
    assert "Resuming at step 32 of 64" in cli("train", *RECIPE_V4.split(), "--out", "run").stderr
    assert [row["train_loss"] for row in Run(Path("run")).metrics] == pytest.approx([2.3409, 2.2082], abs=0.01)
