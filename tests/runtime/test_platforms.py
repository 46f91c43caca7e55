"""What Windows, macOS and small machines lack."""

import os
import signal
import warnings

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


def test_arrays_are_read_without_sysconf(toy_data, monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    assert len(open_split(str(toy_data), None, "test").images) == 48
