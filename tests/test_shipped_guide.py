"""docs/shipped.md runs as it is written, on fewer images and queries."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import reference_models
from muonbench import Record
from tests.test_docs import blocks, commands, write_files

PAGE = "docs/shipped.md"
FEWER = {"1000": "8", "10000": "300"}


def run_section(heading, cli):
    for _, *words in commands(f"{PAGE}#{heading}"):
        last = cli(*(FEWER.get(word, word) for word in words))
    assert last.stdout.splitlines()[-1].startswith("RESULT") and ": pass" in last.stdout


def test_from_an_onnx_file_to_a_gate(cli):
    """The file has the form that Keras gives: a batch of 1, channels last, 0 to 255 and a softmax."""
    from tests.models.test_onnx import X, Y, linear_file

    linear_file("model.onnx", batch=1, last=True, scale=255, end="Softmax")
    np.savez("test.npz", x=X.numpy(), y=Y.numpy())
    run_section("From an ONNX file to a gate", cli)
    assert Record.load("shipped.json").clean_accuracy == 1


@pytest.mark.slow
def test_an_export_against_its_source(cli, toy_run):
    pytest.importorskip("onnxscript")
    cli("export", toy_run.best, "--out", "exported.onnx")
    cli("attack", toy_run.best, "--samples", FEWER["1000"], "--out", "source.json")
    run_section("Is the export as robust as its source?", cli)


def test_from_a_tflite_file_to_a_gate(cli, shared, monkeypatch):
    pytest.importorskip("ai_edge_litert")
    section = "A predict function"
    write_files(f"{PAGE}#{section}")
    shutil.copy(shared / "models" / "cifar10_resnet8.tflite", "model.tflite")
    x, y = reference_models.images("cifar10_resnet2b", 8)
    np.savez("test.npz", x=x.numpy(), y=y.numpy())
    run_section(section, cli)
    record = Record.load("box.json")
    assert record.flags == ["scores-only"] and record.score.share < record.clean_accuracy

    monkeypatch.syspath_prepend(Path.cwd())
    names = {}
    try:
        exec(blocks(f"{PAGE}#{section}", "python")[-1].replace("10_000", "300").replace("1000", "8"), names)
    finally:
        sys.modules.pop("predict", None)
    assert names["result"].record.masks == record.masks
