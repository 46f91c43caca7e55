"""The laws take in a new threat or metric with no edit, and each fails when a fault of its kind is put back."""

from dataclasses import replace
from pathlib import Path

import pytest

import muonbench
from muonbench import Record, outputs
from muonbench.evaluation.suites import SUITES
from muonbench.formats import metrics
from muonbench.gate import check, comparison, floors
from tests.laws import test_law_1_worse_never_passes as law_1
from tests.laws import test_law_2_asking_for_less as law_2
from tests.laws import test_law_4_more_search as law_4
from tests.laws import test_law_5_knowledge_travels as law_5
from tests.laws import test_law_6_outputs as law_6
from tests.laws.features import Question, pairs, single_features
from tests.laws.world import World, run


@pytest.fixture
def fresh_world(world, tmp_path):
    """Its records are made under whatever the test has changed."""
    (tmp_path / "world").mkdir()
    return World(tmp_path / "world")


def test_a_new_threat_is_enrolled(fresh_world):
    @muonbench.register_threat("top-half")
    class TopHalf(muonbench.ThreatModel):
        most: float = 0.05

        def admit(self, x, proposal):
            change = (proposal - x).clamp(-self.most, self.most)
            change[:, :, x.shape[2] // 2 :] = 0
            return x + change

    question = Question("top-half")
    assert question in single_features() and replace(question, options=frozenset({"eot"})) in pairs()
    for law in (law_1.check_law_1, law_2.check_law_2, law_4.check_law_4, law_5.check_law_5):
        law(fresh_world, question)


def test_a_new_metric_is_enrolled(fresh_world, monkeypatch):
    def on_even_images(record, entries):
        for entry in entries[:1]:
            mask = entry.survived & int("01" * record.samples, 2)
            yield metrics.Metric(
                "even", f"Even ({entry.threat})", "certified", record.samples, (mask,), (entry.threat,)
            )

    monkeypatch.setattr("muonbench.formats.record.MEASURES", [*metrics.MEASURES, on_even_images])
    question = Question(options=frozenset({"radii"}))
    law_1.check_law_1(fresh_world, question)
    sturdy, brittle = (fresh_world.record(model, question) for model in ("sturdy", "brittle"))
    assert run("check", brittle, "--baseline", sturdy).stdout.count("went from 50.00% to 0.00%") == 2

    everything = comparison.figures
    without_it = lambda record: {name: each for name, each in everything(record).items() if each.name != "even"}  # noqa: E731
    monkeypatch.setattr(comparison, "figures", without_it)
    with pytest.raises(AssertionError):
        law_1.check_law_1(fresh_world, question)


def only_the_largest_sizes(monkeypatch, world):
    monkeypatch.setattr(comparison, "figures", lambda record: record.metrics)
    law_1.check_law_1(world, Question("l2", options=frozenset({"radii", "certify"})))


def distances_are_ignored(monkeypatch, world):
    every = comparison.compare
    monkeypatch.setattr(
        check, "compare", lambda *given: [each for each in every(*given) if "distance" not in each.name]
    )
    law_1.check_curves_at_no_accuracy(world)


def a_floor_takes_any_threats(monkeypatch, world):
    monkeypatch.setattr(floors.Floors, "_models_threats", lambda *_: [])
    law_2.check_floor_needs_the_models_threats(world, "spatial")


def a_lacking_figure_is_only_a_doubt(monkeypatch, world):
    monkeypatch.setattr(comparison, "_lacking", lambda name, title: comparison.Difference(name, "inconclusive", title))
    law_2.check_law_2(world, Question(options=frozenset({"radii"})))


def full_leaves_out_the_race(monkeypatch, world):
    monkeypatch.setitem(SUITES, "full", replace(SUITES["full"], entries=SUITES["full"].entries[1:]))
    law_4.check_law_4(world, Question())


def wrong_gradients_raise_no_flag(monkeypatch, world):
    warn = muonbench.findings.Findings.warn
    quiet = lambda findings, flag, text: None if flag == "masking" else warn(findings, flag, text)  # noqa: E731
    monkeypatch.setattr(muonbench.findings.Findings, "warn", quiet)
    assert Record.load(world.record("misleading", Question("l0"))).complete
    law_5.check_law_5(world, Question("l0"))


def a_folder_is_replaced_whole(monkeypatch, world):
    monkeypatch.setattr(outputs, "_copy_users_files", lambda *_: None)
    world.copy("brittle", Question(), "r.json")
    Path("out").mkdir()
    law_6.check_users_files_inside_are_kept(world, "show")


@pytest.mark.parametrize(
    "fault",
    [
        only_the_largest_sizes,
        distances_are_ignored,
        a_floor_takes_any_threats,
        a_lacking_figure_is_only_a_doubt,
        full_leaves_out_the_race,
        wrong_gradients_raise_no_flag,
        a_folder_is_replaced_whole,
    ],
)
def test_a_fault_that_is_put_back_breaks_its_law(fault, monkeypatch, fresh_world):
    with pytest.raises(AssertionError) as failure:
        fault(monkeypatch, fresh_world)
    assert failure.traceback[-1].name.startswith(("check_", "assert_contains"))
