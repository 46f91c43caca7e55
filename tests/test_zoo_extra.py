"""The extra `zoo` pins an old timm. pip needs a package index for this test, and the imports need the model hub."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.toys import ROOT

ROBUSTBENCH = "from muonbench.architectures.zoo import Entry; Entry('Wong2020Fast', 'cifar10', 'Linf').build()"


@pytest.mark.slow
def test_robustbench_timm_and_hugging_face_work_in_one_environment(tmp_path):
    """It starts from this environment's packages, as a user adds the extra to an installation that has newer ones."""
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": home}), "ours.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "muonbench", "source/muonbench")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")

    def python(*words):
        subprocess.run([home / "bin" / "python", *words], check=True, env=os.environ | {"PYTHONPATH": ""})

    python("-m", "pip", "install", "--quiet", "--no-compile", "./source[zoo]")
    python("-c", ROBUSTBENCH)
    for folder, source in {"timm": "timm:resnet18.a1_in1k", "hf": "hf:microsoft/resnet-50"}.items():
        python("-m", "muonbench", "import", source, "--out", f"models/{folder}")
        assert Path("models", folder, "model.safetensors").is_file()
