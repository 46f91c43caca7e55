"""A full disk, a read-only folder and truncated files. `benchmarks/faults.py` adds kills at random moments."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from muonbench.errors import Interrupted
from muonbench.training.loop import Loop
from tests.toys import TINY_FLAGS, verdicts, weights


@pytest.fixture(params=["train", "attack"])
def job(request, toy_data, toy_run):
    """The words of a command up to its output, and how to read its result."""
    if request.param == "train":
        words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "2", "--train-samples", "32", "--out"]
        return words, lambda out: (weights(f"{out}/best"), weights(f"{out}/last"))
    words = ["attack", toy_run.best, "--attack", "pgd:steps=3", "--batch-size", "24", "--save-adversarial", "--out"]
    return words, lambda out: verdicts(next(Path(out).glob("*.json")))


def test_the_disk_fills_at_each_write_in_turn(job, cli, refused, monkeypatch):
    (words, result), writes = job, count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: next(writes))
        cli(*words, "whole")
    for room in range(next(writes)):

        def fsync(_, written=count(), room=room):  # noqa: B008
            if next(written) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            refused("No space left on device", *words, f"cut{room}")
        assert not list(Path(f"cut{room}").rglob("*.partial"))
        cli(*words, f"cut{room}")
        assert result(f"cut{room}") == result("whole")


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_a_read_only_output(job, refused):
    Path("locked").mkdir(0o555)
    refused("Permission denied", *job[0], "locked/out")


def test_an_output_below_a_file(job, refused):
    Path("file").touch()
    refused("cannot write file/out", *job[0], "file/out")


def test_each_file_of_an_unfinished_run_is_mended_or_named_when_truncated(toy_data, cli, monkeypatch):
    words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "2", "--train-samples", "64", "--out"]
    cli(*words, "whole")

    def stop(_):
        raise Interrupted("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_log_epoch", stop)
        cli(*words, "half", code=143)
    files = [path.relative_to("half") for path in Path("half").rglob("[!.]*") if path.is_file()]
    assert len(files) == 7
    for number, name in enumerate(files):
        path = shutil.copytree("half", Path(f"copy{number}")) / name
        os.truncate(path, path.stat().st_size // 2)
        if name.name in ("run.json", "state.safetensors"):
            assert str(path) in cli(*words, f"copy{number}", code=2).stderr
        else:
            cli(*words, f"copy{number}")
            assert all(weights(f"copy{number}/{model}") == weights(f"whole/{model}") for model in ("best", "last"))


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "best/manifest.json", "last/model.safetensors"])
def test_a_finished_run_with_a_truncated_file_is_not_called_done(name, toy_data, cli, refused):
    words = ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "1", "--train-samples", "32", "--out", "run"]
    cli(*words)
    os.truncate(f"run/{name}", 100)
    refused(f"run/{name} is damaged", *words)
