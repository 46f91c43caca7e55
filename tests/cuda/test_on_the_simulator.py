"""The tests marked `gpu`, on the simulated device and in a process of their own."""

import re

import pytest

from tests.toys import ROOT, finish, start


@pytest.mark.parametrize("file", ["test_accelerator.py", "test_commands.py", "test_launches.py"])
def test_the_gpu_tests_pass_on_the_simulator(file, tmp_path):
    words = ["-p", "tests.cuda.simulator", "-p", "no:cacheprovider", "-m", "gpu", "--basetemp", tmp_path / "inner"]
    output = finish(start(*words, f"tests/cuda/{file}", module="pytest", cwd=ROOT), seconds=1200)
    assert re.search(r"\d+ passed", output), output
