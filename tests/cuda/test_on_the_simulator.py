"""The tests marked `gpu`, on the simulated device in each of its modes, and in a process of their own."""

import re

import pytest

from tests.toys import ROOT, finish, start

QUICK = [
    ("cuda", "accelerator launches shipped"),
    ("cuda", "commands"),
    ("cuda", "certifiers defaults everything recovery"),
    ("mps", "certifiers everything"),
]


def passes(mode, marks, paths, scratch):
    words = ["-p", "tests.cuda.simulator", "-p", "no:cacheprovider", "-m", marks, "--basetemp", scratch / "inner"]
    process = start(*words, *paths, module="pytest", cwd=ROOT, env={"SIMULATED_DEVICE": mode})
    return re.search(r"\d+ passed", finish(process, seconds=3600))


@pytest.mark.parametrize(("mode", "names"), QUICK)
def test_the_gpu_tests_pass_on_the_simulator(mode, names, tmp_path):
    assert passes(mode, "gpu and not slow", [f"tests/cuda/test_{name}.py" for name in names.split()], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "marks"), [("cuda", "gpu and slow"), ("mps", "gpu")])
def test_the_other_gpu_tests_pass_on_the_simulator(mode, marks, tmp_path):
    assert passes(mode, marks, ["tests/cuda"], tmp_path)
