"""A record's masks, and the checks on a stored record."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muonbench import MuonbenchError, Record, evaluate
from muonbench.formats.masks import members, to_mask
from tests.toys import labelled, linear, record, saved


@given(st.lists(st.booleans()))
def test_masks(flags):
    assert members(to_mask(flags)) == [index for index, flag in enumerate(flags) if flag]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"union": 0.4', '"union": 0.5', "does not match its per-sample outcomes"),
        ('"errored": ""', '"errored": "AQ=="', "do not add up"),
        ('"samples": 1000,\n  "classes"', '"samples": 10,\n  "classes"', "more samples than it names"),
        ('"version": 4', '"version": 99', "newer format"),
    ],
)
def test_an_edited_record_is_refused(old, new, cause):
    path = saved("r.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(MuonbenchError, match=cause):
        Record.load(path)


@pytest.mark.parametrize("forge", ["all survive", "one more survives", "swap", "smaller radius", "stage"])
def test_masks_that_contradict_the_stages_are_refused(forge):
    model = linear()
    own = evaluate(model, *labelled(model, 40), {"linf": [0.03, 0.06]}, attacks=["pgd:steps=5"]).record
    own.save("honest.json")
    assert Record.load("honest.json") == own
    small, large = own.outcomes
    late = members(large.fooled & ~small.fooled)[0]
    flipped = {
        "all survive": large.fooled,
        "one more survives": 1 << late,
        "swap": 1 << late | 1 << members(large.survived)[0],
        "smaller radius": 1 << members(small.fooled)[0] | 1 << members(large.survived)[0],
    }.get(forge, 0)
    large.survived, large.fooled = large.survived ^ flipped, large.fooled ^ flipped
    large.stages[0].attacked *= forge != "stage"
    own.save("forged.json")
    with pytest.raises(MuonbenchError, match="is damaged: under L∞ 0.06"):
        Record.load("forged.json")


def test_a_record_of_many_long_file_names_is_read_again():
    own = record(samples=110_000)
    own.data.files = [f"{'画像' * 26}{number}.jpg" for number in range(own.samples)]
    own.save("r.json")
    assert Path("r.json").stat().st_size > 2**25 and Record.load("r.json").data.files == own.data.files
