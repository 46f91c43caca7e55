"""An installed copy, far from the checkout, runs the README's commands. pip needs a package index for this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import blocks
from tests.toys import ROOT


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel():
    """Built from a clone, so that it holds only committed files."""
    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
    return next(Path("dist").glob("*.whl"))


def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_readmes_commands(source, shared):
    programs = Path("venv", "bin").absolute()
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-compile", source())
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    imported = run("python", "-c", "import muonbench; print(muonbench.__file__)", env=environment)
    assert Path(imported).is_relative_to(programs.parent)

    Path("data").mkdir()
    Path("data/cifar-10-batches-bin").symlink_to(shared / "data" / "cifar-10-batches-bin")
    for block in blocks("README.md", "sh"):
        if not block.startswith("make"):
            run("bash", "-ex", "-c", block, env=environment)
    assert "Union" in Path("report.html").read_text("utf-8")
