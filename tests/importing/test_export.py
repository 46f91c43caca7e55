"""`muonbench export`."""

import json
from pathlib import Path

import pytest
import torch

from muonbench import load_model
from tests.toys import ROOT

NOISY = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) + 0.1 * torch.randn(len(x), 4)
def build():
    torch.manual_seed(0)
    return Net(64, 4)
"""


def reopened(path):
    if path.endswith(".pt2"):
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


@pytest.mark.parametrize("out", ["m.pt2", "m.onnx"])
def test_the_file_gives_the_models_logits_at_any_batch_size(out, cli):
    pytest.importorskip("onnxscript")
    cli("export", ROOT / "checkpoints/reference", "--out", out)
    model, run, described = (
        load_model(ROOT / "checkpoints/reference"),
        reopened(out),
        json.loads(Path(f"{out}.json").read_text()),
    )
    for count in (1, 7, 130):
        assert torch.allclose(run(x := torch.rand(count, 1, 28, 28)), model(x), atol=1e-4)
    assert described["shape"] == [1, 28, 28] and described["class_names"][-1].lower() == "ankle boot"
    assert str(ROOT).encode() not in Path(out).read_bytes()


def test_nothing_is_lost_and_nothing_unproved_is_written(toy_run, toy_data, cli, refused):
    Path("mine.pt2").write_text("mine")
    refused("is kept", "export", toy_run.path, "--out", "mine.pt2")
    refused(".pt2 or .onnx", "export", toy_run.path, "--out", "m.pt")
    for _ in range(2):
        cli("export", toy_run.path, "--out", "m.pt2")
    Path("net.py").write_text(NOISY)
    cli("import", "net.py:build", "--trust-code", "--dataset", toy_data, "--out", "noisy")
    refused("export", "export", "noisy", "--trust-code", "--out", "noisy.pt2")
    assert not Path("noisy.pt2").exists() and Path("mine.pt2").read_text() == "mine"
