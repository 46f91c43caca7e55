"""The laws for the recipe `harden`, whose anchor and filtered stem change a model before and while it trains."""

from pathlib import Path

import pytest

from muonbench import Record
from muonbench.formats.manifest import MANIFEST, Manifest
from tests.toys import contents

QUESTION = ["--norms", "linf", "--eps", "linf=0.1", "--samples", 24]


@pytest.fixture
def start(toy_run, cli):
    """A model with a conv for its stem, of which a doubt is known."""
    Path("start").mkdir()
    for file in toy_run.last.iterdir():
        Path("start", file.name).write_bytes(file.read_bytes())
    path = Path("start", MANIFEST)
    Manifest.load(path).model_copy(update={"flags": ["weights"], "warnings": ["A doubt."]}).save(path)
    return "start"


def harden(cli, start, data, *flags, **expected):
    options = ["--dataset", data, "--norms", "linf", "--eps", "linf=0.1", "--epochs", 1, "--no-compare"]
    return cli("train", "--recipe", "harden", "--init", start, *options, "--val-samples", 16, *flags, **expected)


def test_law_2_a_lower_strength_is_still_measured_at_the_whole_radius(start, toy_data, cli):
    harden(cli, start, toy_data, "--strength", 0.1, "--out", "run")
    cli("attack", "run/best", "--norms", "linf", "--samples", 24, "--out", "r.json")
    assert [str(threat) for threat in Record.load("r.json").threats] == ["L∞ 0.1"]


def test_laws_3_and_5_the_export_has_the_figure_and_the_doubts_of_its_run(start, toy_data, cli):
    harden(cli, start, toy_data, "--out", "run")
    cli("export", "run", "--out", "e.pt2")
    cli("import", "e.pt2", "--trust-code", "--dataset", toy_data, "--out", "again")
    for model in ("run/best", "again"):
        cli("attack", model, "--trust-code", *QUESTION, "--out", f"{Path(model).name}.json")
    trained, exported = Record.load("best.json"), Record.load("again.json")
    assert exported.score.mask == trained.score.mask != 0
    assert trained.training.recipe["anchor"] and trained.training.recipe["smooth_stem"]
    for record in (trained, exported):
        assert "weights" in record.flags and "A doubt." in record.warnings


def test_law_6_the_initial_model_stays_as_it_was(start, toy_data, cli):
    before = contents(start)
    harden(cli, start, toy_data, "--out", "run")
    harden(cli, start, toy_data, "--out", start, code=2)
    assert contents(start) == before
    assert str(Path.cwd()) not in Path("run/best", MANIFEST).read_text("utf-8")
