"""`muonbench check` and `assert_robust`."""

import json
import shutil
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchmarks.gate import curve_failure_rate, failure_rate
from muonbench import MuonbenchError, Record, assert_robust
from muonbench.models.folder import open_model, save_model
from tests.toys import record, saved, seeded

NOISY = [*range(40, 400), *range(500, 525)]


@pytest.fixture
def check(cli):
    saved("base.json", "old", 400)
    return lambda *words, code=0: cli("check", "new.json", *words, code=code).stdout


def test_floors(check, refused):
    saved("new.json", robust=350, correct=800)
    assert "at least the floor" in check("--min", "union=35", "--min", "Clean=80%,Linf=35")
    assert "under the floor of 35.1%" in check("--min", "union=35.1", code=1)
    refused("did you mean union=35?", "check", "new.json", "--min", "union=0.35")
    refused("unknown metric", "check", "new.json", "--min", "l2=35")
    refused("min.union", "check", "new.json", "--min", "union=nan")
    refused("needs a baseline", "check", "new.json", "--max-drop", "1")


def test_a_drop_within_the_allowance_passes(check):
    saved("new.json", robust=390)
    assert check("--baseline", "base.json").endswith("m: pass\n")


def test_a_confirmed_drop_fails_and_names_the_samples(check):
    saved("new.json", robust=range(15, 400))
    assert "Newly broken samples: 0, 1, 2, 3" in check("--baseline", "base.json", code=1)
    assert "pass" in check("--baseline", "base.json", "--max-drop", "1.5")


def test_a_drop_that_may_be_chance_fails_unless_the_gate_is_not_strict(check):
    saved("new.json", robust=NOISY)
    text = check("--baseline", "base.json", code=1)
    assert "samples would settle it" in text and "m: fail" in text
    assert "m: inconclusive" in check("--baseline", "base.json", "--no-strict")
    with pytest.raises(AssertionError, match="would settle it"):
        assert_robust("new.json", "base.json")
    assert_robust("new.json", "base.json", strict=False)


@pytest.mark.parametrize("name", ["old", "new"])
def test_one_image_never_fails_and_two_do_even_if_the_model_is_unchanged(name):
    assert_robust(record(name, 9, 20), record("old", 10, 20))
    with pytest.raises(AssertionError, match="would settle it"):
        assert_robust(record(name, 8, 20), record("old", 10, 20))


def test_clean_accuracy_is_held_too(check):
    saved("new.json", correct=950)
    assert "FAIL         Clean went" in check("--baseline", "base.json", code=1)


def test_an_unchanged_model_that_gains_beyond_chance_fails(check):
    saved("new.json", "old", 410)
    assert "the attack got weaker" in check("--baseline", "base.json", code=1)


@pytest.mark.parametrize("robust", [401, 399, [*range(2, 403)]])
def test_an_unchanged_model_passes_with_a_few_borderline_samples(robust, check):
    saved("new.json", "old", robust)
    assert check("--baseline", "base.json", "--max-drop", "0", "--strict").endswith("pass\n")


def test_an_unchanged_model_that_loses_is_told_how_to_renew_its_baseline(check):
    saved("new.json", "old", 380)
    text = check("--baseline", "base.json", code=1)
    assert "the attack got stronger" in text and "--overwrite" in text


def test_a_flagged_baseline_is_refused_unless_its_flag_is_accepted(check, refused):
    saved("new.json")
    saved("base.json", "old", flags=["masking"])
    refused("the baseline is unreliable (masking)", "check", "new.json", "--baseline", "base.json")
    assert "pass, with masking accepted" in check("--baseline", "base.json", "--accept", "masking")


def test_masking_is_only_ruled_out_where_it_was_tested(toy_run, cli, check):
    cli("attack", toy_run.best, "--attack", "apgd:steps=2", "--norms", "linf", "--out", "new.json", "--overwrite")
    assert "No sign of gradient masking" in check("--min", "linf=1")
    attacked = Record.load("new.json")
    for checks in (["gradients", "jumps"], []):  # An older record names none, and its stages show only gradients.
        attacked.model_copy(update={"checks": checks}).save("new.json")
        text = check("--min", "linf=1")
        assert "was not tested" in text and "No sign of gradient masking" not in text


def test_a_warning_is_never_printed_as_a_pass(check):
    saved("new.json", flags=["weights"], warnings=["Near chance."])
    assert [line for line in check("--min", "union=1").splitlines() if "chance" in line] == [
        "WARNING      Near chance."
    ]


def test_without_thresholds_the_gate_refuses(refused):
    refused("no threshold", "check", saved("new.json"))
    with pytest.raises(MuonbenchError, match="no threshold"):
        assert_robust("new.json", eps={"linf": "8/255"})


def test_the_projects_thresholds_are_found_from_the_record_and_by_the_assertion(cli):
    saved("project/results/new.json")
    Path("project/pyproject.toml").write_text("[tool.muonbench]\nmin = { union = 45 }")
    assert "floor of 45%" in cli("check", "project/results/new.json", code=1).stdout
    with pytest.raises(AssertionError, match="floor of 45%"):
        assert_robust("project/results/new.json")
    assert_robust("project/results/new.json", union=35)


def test_the_same_files_at_another_size_are_another_question(cli, refused):
    for name, side in (("old", None), ("small", 8), ("big", 16)):
        own = record(name)
        own.data.input_size = side and (1, side, side)
        own.save(f"r/{name}.json")
    refused("input size 1×16×16", "check", "r/big.json", "--baseline", "r/small.json")
    assert "at which size" in cli("check", "r/big.json", "--baseline", "r/old.json").stdout
    assert len(json.loads(cli("report", "r", "--format", "json").stdout)["leaderboards"]) == 3


@pytest.mark.parametrize("option", ["--junit", "--summary"])
def test_no_output_takes_the_place_of_a_record(option, refused):
    before = saved("new.json").read_bytes()
    refused("so it is kept", "check", "new.json", "--min", "union=1", option, "new.json")
    assert Path("new.json").read_bytes() == before


def test_a_class_name_is_no_command_or_mention_on_github(cli):
    for name, robust in (("old", 400), ("new", 300)):
        own = record(name, robust)
        own.data.labels, own.data.class_names = [0] * 1000, ["##[error]x @octocat"]
        own.save(f"{name}.json")
    text = cli("check", "new.json", "--baseline", "old.json", "--summary", "s.md", code=1).stdout
    assert "octocat" in text and "##[" not in text and "@octocat" not in Path("s.md").read_text("utf-8")
    for form in ("markdown", "json", "csv", "latex"):
        assert "##[" not in cli("report", "new.json", "--tables", "classes", "--format", form).stdout


def test_thresholds_are_found_above_a_nested_project(cli, monkeypatch):
    saved("new.json")
    Path("pyproject.toml").write_text("[tool.muonbench]\nmin = { union = 45 }\n[tool.mybench]\nx = 1")
    Path("inner").mkdir()
    Path("inner/pyproject.toml").write_text("[project]\nname = 'muonbench'\n[tool.mypy]\nstrict = true")
    monkeypatch.chdir("inner")
    assert "floor of 45%" in cli("check", "../new.json", code=1).stdout


@pytest.mark.parametrize(
    "table", ["tool.Muonbench", "tools.muonbench", "tool.muon-bench", "muonbench", "tool.muonbnech", "tool.muon"]
)
def test_a_misspelt_table_is_refused(table, refused):
    Path("pyproject.toml").write_text(f"[{table}]\nmin = {{ union = 45 }}")
    refused("name it [tool.muonbench]", "check", saved("new.json"))


@pytest.mark.parametrize("floor", ["0.35", " .35", True, "true", np.float32(0.35), Fraction(7, 20), [35], None])
def test_a_floor_that_is_no_percentage_is_refused(floor):
    with pytest.raises(MuonbenchError, match="in percent|not a number"):
        assert_robust(record(), union=floor)


def test_a_small_floor_needs_its_percent_sign(check):
    saved("new.json", robust=3)
    assert "under the floor of 0.35%" in check("--min", "union=0.35%", code=1)


@pytest.mark.parametrize("baseline", [None, ""])
def test_an_allowed_drop_needs_a_baseline_even_beside_a_floor(baseline):
    with pytest.raises(MuonbenchError, match="needs a baseline"):
        assert_robust(record(), baseline, max_drop=1, clean=50)


def curve(path, name, small):
    own = record(name)
    own.outcomes.insert(0, record(name, small, radius="2/255").outcomes[0])
    own.save(path)


def test_a_floor_names_its_radius_and_can_require_one(check, refused):
    curve("new.json", "m", 900)
    assert "Union (L∞ 8/255) accuracy is 40.00%" in check("--min", "union=35")
    assert "L∞ 2/255 accuracy is 90.00%" in check("--min", "linf=85", "--eps", "Linf=2/255")
    refused("requires L∞ 16/255", "check", "new.json", "--min", "union=35", "--eps", "linf=16/255")


def test_every_radius_is_compared(check):
    curve("base.json", "old", 900)
    curve("new.json", "new", 410)
    assert "FAIL         L∞ 2/255 went from 90.00% to 41.00%" in check("--baseline", "base.json", code=1)
    saved("new.json")
    assert "The baseline has L∞ 2/255" in check("--baseline", "base.json", "--strict", code=1)


@pytest.mark.parametrize("flag", ["masking", "gradients", "saturated", "randomised", "leak", "clean", "labels"])
def test_an_unreliable_record_fails(flag, check):
    saved("new.json", flags=[flag], warnings=["The cause."])
    assert "The cause." in check("--min", "union=1", code=1)


def test_junit_and_the_step_summary(check, monkeypatch):
    saved("new.json", 'a<b>&"|\x01', NOISY)
    Path("summary.md").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    check("--baseline", "base.json", "--min", "union=50", "--no-strict", "--junit", "out/j.xml", code=1)
    suite = ElementTree.parse("out/j.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["5", "1", "2"]
    assert suite.find("testcase").get("classname") == 'a<b>&"| '
    assert Path("summary.md").read_text().startswith('earlier\n## muonbench check of a&lt;b&gt;&amp;"\\|')


def test_thresholds_come_from_pyproject_under_the_flags(check, cli, refused, monkeypatch):
    saved("new.json", robust=370)
    table = '\ufeff[tool.muonbench]\r\nbaseline = "base.json"\r\nmax-drop = 5\r\nmin = { Union = 30 }\r\n'
    Path("pyproject.toml").write_bytes(table.encode())
    assert "floor of 30%" in check("--max-drop", "1", code=1)
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert "allowed drop of 5" in cli("check", "../new.json").stdout
    Path("pyproject.toml").write_text("[tool.muonbench]\nmaxdrop = 5")
    refused("Did you mean 'max_drop'", "check", "../new.json")


def test_the_assertion_for_pytest():
    assert_robust(record(robust=395), saved("base.json", "old"), union=35)
    with pytest.raises(AssertionError, match="under the floor"):
        assert_robust(record(), union=45)
    with pytest.raises(AssertionError, match="Newly broken"):
        assert_robust(record(robust=300), "base.json")


def test_false_alarms_are_rare_and_real_drops_are_caught():
    assert failure_rate(2000, churn=0.04, drop=0, trials=200, strict=False) <= 0.05
    assert failure_rate(2000, churn=0.04, drop=0, trials=200, max_drop=1.25) <= 0.05
    assert failure_rate(5000, churn=0.04, drop=0.02, trials=50) >= 0.95


def test_a_curve_has_few_false_alarms_and_shorter_distances_are_caught():
    assert curve_failure_rate(2000, churn=0.04, shrink=0, trials=60) <= 0.05
    assert curve_failure_rate(1000, churn=0.04, shrink=0.15, trials=20) == 1


def test_a_really_damaged_model_fails(toy_run, cli):
    model, manifest = open_model(toy_run.best)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.std() * seeded(lambda like=parameter: torch.randn_like(like))
    save_model(Path("damaged"), model, manifest)
    shutil.copytree(toy_run.best, "sound")
    for name in ("sound", "damaged"):
        cli("attack", name, "--norms", "linf", "--out", f"{name}.json")
    cli("check", "sound.json", "--baseline", "sound.json", "--strict")
    assert "Newly broken" in cli("check", "damaged.json", "--baseline", "sound.json", code=1).stdout
