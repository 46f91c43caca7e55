"""Law 2: no dropped threat, smaller size, weaker or older attack, less access, edited plug-in, unfinished attack or
unreliable baseline turns a fail into a pass."""

from dataclasses import replace
from pathlib import Path

import pytest

from muonbench import MuonbenchError, Record, assert_robust
from muonbench.formats.record import UNRELIABLE, MaskInfo
from muonbench.reporting.leaderboard import boards
from tests.laws.features import NARROWING, Question, is_worst_case, size_of, spelt, takes_a_mask, threat_names
from tests.laws.world import edited, over_questions, run, verdict

FAINT = 1e-4
"""Of a threat's size: so little that it leaves even the brittle model standing."""


def lesser_questions(question):
    """Each asks for less than `question` in one way."""
    yield from (question.without(option) for option in question.options)
    if (smaller := replace(question, factor=0.5)).sizes != question.sizes:
        yield smaller
    if question.suite == "full":
        yield replace(question, suite="fast")


def check_floors_set_without(option, path, question):
    """Whatever floor a narrower record meets when the gate names its question, it does not meet otherwise."""
    record = Record.load(path)
    names = [name for name, metric in record.metrics.items() if option == "errors" or metric.kind != "clean"]
    floors = [["--min", f"{name}=1"] for name in [*names, "balanced", "worst-class", "class:0"]]
    floors += [["--min-distance", f"{norm}=0"] for norm in record.distance]
    for floor in floors:
        assert verdict(path, *floor, *question.gate_flags()) == "pass", floor
        for against in ([], ["--baseline", path]):
            assert verdict(path, *floor, *against, *question.without(option).gate_flags()) == "refused", floor


def check_law_2(world, question):
    """Not even the baseline's own model passes, however lenient the gate."""
    baseline = world.record("sturdy", question)
    for lesser in lesser_questions(question):
        # Under --eot there is no certificate, so to leave out --certify asks for no less.
        if "eot" not in question.options or question.options - lesser.options != {"certify"}:
            record = world.record("sturdy", lesser)
            assert verdict(record, "--baseline", baseline, "--no-strict", "--max-drop", 100) != "pass", lesser
    assert verdict(baseline, "--min", "clean=1", *question.gate_flags()) == "pass"
    for option in question.options & NARROWING.keys():
        check_floors_set_without(option, baseline, question)
    smaller = replace(question, factor=0.5)
    if smaller.sizes != question.sizes:
        assert verdict(world.record("sturdy", smaller), "--min", "clean=1", *question.gate_flags()) == "refused"


@over_questions
def test_a_record_that_asked_for_less_does_not_pass(question, world):
    check_law_2(world, question)


@pytest.mark.parametrize("option", NARROWING)
@pytest.mark.parametrize(
    "threat", [pytest.param(name, marks=[] if is_worst_case(name) else [pytest.mark.slow]) for name in threat_names()]
)
def test_each_threat_keeps_to_a_narrower_question_or_refuses_it(threat, option, world):
    question = Question(threat, options=frozenset({option}))
    if option == "mask" and not takes_a_mask(threat):
        result = world.attack("brittle", *question.attack_flags(None), out="r.json")
        assert result.exit_code == 2 and "a mask means nothing" in result.stderr
        return
    path = world.record("brittle", question)
    assert all(entry.fooled and not entry.survived for entry in Record.load(path).outcomes)
    assert run("verify", path, "--trust-code", "--seed", 0).exit_code == 0  # It replays each counterexample.


@pytest.mark.parametrize("option", NARROWING)
def test_a_narrower_record_is_ranked_only_with_its_like(option, world):
    narrower = Question(options=frozenset({option}))
    paths = [world.record(model, each) for model in ("sturdy", "brittle") for each in (Question(), narrower)]
    found = boards(map(Record.load, paths))
    assert [[row.best_known for row in board.rows] for board in found] == [[1, 0], [1, 0]]
    assert verdict(paths[0], "--min", "linf=1", *narrower.gate_flags()) == "refused"


def check_floor_needs_the_models_threats(world, threat):
    assert world.attack("sturdy", *Question(threat).attack_flags(twin=None), out="other.json").exit_code == 0
    for floor in ("union=35", "balanced=35", "worst-class=35"):
        assert verdict("other.json", "--min", floor) == "refused"
    assert verdict("other.json", "--min", "union=35", "--eps", spelt(threat, size_of(threat))) == "pass"
    assert verdict("other.json", "--min", "clean=35") == "pass"


@pytest.mark.parametrize("threat", list(filter(is_worst_case, threat_names())))
def test_a_floor_on_the_union_is_about_all_of_the_models_own_threats(threat, world):
    check_floor_needs_the_models_threats(world, threat)


@pytest.mark.parametrize("floor", ["union=35", "linf=35", "certified=35", "balanced=35"])
def test_a_floor_is_not_met_at_a_smaller_radius_than_the_models_own(floor, world):
    world.attack("brittle", "--certify", out="whole.json")
    world.attack("brittle", "--certify", "--eps", f"linf={FAINT},l2={FAINT}", out="faint.json")
    assert Record.load("faint.json").score.share == 1
    assert (verdict("whole.json", "--min", floor), verdict("faint.json", "--min", floor)) == ("fail", "refused")


@pytest.mark.parametrize("size", ["patch=2", "PATCH=2.0", "patch:side=2"])
def test_the_size_of_a_threat_that_is_no_ball_can_be_spelt_as_for_attack(size, world):
    record = world.record("sturdy", Question("patch"))
    assert verdict(record, "--min", "patch=90", "--eps", size) == "pass"
    assert verdict(record, "--min", "patch=90", "--eps", size.replace("2", "3")) == "refused"


def test_a_coarser_grid_is_another_size(world):
    world.attack("sturdy", "--threat", "spatial:degrees=30,pixels=1,angles=2", out="coarse.json")
    Path("pyproject.toml").write_text("[tool.muonbench]\neps = { spatial = { degrees = 30, pixels = 1 } }")
    assert verdict("coarse.json", "--min", "union=90") == "refused"
    assert verdict(world.record("sturdy", Question("spatial")), "--min", "union=90") == "pass"


def test_a_weaker_attack_passes_neither_a_baseline_nor_a_gate_that_names_its_suite(world):
    world.attack("brittle", "--threat", "linf", "--attack", "pgd:steps=1,step_size=1e-9", out="weak.json")
    assert verdict("weak.json", "--baseline", world.record("sturdy", Question())) == "refused"
    assert verdict("weak.json", "--min", "linf=1", "--suite", "fast") == "refused"


LESS = {
    "older attacks": {"revision": 1},
    "less access": {"access": "scores"},
    "a budget of queries": {"queries": 10},
    "a mask": {"mask": MaskInfo(sha256="0")},
    "fewer mistakes": {"errors": [(0, None)]},
    "a reject class": {"reject_class": 1},
}


@pytest.mark.parametrize("how", LESS)
def test_a_record_of_a_lesser_protocol_is_refused(how, world):
    baseline = world.record("sturdy", Question())
    record = edited(baseline, lambda record: setattr(record, "protocol", record.protocol.model_copy(update=LESS[how])))
    assert verdict(record, "--baseline", baseline) == "refused"
    if how in ("a mask", "fewer mistakes"):
        assert verdict(record, "--min", "linf=1") == "refused"


def test_a_shorter_curve_fails(world):
    world.attack("sturdy", "--threat", "l2", "--curve", out="far.json")
    near = world.record("sturdy", Question("l2", options=frozenset({"curve"})))
    assert (verdict(near, "--baseline", "far.json"), verdict("far.json", "--baseline", near)) == ("fail", "pass")


@pytest.mark.parametrize("flag", sorted(UNRELIABLE))
def test_a_flag_on_either_record_stops_the_gate_until_it_is_accepted(flag, world):
    sound = world.record("sturdy", Question())
    flagged = edited(sound, lambda record: record.flags.append(flag))
    other = min(UNRELIABLE - {flag})
    assert verdict(sound, "--baseline", flagged, "--accept", other) == "refused"
    assert verdict(flagged, "--baseline", sound, "--accept", other) == "fail"
    assert verdict(flagged, "--baseline", flagged, "--accept", flag) == "pass"
    assert f"pass, with {flag} accepted" in run("check", flagged, "--min", "linf=1", "--accept", flag).stdout
    assert "which you have accepted" in Path("junit.xml").read_text("utf-8")
    assert verdict(world.record("brittle", Question()), "--baseline", flagged, "--accept", flag) == "fail"


def test_a_flag_is_accepted_in_pyproject_and_on_the_page_and_a_misspelt_one_is_refused(world):
    flagged = edited(world.record("sturdy", Question()), lambda record: record.flags.append("masking"))
    assert "Did you mean 'masking'" in run("check", flagged, "--min", "linf=1", "--accept", "masknig").stderr
    Path("pyproject.toml").write_text('[tool.muonbench]\naccept = ["masking"]\nmin = { linf = 1 }')
    assert verdict(flagged, world=world) == "pass" and "in spite of the flags masking" in world.page(flagged)


@pytest.mark.parametrize("stop", [["--time-limit", 0], ["--dataset", "gone.npz"]], ids=["time limit", "refusal"])
def test_an_attack_that_stopped_leaves_no_pass_behind(stop, world):
    world.attack("sturdy", out="r.json")
    before = Path("r.json").read_bytes()
    assert verdict("r.json", "--min", "union=35") == "pass"
    assert world.attack("brittle", "--overwrite", *stop, out="r.json").exit_code != 0
    assert verdict("r.json", "--min", "union=35", world=world) == "refused"
    assert Path("r.json").read_bytes() == before

    assert "already done" in world.attack("sturdy", out="r.json").stderr
    assert verdict("r.json", "--min", "union=35") == "pass"
    world.attack("brittle", "--overwrite", out="r.json")
    assert verdict("r.json", "--min", "union=35") == "fail"


@pytest.mark.parametrize("words", [["gone.json"], ["r.json", "--min", "union=0.3"], ["r.json", "--baseline", "gone"]])
def test_a_refusal_replaces_the_junit_file_of_an_earlier_pass(words, world):
    assert verdict(world.copy("sturdy", Question(), "r.json"), "--min", "linf=1") == "pass"
    assert run("check", *words, "--junit", "junit.xml", "--summary", "summary.md").exit_code == 2
    assert 'failures="1"' in Path("junit.xml").read_text() and ": fail" in Path("summary.md").read_text("utf-8")


THREAT = """
import muonbench

@muonbench.register_threat("tint")
class Tint(muonbench.ThreatModel):
    def admit(self, x, proposal):
        return x + (proposal - x).clamp(-{most}, {most})
"""


def test_an_edited_plug_in_threat_is_another_question(world):
    for model, most in (("sturdy", 0.05), ("brittle", FAINT)):
        Path(f"{model}_tint.py").write_text(THREAT.format(most=most))
        world.attack(model, "--plugin", f"{model}_tint.py", "--threat", "tint", out=f"records/{model}.json")
        assert Record.load(f"records/{model}.json").score.share == 1
    assert verdict("records/brittle.json", "--baseline", "records/sturdy.json") == "refused"
    assert run("report", "records", "--tables", "leaderboard").stdout.count("## ") == 2


def test_an_assertion_with_a_floor_of_its_own_still_has_the_projects_thresholds(world):
    record = world.record("sturdy", Question())
    Path("pyproject.toml").write_text("[tool.muonbench]\neps = { linf = 0.3 }")
    with pytest.raises(MuonbenchError, match="requires L∞ 0.3"):
        assert_robust(record, linf=35)
    assert_robust(record, linf=35, project=False)
