"""The built-in recipes hold the paper's settings."""

import pytest

from muonbench.formats.recipe import recipe_names
from muonbench.training.plan import complete_recipe
from muonbench.training.run import resolve_recipe


@pytest.mark.parametrize("name", [name for name in recipe_names() if name.startswith("paper-")])
def test_the_papers_recipes(name):
    recipe = complete_recipe(resolve_recipe(name, {}))
    assert name == f"paper-{recipe.arch}-{recipe.optimizer}" and recipe.schedule == "piecewise"
    rates = {"paper-vit-l-adamw": 5e-5, "paper-resnet50-muon": 1e-4, "paper-resnet50-adamw": 1e-4}
    assert recipe.lr == rates.get(name, 1e-3 if "vit" in name else 1.0)
    assert recipe.attack_steps == ({"linf": 5, "l1": 15} if "resnet50" in name else {"linf": 10, "l1": 10})
    assert recipe.opt["weight_decay"] == (0.02 if name == "paper-vit-l-adamw" else 5e-4)
