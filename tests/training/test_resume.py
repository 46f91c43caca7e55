"""A run that is stopped, killed or spread over ranks."""

import os
import signal
from pathlib import Path

import pytest

from muonbench.errors import Interrupted
from muonbench.training.learner import Learner
from tests.toys import TINY_FLAGS, contents, finish, start, wait_for, weights


def outcome(run):
    rows = [{name: value for name, value in row.items() if "seconds" not in name} for row in run.metrics]
    return weights(run.best), weights(run.last), rows


@pytest.mark.parametrize(("optimizer", "opt"), [("sgd", {}), ("adamw", {}), ("muon", {}), ("sam", {"base": "muon"})])
def test_sigterm_and_resume_end_with_the_same_weights(optimizer, opt, train, monkeypatch):
    options = {"optimizer": optimizer, "opt": opt, "epochs": 3, "ema": 0.9, "augment": True}
    whole, original = train("whole", **options), Learner.step

    def step(self, number, *rest):
        if number in (2, 7, 18):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, number, *rest)

    monkeypatch.setattr(Learner, "step", step)
    for _ in range(3):
        with pytest.raises(Interrupted):
            train("cut", **options)
    assert outcome(train("cut", **options)) == outcome(whole)


def test_a_killed_run_goes_on_and_a_second_process_is_refused(toy_data, cli, refused):
    words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "5", "--checkpoint-seconds", "0", "--out"]
    process = start(*words, "cut")
    wait_for(Path("cut/metrics.jsonl").exists, process)
    process.send_signal(signal.SIGSTOP)
    try:
        refused("another process", *words, "cut")
    finally:
        process.kill()
    finish(process, -signal.SIGKILL)
    assert "Resuming" in cli(*words, "cut").stderr
    cli(*words, "whole")
    assert all(weights(f"cut/{name}") == weights(f"whole/{name}") for name in ("best", "last"))
    assert not list(Path("cut").glob(".*.partial"))


def test_two_ranks_hold_identical_weights_and_write_one_set_of_files(toy_data, tmp_path):
    (tmp_path / "muonbench_spy.py").write_text(
        "import os, sys\n"
        "from muonbench.checkpoint import module_digest\n"
        "from muonbench.cli import main\n"
        "from muonbench.training.loop import Loop\n"
        "train = Loop.train\n"
        "def spied(self, *args):\n"
        "    train(self, *args)\n"
        "    open('rank' + os.environ['RANK'], 'w').write(module_digest(self.learner.model))\n"
        "Loop.train = spied\n"
        "main()\n"
    )
    flags = ["--optimizer", "sam", "--opt", "base=muon", "--accumulate", "2", "--epochs", "2", "--out", "run"]
    output = finish(start("train", "--dataset", toy_data, *TINY_FLAGS, *flags, ranks=2, module="muonbench_spy"))
    assert Path("rank0").read_text() == Path("rank1").read_text() and output.count("Epoch 2/2") == 1
    models = {f"run/{name}/{file}" for name in ("best", "last") for file in ("manifest.json", "model.safetensors")}
    assert set(map(str, contents("run"))) == models | {"run/run.json", "run/metrics.jsonl", "run/state.safetensors"}
