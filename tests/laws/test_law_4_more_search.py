"""Law 4: more search never gives a higher figure, and an image is no safer for the company that it keeps."""

from dataclasses import replace

import pytest
import torch

from benchmarks import reference_models
from muonbench import Record, evaluate
from muonbench.evaluation.suites import SUITES
from tests.laws.features import Question, is_worst_case, questions


def stages(record):
    return {entry.threat: [(stage.attack, stage.name) for stage in entry.stages] for entry in record.outcomes}


def assert_contains(more, less):
    """Every search of `less` ran in `more`, so that no model and no seed could make `more` the higher."""
    for larger, smaller in zip(more.outcomes, less.outcomes, strict=True):
        assert not larger.survived & ~smaller.survived
        assert set(stages(less)[smaller.threat]) <= set(stages(more)[larger.threat])
        assert all(one <= other for one, other in zip(larger.distance or (), smaller.distance or (), strict=True))


def check_law_4(world, question):
    fast, full = (Record.load(world.record("sturdy", replace(question, suite=suite))) for suite in ("fast", "full"))
    assert_contains(full, fast)


def _cases():
    quick, others = questions()
    cases = [pytest.param(each, marks=[pytest.mark.slow] * (each in others)) for each in (*quick, *others)]
    return [case for case in cases if case.values[0].suite == "fast" and is_worst_case(case.values[0].threat)]


@pytest.mark.parametrize("question", _cases(), ids=str)
def test_full_contains_fast(question, world):
    check_law_4(world, question)


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("more", [["--attack", "pgd:steps=2"], ["--surrogate", "brittle"]], ids=lambda flags: flags[0])
def test_an_added_attack_leaves_the_suite_whole(suite, more, world):
    question = Question(suite=suite)
    added = [world.home / word if word == "brittle" else word for word in more]
    assert world.attack("sturdy", *question.attack_flags(None), *added, out="more.json").exit_code == 0
    assert_contains(Record.load("more.json"), Record.load(world.record("sturdy", question)))


def test_an_image_is_no_safer_in_other_company(shared):
    """On the most rugged of the published models, with the survivors apart from the rest, and in tenths."""
    model = reference_models.load("fashion_mmr")
    x, y = reference_models.images("fashion_mmr", 200)
    together = evaluate(model, x, y, {"l2": 1.15}, precision="fp32")
    survivors = together.robust["l2"].nonzero()[:, 0]
    fallen = (~together.robust["l2"]).nonzero()[:, 0]

    def robust(ids):
        return int(evaluate(model, x[ids], y[ids], {"l2": 1.15}, precision="fp32").robust["l2"].sum())

    assert robust(survivors) + robust(fallen) <= len(survivors) + 1
    assert sum(map(robust, torch.arange(200).chunk(10))) <= len(survivors) + 1
