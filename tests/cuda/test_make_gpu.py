"""`make gpu`, whole, on the simulated device and in an environment that has nothing but what it says that it needs."""

import os
import subprocess
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.toys import ROOT


def with_dependencies(requirements, extras=("",), found=None):
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        is_needed = not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
        key = (requirement.name, *requirement.extras)
        if is_needed and key not in found:
            found[key] = distribution(requirement.name)
            with_dependencies(found[key].requires or [], ("", *requirement.extras), found)
    return found.values()


def bare_python(home):
    """It has muonbench's dependencies and pytest, as links to the installed ones, and not muonbench itself."""
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    for package in with_dependencies([*dependencies, "pytest"]):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    return home / "bin" / "python"


@pytest.mark.slow
@pytest.mark.parametrize("has_cifar", [False, True])
def test_make_gpu_passes_without_a_download_or_the_extra_dev(has_cifar, tmp_path, request):
    python = bare_python(tmp_path / "bare")
    assert subprocess.run([python, "-c", "import jsonschema"], capture_output=True).returncode
    data = request.getfixturevalue("shared") / "data" if has_cifar else tmp_path / "no-data"
    options = f"--small --seconds 3600 --data-dir {data} --out {tmp_path / 'report.md'}"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/cuda/site")}
    command = ["make", "gpu", f"GPU_PYTHON={python}", f"GPU_OPTIONS={options}"]
    end = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    report = Path("report.md").read_text("utf-8")
    assert end.returncode == 0, end.stdout + end.stderr + report
    assert report.count("| passed | ") >= (13 if has_cifar else 8)
    assert ("Training on CIFAR-10" in report) == has_cifar == data.exists()
    assert "device simulated" in report and str(tmp_path) not in report
