"""An installed copy, far from the checkout, does a user's whole job. pip needs a package index for this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.toys import ROOT, blobs, image_folder

NET = """
from torch import nn
def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))
"""
JOB = """
python -c "import net, torch; torch.manual_seed(0); torch.save(net.build().state_dict(), 'weights.pt')"
muonbench import net.py:build --weights weights.pt --trust-code --image-size 8 --channels 1 --out start
options="--dataset photos --eps linf=0.1 --no-augment --batch-size 8 --trust-code"
muonbench train $options --init start --optimizer adamw --lr 0.003 --epochs 15 --norms none --out mine
muonbench attack mine --trust-code --out baseline.json
muonbench train $options --recipe harden --init mine --norms linf --out hard
muonbench attack hard --trust-code --out hard.json
muonbench check hard.json --baseline baseline.json --min balanced=30
muonbench export hard --trust-code --out hard.pt2
muonbench show hard.json --baseline baseline.json --trust-code --out page
"""
ONNX_JOB = """
python -c "import net, torch; torch.onnx.export(net.build().eval(), (torch.rand(1, 1, 8, 8),), 'model.onnx')"
muonbench attack model.onnx --dataset photos --eps linf=0.02 --out onnx.json
muonbench check onnx.json --min union=50
muonbench show onnx.json --min union=50 --out page
"""
MATCHED_FILTERS = """
import torch
from torch import nn
def build():
    layer = nn.Linear(64, 4)
    layer.load_state_dict(torch.load("filters.pt"))
    return nn.Sequential(nn.Flatten(), layer)
"""


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel():
    """Built from a clone, so that it holds only committed files."""
    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
    return next(Path("dist").glob("*.whl"))


def git_url():
    return f"git+{ROOT.as_uri()}"


def installed(requirement):
    """The environment variables of a new virtual environment that has it."""
    programs = Path("venv", "bin").absolute()
    run(sys.executable, "-m", "venv", programs.parent)
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    run(programs / "pip", "install", "--no-compile", requirement, env=environment)
    imported = run("python", "-c", "import muonbench; print(muonbench.__file__)", env=environment)
    assert Path(imported).is_relative_to(programs.parent)
    return environment


@pytest.mark.slow
def test_an_installed_wheel_takes_an_onnx_file_to_a_gate_and_a_page():
    environment = installed(f"{wheel()}[onnx]")
    image_folder("photos")
    x, y = blobs(400, 0)
    weight = torch.stack([torch.tensor(x[y == label].mean(0) / 255 - 0.5).flatten() for label in range(4)]).float()
    torch.save({"weight": weight, "bias": -0.5 * weight.sum(1)}, "filters.pt")
    Path("net.py").write_text(MATCHED_FILTERS)
    run("bash", "-ex", "-c", ONNX_JOB, env=environment)
    assert "meets its floors under L∞ 0.02" in Path("page/index.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_takes_an_own_model_from_import_to_export(source):
    environment = installed(source())
    image_folder("photos")
    Path("net.py").write_text(NET)
    run("bash", "-ex", "-c", JOB, env=environment)
    page = Path("page/index.html").read_text("utf-8")
    assert "passes the gate" in page and "its baseline under L∞ 0.1" in page
    assert Path("hard.pt2.json").is_file()
