"""A run that is stopped, killed or spread over ranks."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from muonbench.checkpoint import load_state
from muonbench.errors import Interrupted
from muonbench.training.learner import Learner
from tests.toys import TINY_FLAGS, blobs, contents, finish, image_folder, start, wait_for, weights


def outcome(run):
    rows = [{name: value for name, value in row.items() if "seconds" not in name} for row in run.metrics]
    return weights(run.best), weights(run.last), rows


RIVALS = ["soap", "shampoo", "normuon", "scion", "schedule-free"]


@pytest.mark.parametrize(
    "choice",
    [
        *({"optimizer": name} for name in ("sgd", "adamw", "muon", *RIVALS)),
        {"optimizer": "sam", "opt": {"base": "muon"}},
        {"adversary": "single-step", "extra_data": "more.npz"},
        {"adversary": "few-step", "ema": 0.9},
        {"gradient_projection": 0.5},
        {"val_every": 2},
    ],
    ids=lambda choice: "-".join(map(str, next(iter(choice.items())))),
)
def test_sigterm_and_resume_end_with_the_same_weights(choice, train, monkeypatch):
    if choice.get("optimizer") in RIVALS:
        pytest.importorskip("pytorch_optimizer")
    np.savez("more.npz", **dict(zip(("image", "label"), blobs(50, 3), strict=True)))
    ema = 0 if choice.get("optimizer") == "schedule-free" else 0.9
    options = {"epochs": 3, "ema": ema, "augment": True, "val_samples": 8, "val_steps": 1} | choice
    whole, original = train("whole", **options), Learner.step

    def step(self, number, *rest):
        if number in (2, 7, 18) and rest[-1]:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, number, *rest)

    monkeypatch.setattr(Learner, "step", step)
    for _ in range(3):
        with pytest.raises(Interrupted):
            train("cut", **options)
    assert outcome(train("cut", **options)) == outcome(whole)
    assert whole.metrics[-1]["train_loss"] < whole.metrics[0]["train_loss"]


def test_sigterm_to_the_whole_group_saves_the_state_despite_loader_workers():
    flags = ["--image-size", "8", "--epochs", "500", "--batch-size", "2", "--val-samples", "2", "--workers", "2"]
    process = start(
        "train", "--dataset", image_folder("d"), *TINY_FLAGS, *flags, "--out", "run", start_new_session=True
    )
    wait_for(Path("run/metrics.jsonl").exists, process)
    time.sleep(0.3)
    os.killpg(process.pid, signal.SIGTERM)
    output = finish(process, 143, seconds=120)
    assert f"stopped at step {load_state(Path('run/state.safetensors'))['step']} of" in output
    assert "Traceback" not in output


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
