"""Law 1: every figure of a baseline is compared, at every size, and every form of the gate gives one verdict."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muonbench import Record
from muonbench.formats.masks import to_mask
from muonbench.formats.outcomes import Average, Outcomes
from muonbench.gate.check import judge
from muonbench.gate.thresholds import Thresholds
from tests.laws.features import Question
from tests.laws.world import edited, over_questions, run, verdict
from tests.toys import record as toy_record


def every_figure(record):
    """Found apart from the gate: each metric of the record, and of each of its outcomes alone."""
    selections = [record.headline.values(), *([entry] for entry in record.outcomes)]
    return {metric.title: metric for entries in selections for metric in record.metrics_of(entries).values()}


def check_law_1(world, question):
    sturdy = world.record("sturdy", question)
    brittle = world.record("brittle", question)
    before = every_figure(Record.load(sturdy))
    after = every_figure(Record.load(brittle))
    searched = [title for title, metric in before.items() if metric.kind == "worst-case"]
    assert {(before[title].count, after[title].count) for title in searched} <= {(Record.load(sturdy).samples, 0)}
    assert verdict(sturdy, "--baseline", sturdy) == "pass"
    assert verdict(brittle, "--baseline", sturdy, world=world) == "fail"

    lines = run("check", brittle, "--baseline", sturdy).stdout.splitlines()
    failures = " ".join(line for line in lines if line.startswith(("FAIL", "INCONCLUSIVE")))
    for title, metric in before.items():
        if metric.kind != "union" and metric.count - after[title].count > 1:
            assert f"{title} went from" in failures
    assert failures.count("distance went from") == len(Record.load(sturdy).distance)


@over_questions
def test_a_brittle_model_fails_on_every_figure_that_fell(question, world):
    check_law_1(world, question)


def test_a_model_passes_on_the_page_too(world):
    sturdy = world.record("sturdy", Question())
    assert verdict(sturdy, "--baseline", sturdy, world=world) == "pass"
    assert verdict(sturdy, "--min", "linf=90", world=world) == "pass"
    assert verdict(world.record("brittle", Question()), "--min", "linf=90", world=world) == "fail"


def check_curves_at_no_accuracy(world):
    """At a radius that undoes both models, only their distances differ."""
    question = Question(options=frozenset({"curve"}), factor=12)
    sturdy, brittle = (world.record(model, question) for model in ("sturdy", "brittle"))
    assert Record.load(sturdy).score.count == Record.load(brittle).score.count == 0
    assert verdict(brittle, "--baseline", sturdy, world=world) == "fail"
    assert verdict(sturdy, "--baseline", brittle) == "pass"


def test_two_curves_at_no_accuracy_are_compared_by_their_distances(world):
    check_curves_at_no_accuracy(world)


def test_a_baseline_with_nothing_to_lose_is_refused(world):
    brittle = world.record("brittle", Question())
    assert verdict(brittle, "--baseline", brittle, world=world) == "refused"


def test_the_page_opens_with_a_drop_at_the_smaller_radius(world):
    question = Question(options=frozenset({"radii"}), factor=10)
    sturdy, brittle = (world.record(model, question) for model in ("sturdy", "brittle"))
    assert Record.load(sturdy).score.count == 0
    answer = world.page(brittle, "--baseline", sturdy).split("</b>")[0]
    assert "less robust than its baseline. L∞ 0.125 went from 100.00% to 0.00%" in answer


@pytest.mark.parametrize(
    "forged",
    [lambda each: math.inf, lambda each: 1.08 * each, lambda each: each / 2],
    ids=["none", "longer", "shorter"],
)
def test_verify_fails_an_edited_curve(forged, world):
    def forge(record):
        record.outcomes[0].distance = [forged(each) for each in record.outcomes[0].distance]

    flags = ["--threat", "l2", "--curve"]
    assert world.attack("sturdy", *flags, out="true.json").exit_code == 0
    assert run("verify", "true.json", "--trust-code", "--seed", 1).exit_code == 0
    result = run("verify", edited("true.json", forge), "--trust-code", "--seed", 1)
    assert result.exit_code == 1 and "FAIL         L2 curve" in result.stdout


SAMPLES = 200
RADII = {"linf": ("0.01", "0.02", "0.04"), "l2": ("0.5", "1")}


def record_of(name, reach, proved, versions):
    """`reach` and `proved` are, by norm, the radius up to which each image stands and is certified."""
    record = toy_record(name, 0, SAMPLES)
    record.outcomes = []
    for norm, radii in RADII.items():
        for radius in radii:
            survived = to_mask(each > float(radius) for each in reach[norm])
            certified = survived & to_mask(each > float(radius) for each in proved[norm])
            entry = Outcomes(norm=norm, radius=radius, survived=survived, fooled=record.correct & ~survived)
            record.outcomes.append(entry.model_copy(update={"certified": certified}))
        record.outcomes[-1].distance = [each if each <= float(radii[-1]) else math.inf for each in reach[norm]]
    record.averages = [Average(name="fog", options={}, source="made", sha256="0", parts=versions)]
    return record


@given(
    seed=st.integers(0, 10**6),
    norm=st.sampled_from(list(RADII)),
    damage=st.sampled_from(["distances", "certificates", "average"]),
    start=st.floats(0, 0.5),
)
def test_damage_to_any_twentieth_of_the_images_at_any_size_fails(seed, norm, damage, start):
    draw = random.Random(seed)
    reach = {
        name: [draw.uniform(0.05, 1.5) * float(radii[-1]) for _ in range(SAMPLES)] for name, radii in RADII.items()
    }
    versions = {"fog/1": 2**SAMPLES - 1, "fog/2": 2**SAMPLES - 1}
    baseline = record_of("old", reach, reach, versions)
    assert not judge(record_of("new", reach, reach, versions), baseline, Thresholds()).failures

    least = float(RADII[norm][0]) if damage == "certificates" else 0
    weakest_first = [each for each in sorted(range(SAMPLES), key=reach[norm].__getitem__) if reach[norm][each] > least]
    hit = set(weakest_first[int(start * len(weakest_first)) :][: SAMPLES // 20])
    lowered = reach | {norm: [each / 10 if sample in hit else each for sample, each in enumerate(reach[norm])]}
    worse = {
        "distances": (lowered, lowered, versions),
        "certificates": (reach, lowered, versions),
        "average": (reach, reach, versions | {"fog/2": to_mask(sample not in hit for sample in range(SAMPLES))}),
    }[damage]
    assert judge(record_of("new", *worse), baseline, Thresholds()).failures


def test_a_union_that_falls_only_at_the_smaller_radii_fails():
    """The same images used to fall in both norms. Now each norm takes others, and no single accuracy has moved."""
    first, second = ([0.001 if sample % 4 == place else 0.021 for sample in range(SAMPLES)] for place in (0, 1))
    versions = {"fog/1": 1}
    old, new = ({"linf": first, "l2": [40 * each for each in other]} for other in (first, second))
    failures = judge(record_of("new", new, new, versions), record_of("old", old, old, versions), Thresholds()).failures
    assert "union at L∞ 0.02, L2 0.5 against baseline" in [check.name for check in failures]
