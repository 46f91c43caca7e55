"""What users type and save, and the limits on it."""

from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muonbench import MuonbenchError, Record
from muonbench.records import members, to_mask
from muonbench.specs.documents import MAX_BYTES
from muonbench.specs.manifest import Manifest
from muonbench.specs.study import Study
from muonbench.specs.threat import format_radius, parse_norms, parse_radius, parse_threats
from muonbench.training.run import resolve_recipe
from tests.toys import saved

RECIPE = 'dataset = "cifar10"\narch = "small-cnn"\noptimizer = "muon"\nbatch_size = 64\n[eps]\nlinf = "8/255"\n'


@pytest.mark.parametrize("text", ["linf+l1", "L1, Linf", "inf,1", "L_inf l1", "L∞+L1", ["l1", "LINF"]])
def test_norms_in_any_spelling(text):
    assert parse_norms(text) == ["linf", "l1"]


@pytest.mark.parametrize("radius", ["8/255", " 8 / 255 ", 8 / 255, Fraction(8, 255), "8.0/255.", "16/510"])
def test_a_radius_is_exact(radius):
    assert parse_threats({"Linf": radius}) == parse_threats("linf=8/255") != parse_threats("linf=0.031")


@given(st.fractions(0, 1000, max_denominator=10**6))
def test_a_radius_survives_being_written(radius):
    assert parse_radius(format_radius(radius)) == radius


@pytest.mark.parametrize("radius", ["", "nan", "inf", "1/0", "8/255/2", "1e999999999", "-1", None, True])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises(MuonbenchError, match="radius"):
        parse_radius(radius)


@given(st.lists(st.booleans()))
def test_masks(flags):
    assert members(to_mask(flags)) == [index for index, flag in enumerate(flags) if flag]


@pytest.mark.parametrize(
    "text",
    [
        RECIPE.replace("\n", "\r\n"),
        "\ufeff" + RECIPE,
        RECIPE.rstrip(),
        RECIPE.replace("muon", "Muon").replace("linf", "Linf").replace("8/255", "8 / 255").replace("small", "Small"),
        RECIPE.replace("batch_size", "Batch-Size").replace("[eps]", "[EPS]"),
    ],
)
def test_a_recipe_as_people_save_it(text):
    Path("plain.toml").write_text(RECIPE)
    Path("ma récette.TOML").write_bytes(text.encode())
    assert resolve_recipe("ma récette.TOML", {}) == resolve_recipe("plain.toml", {})


def test_flags_override_a_recipe_key_by_key():
    recipe = resolve_recipe("paper-vit-b-muon", {"epochs": 3, "opt": ["polar=svd"]})
    assert (recipe.epochs, recipe.lr, recipe.opt["polar"], recipe.opt["momentum"]) == (3, 1e-3, "svd", 0.9)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RECIPE.encode("utf-16"), "not UTF-8"),
        (RECIPE.replace('"muon"', "muon").encode(), "line 3"),
        (RECIPE.replace("batch_size", "batchsize").encode(), "Did you mean 'batch_size'"),
        (b'extends = "r.toml"', "in a circle"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(content, cause):
    Path("r.toml").write_bytes(content)
    with pytest.raises(MuonbenchError, match=f"r.toml.*{cause}"):
        resolve_recipe("r.toml", {})


@pytest.mark.parametrize("load", [Record.load, Manifest.load, Study.load])
def test_the_limits_on_size_and_nesting(load):
    with Path("big").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(MuonbenchError, match="larger than the limit"):
        load(Path("big"))
    for depth in (40, 100_000):
        lists = "[" * depth + "]" * depth
        Path("deep").write_text(f"recipe = {lists}" if load == Study.load else f'{{"training": {lists}}}')
        with pytest.raises(MuonbenchError, match="nested more than 32 deep"):
            load(Path("deep"))


def test_the_limit_on_a_grid():
    Path("s.toml").write_text("[grid]\n" + "".join(f"option{n} = {list(range(10))}\n" for n in range(30)))
    with pytest.raises(MuonbenchError, match="the limit is 10,000"):
        Study.load(Path("s.toml"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"union": 0.4', '"union": 0.5', "does not match its per-sample outcomes"),
        ('"errored": ""', '"errored": "AQ=="', "do not add up"),
        ('"samples": 1000,\n  "classes"', '"samples": 10,\n  "classes"', "more samples than it names"),
        ('"version": 1', '"version": 2', "newer format"),
    ],
)
def test_an_edited_record_is_refused(old, new, cause):
    path = saved("r.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(MuonbenchError, match=cause):
        Record.load(path)
