"""`muonbench sweep`."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from muonbench import Record
from muonbench.attacks.base import Stage
from muonbench.formats.tuning import TuningResult
from muonbench.runtime.device import Runtime
from muonbench.study.spec import Study
from muonbench.study.sweep import Sweep
from muonbench.training.learner import Learner
from muonbench.training.loop import Loop
from tests.toys import ROOT, contents, finish, start, verdicts

pytestmark = pytest.mark.usefixtures("brief")
STUDY = """
seeds = [0, 1]
[recipe]
dataset = "DATA"
arch = "small-cnn"
arch_opt = { width = 8 }
norms = "linf"
eps = { linf = 0.08 }
epochs = 2
batch_size = 32
train_samples = 96
attack_steps = 1
val_steps = 1
augment = false
[grid]
optimizer = ["muon", "sgd"]
[tuning]
recipe = { epochs = 1 }
[tuning.trials]
muon = { lr = [1e-6, 0.1] }
sgd = { lr = [0.1, 1e30] }
[[attack]]
samples = 8
checkpoints = ["best"]
"""


@pytest.fixture
def study(toy_data):
    def write(old="", new="", name="s.toml"):
        Path(name).write_text(STUDY.replace("DATA", str(toy_data)).replace(old, new), newline="")
        return name

    return write


def test_a_study_tunes_trains_attacks_reports_and_resumes(study, cli, refused, monkeypatch):
    result = cli("sweep", study())
    assert "Over seeds" in result.stdout and "sgd: the best lr, 0.1, is the lowest tried" in result.stderr
    assert json.loads(Path("results/s/tuning/sgd.json").read_text())["trials"][1]["score"] is None
    records = sorted(Path("results/s").glob("*.json"))
    assert len(records) == 4 and Record.load(records[-1]).training.recipe["lr"] == 0.1
    before = contents("results")
    shutil.rmtree("checkpoints")
    monkeypatch.setattr(Learner, "step", None)
    assert cli("sweep", study("\n", "\r\n")).stdout == result.stdout and contents("results") == before
    refused("it has epochs 2, not 3", "sweep", study("epochs = 2", "epochs = 3"))
    refused("other tuning trials", "sweep", study("1e-6", "1e-5"))


def test_a_scaled_decay_shrinks_the_weights_as_much_over_a_run_as_over_a_trial(study, cli, refused):
    path = Path(study("[tuning]", "[tuning]\nscale_decay = true"))
    refused("needs numbers for weight_decay", "sweep", path)
    text = path.read_text().replace("[1e-6, 0.1]", "[0.1], weight_decay = [0.5]").replace("[0, 1]", "[0]")
    text = text.replace("[0.1, 1e30]", "[0.1], weight_decay = [0.01]")
    path.write_text(text.replace("{ epochs = 1 }", "{ epochs = 1, train_samples = 32 }"))
    refused("the run's train_samples", "sweep", path)
    path.write_text(text)
    cli("sweep", path)
    runs = [Record.load(record).training for record in sorted(Path("results/s").glob("*.json"))]
    assert [run.recipe["opt"]["weight_decay"] for run in runs] == [0.25, 0.005]
    path.write_text(text.replace("scale_decay = true", ""))
    refused("from another experiment", "sweep", path)


def test_a_search_keeps_to_its_budget_and_goes_on_from_its_stored_result_when_that_is_raised(study, cli, refused):
    text = Path(study()).read_text().replace("[1e-6, 0.1]", "[0.1, 1e-7, 1e-6, 1e-8, 1e30]")
    text = text.replace("[0.1, 1e30]", "[0.1, 1e29, 1e30, 1e31]").replace("seeds = [0, 1]", "")

    def with_budget(budget):
        Path("s.toml").write_text(text.replace("[tuning]", f"[tuning]\nbudget = {budget}"))
        return "s.toml"

    def rates(name):
        return [trial.options["lr"] for trial in TuningResult.load(f"results/s/tuning/{name}.json").trials]

    cli("sweep", with_budget(2), "--no-attack")
    assert rates("muon") == [1e-6, 1e-7] and rates("sgd") == [1e29, 0.1]
    shutil.rmtree("checkpoints")
    cli("sweep", with_budget(3), "--no-attack")
    assert rates("muon")[:2] == [1e-6, 1e-7] and len(set(rates("muon"))) == 3 and rates("sgd") == [1e29, 0.1, 1e30]
    assert sorted(path.name for path in Path("checkpoints/s/tuning").glob("*-?")) == ["muon-2", "sgd-2"]
    refused("other tuning trials", "sweep", with_budget(2))
    refused("sgd has values for only 4", "sweep", with_budget(5))


def test_workers_under_torchrun_give_the_records_of_one(study, cli):
    finish(
        start(
            "sweep", study("samples = 8", 'samples = 8\nsuite = "apgd"'), "--out", "two", "--runs", "runs-two", ranks=2
        )
    )
    cli("sweep", "s.toml", "--out", "one")
    names = [path.name for path in Path("one").glob("*.json")]
    assert len(names) == 4 and all(verdicts(f"one/{name}") == verdicts(f"two/{name}") for name in names)


def test_a_study_goes_on_past_a_diverged_run(study, cli):
    text = Path(study()).read_text()
    Path("s.toml").write_text(
        text[: text.index("[tuning]")] + "[options.sgd]\nlr = 1e30\n" + text[text.index("[[attack") :]
    )
    assert "Runs that diverged" in cli("sweep", "s.toml").stdout
    assert len(list(Path("results/s").glob("muon*.json"))) == 2


def test_a_time_limit_stops_the_study_so_that_it_can_go_on(study, cli):
    # The whole study comes first, as a stop that fell in an import would leave that module half loaded in this process.
    cli("sweep", study(name="whole.toml"))
    assert "the same command goes on" in cli("sweep", study(), "--time-limit", "0.3", code=143).stderr
    assert "Over seeds" in cli("sweep", "s.toml").stdout
    names = [path.name for path in Path("results/whole").glob("*.json")]
    assert len(names) == 4 and all(verdicts(f"results/s/{name}") == verdicts(f"results/whole/{name}") for name in names)


@pytest.mark.parametrize("ending", ["finished", "diverged"])
def test_a_signal_in_a_runs_last_moments_still_stops_the_study(ending, study, cli, monkeypatch):
    close = Loop._close

    def signalled(self, status):
        if status == ending:
            signal.raise_signal(signal.SIGTERM)
        close(self, status)

    monkeypatch.setattr(Loop, "_close", signalled)
    cli("sweep", study(), code=143)
    assert not Path("checkpoints/s/muon-s0").exists()


def test_a_dry_run_lists_the_tasks_and_writes_nothing(study, cli):
    listed = cli("sweep", study(name="mon étude.toml"), "--dry-run").stdout
    assert "14 of 14 tasks to do" in listed
    assert listed.index("attack muon-s0") < listed.index("train sgd-s0") < listed.index("train muon-s1")
    assert list(contents(".")) == [Path("mon étude.toml")]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[1e-6, 0.1]", "[0.1]", "the same number of tuning trials"),
        ("sgd = { lr = [0.1, 1e30] }", "", "sgd has no tuning trials"),
        ("sgd = { lr", "sgd = { rl", "unknown option of sgd"),
        ("seeds", "sedes", "Did you mean 'seeds'"),
        ("samples = 8", "sample = 8", "Did you mean 'samples'"),
        ("samples = 8", 'suite = "quick"', "unknown suite"),
        ("samples = 8", 'norms = "l3"', "l3"),
        ("samples = 8", "samples = 999", "from 1 to 48"),
        ("samples = 8", 'only = { optimizer = "adamw" }', "no run"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(old, new, cause, study, refused):
    refused(cause, "sweep", study(old, new))
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "leaderboard" / "studies").glob("*.toml")), ids=lambda path: path.stem)
def test_each_shipped_study_is_valid(path):
    names = [task.name for task in Sweep(path, Path("out"), Path("runs"), Runtime(torch.device("cpu"))).tasks()]
    assert len(set(names)) == len(names) > 3


SMALL = """
[recipe]
dataset = "d.npz"
arch = "small-cnn"
optimizer = "sgd"
norms = "linf"
epochs = 1
attack_steps = 1
train_samples = 32
eps = { linf = 0.02, l1 = 1 }
[[attack]]
samples = 4
attack = "pgd:steps=1"
checkpoints = ["last"]
"""


@pytest.fixture
def small(toy_data):
    shutil.copy(toy_data, "d.npz")

    def write(text=SMALL, name="s.toml"):
        Path(name).write_text(text)
        return "sweep", name, "--out", "out"

    return write


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("train_samples = 32\n", "", "train_samples 32, not 260"),
        ("l1 = 1", "l1 = 2", "eps"),
        ("samples = 4", 'samples = 4\nnorms = "l1"', "its threats"),
        ("samples = 4", "samples = 4\nseed = 1", "its seed"),
        ("steps=1", "steps=2", "its attacks"),
        ("x_train", "", "other training images"),
        ("x_test", "", "its images"),
    ],
)
def test_another_experiments_records_are_refused(old, new, cause, small, cli, refused):
    cli(*small())
    shutil.rmtree("checkpoints")
    if old.startswith("x_"):
        arrays = dict(np.load("d.npz"))
        np.savez("d.npz", **arrays | {old: 255 - arrays[old]})
    refused(cause, *small(SMALL.replace(old, new)))


def test_records_under_other_names_are_refused_unless_the_study_only_changed_its_seeds(small, cli, refused):
    cli(*small())
    refused("epochs 1, not 2", *small(SMALL.replace("epochs = 1", "epochs = 2"), "other.toml"))
    assert "s-s0" in cli(*small("seeds = [1]" + SMALL)).stdout


def test_attack_tables_that_differ_in_any_key_each_run(small, cli):
    table = SMALL[SMALL.index("[[attack]]") :]
    more = ['norms = "l1"', 'norms = "L1"', "seed = 1", 'eps = { linf = ["1/255", 0.01] }']
    for _ in range(2):
        cli(*small(SMALL + "".join(f"{table}{line}\n" for line in more)))
    records = [Record.load(path) for path in Path("out").glob("*.json")]
    assert sorted((len(each.outcomes), each.protocol.seed) for each in records) == [(1, 0), (2, 0), (2, 1), (3, 0)]


@pytest.mark.parametrize("with_data", [False, True])
def test_a_study_stored_in_version_1_is_done(with_data, request, cli):
    flags = ["--data-dir", request.getfixturevalue("shared") / "data"] if with_data else []
    home = ROOT / "tests" / "fixtures" / "v1" / "study"
    shutil.copytree(home / "records", "out")
    words = ["sweep", home / "study.toml", "--out", "out", *flags]
    assert "25.70 ± 0.60" in cli(*words).stdout and not Path("checkpoints").exists()


def test_an_incomplete_record_ends_the_study_with_an_error(study, refused, monkeypatch):
    monkeypatch.setattr("muonbench.attacks.fast.race.Race.stages", lambda _: [Stage("", lambda arena: 1 / 0)])
    refused("incomplete", "sweep", study("[0, 1]", "[0]"))


def test_a_search_counts_as_its_budget_towards_the_limit():
    values = [number / 100 for number in range(1, 11)]
    trials = {"muon": dict.fromkeys(("lr", "momentum", "weight_decay", "aux_lr"), values)}
    assert Study.model_validate({"tuning": {"budget": 8, "trials": trials}}).tuning.budget == 8


@pytest.mark.parametrize("axis", ['"opt.momentum"', "opt.momentum"])
def test_a_grid_over_one_option_gets_a_figure(axis, study, cli):
    path = Path(study('["muon", "sgd"]', f'["sgd"]\n{axis} = [0.0, 0.9]'))
    text = path.read_text().replace("epochs = 2", "epochs = 1").replace("[0, 1]", "[0]")
    path.write_text(
        text[: text.index("[tuning]")] + '[[attack]]\nsamples = 4\nattack = "pgd:steps=1"\ncheckpoints = ["best"]'
    )
    assert "run 2 of 2" in cli("sweep", path).stderr
    assert sorted(
        Record.load(each).training.recipe["opt"]["momentum"] for each in Path("results/s").glob("*.json")
    ) == [0, 0.9]
    assert "Starting" not in cli("sweep", path).stderr
    cli("report", "results/s", "--figures", "figures")
    assert {"option.png", "overfitting.png"} <= {each.name for each in Path("figures").iterdir()}


def test_trials_that_cannot_be_told_apart_are_said_to_be_so_before_the_runs(study, cli):
    path = Path(study("[1e-6, 0.1]", "[1e-9, 2e-9]"))
    path.write_text(
        path.read_text().replace(', "sgd"', "").replace("sgd = { lr = [0.1, 1e30] }", "").replace("[0, 1]", "[0]")
    )
    said = cli("sweep", path, "--no-attack").stderr
    assert said.index("can't be told apart") < said.index("run 1 of 1") and "optimum may lie" not in said


def test_a_study_takes_other_threats_and_both_checkpoints(study, cli):
    path = Path(
        study(
            'checkpoints = ["best"]',
            'threat = ["spatial:pixels=1,angles=3", "l0:pixels=1"]\nattack = ["grid", "l0-race:caution=0.01"]',
        )
    )
    text = path.read_text().replace(', "sgd"', "").replace("samples = 8", "samples = 3")
    path.write_text(text[: text.index("[tuning]")] + text[text.index("[[attack]]") :])
    printed = cli("sweep", path).stdout
    assert "Spatial" in printed and "Best − last" in printed and cli("sweep", path).stdout == printed
