"""Tuning any option, for each value of a grid."""

from pathlib import Path

import pytest

from muonbench import MuonbenchError, Record, register_optimizer
from muonbench.formats.tuning import TuningResult
from muonbench.study.grid import cells
from muonbench.study.spec import Study

RECIPE = """
[recipe]
dataset = "DATA"
arch = "small-cnn"
arch_opt = { width = 8 }
optimizer = "adamw"
norms = "linf"
eps = { linf = 0.08, l1 = 1 }
epochs = 1
batch_size = 16
train_samples = 128
attack_steps = 1
val_steps = 1
augment = false
[[attack]]
samples = 4
norms = "linf"
attack = "pgd:steps=1"
checkpoints = ["best"]
"""


def cells_of(grid, trials, tuning=""):
    path = Path("s.toml")
    path.write_text(f"{RECIPE}[grid]\n{grid}\n[tuning]\n{tuning}\n[tuning.trials]\n{trials}\n")
    return cells(Study.load(path), path)


@pytest.mark.parametrize(
    ("grid", "trials", "targets"),
    [
        ('objective = ["trades"]', "TRADES = { beta = [1], LR = [1] }", ["objective_opt.beta", "lr"]),
        (
            'objective = ["mart"]',
            "mart = { label_smoothing = [0], weight_decay = [0] }",
            ["label_smoothing", "opt.weight_decay"],
        ),
        ("", "adamw = { eps = [1], ema = [0], arch_opt.width = [4] }", ["opt.eps", "ema", "arch_opt.width"]),
        ('optimizer = ["sam"]', "sam = { rho = [1], momentum = [0] }", ["opt.rho", "opt.momentum"]),
        (
            'adversary = ["few-step"]',
            "few-step = { step = [1] }\nsmall-cnn = { width = [4] }",
            ["adversary_opt.step", "arch_opt.width"],
        ),
        (
            'norms = ["linf,l1"]',
            '"linf+l1" = { norm_choice = ["max"], betas = [[0, 0]] }',
            ["norm_choice", "opt.betas"],
        ),
        ("ema = [0.9]", '"ema-0.9" = { "opt.lr" = [1] }', ["lr"]),
    ],
)
def test_each_option_finds_its_place_in_the_recipe(grid, trials, targets):
    (cell,) = cells_of(grid, trials)
    assert list(cell.as_options(cell.trials[0])) == targets


def test_an_optimizers_own_option_comes_before_the_recipes(registries):
    register_optimizer("slow-start")(lambda params, warmup=10: None)
    (cell,) = cells_of('optimizer = ["slow-start"]', "slow-start = { warmup = [5, 50] }")
    assert cell.recipe(cell.as_options(cell.trials[1])).opt == {"warmup": 50}


def test_a_cell_that_two_tables_name_tries_their_product():
    trials = "sgd = { lr = [1, 2] }\nadamw = { lr = [3, 4] }\ntrades = { beta = [1, 6] }\nmart = { beta = [2, 5] }"
    found = cells_of('optimizer = ["sgd", "adamw"]\nobjective = ["trades", "mart"]', trials)
    assert [len(cell.trials) for cell in found] == [4] * 4
    assert found[1].trials[-1] == {"lr": 2, "beta": 5}


LOSSES = 'objective = ["trades", "mart"]'
MANY = ", ".join(
    f"{name} = {list(range(1, 21))}" for name in ("lr", "beta", "awp", "clip_norm", "epochs", "accumulate")
)


@pytest.mark.parametrize(
    ("grid", "trials", "tuning", "cause"),
    [
        (LOSSES, "trades = { beta = [1, 2] }\nmart = { beta = [1] }", "", "trades has 2, mart has 1"),
        (LOSSES, "adamw = { lr = [1, 2] }\ntrades = { beta = [1, 2] }", "", "trades has 4, mart has 2"),
        (LOSSES, "trades = { beta = [1, 2] }", "", "mart has no tuning trials"),
        (LOSSES, "trades = { beta = [1, 2] }\nmart = { beta = [1] }", "budget = 2", "mart has values for only 1"),
        (LOSSES, "trads = { beta = [1] }", "", "Did you mean 'trades'"),
        (LOSSES, "adamw = { lr = [1] }\ntrades = { lr = [1] }", "", "lr is tuned twice"),
        ('objective = ["trades"]', "trades = { eps = [0.1] }", "", "would not measure the same thing"),
        ("", "adamw = { val_steps = [1, 5] }", "", "would not measure the same thing"),
        ("ema = [0.5]", "adamw = { ema = [0.9] }", "", "both in the grid"),
        ("", "adamw = { epochs = [2] }", "recipe = { epochs = 1 }", "both in the tuning recipe"),
        ('objective = ["trades"]', f"trades = {{ {MANY} }}", "budget = 2", "64,000,000 combinations"),
        ("", f"adamw = {{ lr = {list(range(1, 102))}, awp = {list(range(100))} }}", "", "10,101 runs"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(grid, trials, tuning, cause):
    with pytest.raises(MuonbenchError, match=cause):
        cells_of(grid, trials, tuning)


def test_a_study_tunes_a_loss_and_trains_the_chosen_one(toy_data, cli, refused):
    cells_of(
        'objective = ["trades", "cross-entropy"]', "trades = { beta = [1e4, 1] }\ncross-entropy = { lr = [0.02, 1e-7] }"
    )
    study = Path("s.toml").read_text().replace("DATA", toy_data.as_posix()).replace("epochs = 1", "epochs = 3")
    Path("s.toml").write_text(study.replace("[1e4, 1]", "[-1, 1]"))
    refused("beta of trades cannot be -1", "sweep", "s.toml")
    assert not Path("checkpoints").exists()
    Path("s.toml").write_text(study)
    cli("sweep", "s.toml")
    assert TuningResult.load("results/s/tuning/trades.json").chosen == {"beta": 1}
    recipes = [Record.load(path).training.recipe for path in sorted(Path("results/s").glob("*.json"))]
    assert [(each["lr"], each["objective_opt"]) for each in recipes] == [(0.02, {}), (3e-3, {"beta": 1})]
    assert "Training" not in cli("sweep", "s.toml").stderr
    assert "beta=10000" in cli("report", "results/s", "--tables", "tuning").stdout
