"""The command line's threads on cores that other programs use."""

import os
import signal
import sys

import pytest
import torch

from muonbench.errors import Interrupted
from muonbench.runtime import cores, threads
from muonbench.training.learner import Learner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is watched")


@pytest.fixture
def new_process(monkeypatch):
    """Starts again as a process for which torch would take `usual` threads."""

    def begin(usual, idle):
        monkeypatch.setattr(threads, "_usual", None)
        torch.set_num_threads(usual)
        if idle is not None:
            threads.keep_to(idle)

    yield begin
    torch.set_num_threads(1)


@pytest.mark.parametrize(("others", "seconds", "idle"), [(0, 2, 4), (0.8, 2, 4), (1.9, 2, 3), (8, 2, 0), (0.1, 0.1, 4)])
def test_the_watch_counts_the_cores_that_others_left_idle(others, seconds, idle, monkeypatch):
    readings = iter([100, 100 + others])
    monkeypatch.setattr(cores, "_seconds_of_others", lambda _: next(readings))
    watch = cores.CoreWatch({0, 1, 2, 3}, began=0)
    monkeypatch.setattr(cores.time, "monotonic", lambda: seconds)
    assert watch.idle_cores() == idle


def test_only_our_cores_count_and_our_own_time_does_not(monkeypatch):
    table = "cpu  9000 0 0 0\ncpu0 700 100 200 5000 9\ncpu1 8000 0 0 0 0\ncpu10 4000 0 0 0 0\nctxt 5\n"
    monkeypatch.setattr(cores.Path, "read_text", lambda _: table)
    monkeypatch.setattr(cores.os, "times", lambda: (2, 1, 0, 0, 99))
    assert cores._seconds_of_others({0}) == 1000 / os.sysconf("SC_CLK_TCK") - 3


def test_nothing_is_watched_once_the_user_has_chosen(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        patch.delenv("MKL_NUM_THREADS", raising=False)
        assert cores.CoreWatch.start() is None
        patch.delenv("OMP_NUM_THREADS")
        assert cores.CoreWatch.start().cores == os.sched_getaffinity(0)


@pytest.mark.parametrize(("idle", "taken"), [(0, 1), (1, 1), (2, 2), (16, 2)])
def test_a_command_takes_no_more_threads_than_there_are_idle_cores(idle, taken, new_process, cli, toy_run, monkeypatch):
    new_process(2, None)
    monkeypatch.setattr(cores.CoreWatch, "start", lambda: cores.CoreWatch(set()))
    monkeypatch.setattr(cores.CoreWatch, "idle_cores", lambda _: idle)
    result = cli("attack", toy_run.best, "--samples", 2, "--dry-run")
    assert torch.get_num_threads() == taken and ("1 of 2 threads" in result.stderr) == (taken == 1)


@pytest.mark.parametrize(
    ("first", "second", "taken"),
    [((2, 1), (2, 2), 1), ((2, 2), (2, 1), 2), ((2, 1), (3, 3), 3), ((2, 1), (2, None), 2), ((1, None), (2, 2), 2)],
    ids=["now idle", "now busy", "a larger machine", "now chosen", "chosen before"],
)
def test_a_resumed_run_keeps_the_threads_that_were_chosen_for_it(first, second, taken, new_process, train, monkeypatch):
    original, seen = Learner.step, {}

    def step(self, number, *rest):
        seen[number] = torch.get_num_threads()
        if number == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, number, *rest)

    monkeypatch.setattr(Learner, "step", step)
    options = {
        "epochs": 1,
        "train_samples": 64,
        "norms": "none",
        "val_samples": 4,
        "val_steps": 1,
        "diagnostics_every": 0,
    }
    new_process(*first)
    with pytest.raises(Interrupted):
        train("run", **options)
    new_process(*second)
    before = torch.get_num_threads()
    train("run", **options)
    assert seen[1] == taken and torch.get_num_threads() == before
