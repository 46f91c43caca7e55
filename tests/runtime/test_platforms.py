"""What Windows, macOS and small machines lack."""

import os
import signal
import warnings
from pathlib import Path

import pytest
import torch

from muonbench.data.catalog import open_split
from muonbench.formats.manifest import Preprocessing
from tests.toys import finish, image_folder, saved, start


@pytest.mark.parametrize("words", [("check", "r.json", "--min", "union=1"), ("report", "r.json"), ("check", "∞.json")])
def test_output_to_a_pipe_in_cp1252(words):
    saved("r.json")
    process = start(*words, env={"PYTHONIOENCODING": "cp1252"}, encoding="utf-8")
    assert "∞" in finish(process, code=0 if "r.json" in words else 2)


@pytest.mark.parametrize("workers", [0, 64])
def test_files_stream_without_signal_masks_and_on_few_cores(workers, monkeypatch):
    images = open_split(str(image_folder("photos")), None, "test", Preprocessing(shape=(1, 8, 8))).images
    monkeypatch.delattr(signal, "pthread_sigmask")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ((pixels, _),) = images.stream(torch.arange(4)[None], None, torch.device("cpu"), workers)
    assert torch.equal(pixels, images.take(torch.arange(4)))


UNGUARDED = """
import multiprocessing
multiprocessing.set_start_method("METHOD", force=True)
import muonbench, torch
from torch.utils.data import DataLoader, TensorDataset
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_trains_where_processes_spawn():
    image_folder("photos")
    options = "dataset='photos', image_size=8, arch='small-cnn', optimizer='sgd', norms='none', epochs=1, workers=1"
    Path("script.py").write_text(UNGUARDED.replace("METHOD", "spawn") + f"muonbench.train({options}, out='run')")
    finish(start(module="script"))
    assert Path("run/best/manifest.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_users_loader_in_a_script_without_a_main_guard_is_refused_with_the_remedy(method):
    loader = "DataLoader(TensorDataset(torch.rand(4, 1, 2, 2), torch.arange(4)), num_workers=1)"
    call = f"muonbench.evaluate(torch.nn.Flatten(), {loader}, threats=dict(linf=0.1))"
    Path("script.py").write_text(UNGUARDED.replace("METHOD", method) + call)
    last_error = finish(start(module="script"), code=1).rpartition("MuonbenchError")[2]
    assert '`if __name__ == "__main__":`' in last_error


def test_arrays_are_read_without_sysconf(toy_data, monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    assert len(open_split(str(toy_data), None, "test").images) == 48
