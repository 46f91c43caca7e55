"""Recipes as people save them."""

from pathlib import Path

import pytest

from muonbench import MuonbenchError
from muonbench.training.run import resolve_recipe

RECIPE = 'dataset = "cifar10"\narch = "small-cnn"\noptimizer = "muon"\nbatch_size = 64\n[eps]\nlinf = "8/255"\n'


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
