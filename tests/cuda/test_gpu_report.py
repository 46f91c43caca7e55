import os
from pathlib import Path

from benchmarks.gpu import Step, report, run_all, steps


def test_the_report_goes_on_past_a_failure_and_a_hang_and_names_no_private_folder(tmp_path):
    Path("fails.py").write_text("raise OSError(__file__)")
    Path("hangs.py").write_text("import time; print('began'); time.sleep(600)")
    Path("waits.py").write_text("import os, time\nwhile not os.path.exists(__file__ + '.go'): time.sleep(0.01)")
    Path("passes.py").write_text("print('an answer'); open(__file__.replace('passes.py', 'waits.py.go'), 'w')")
    todo = [Step("One", ["fails"], 10), Step("Two", ["hangs"], 1), Step("Three", ["passes"], 10)]
    todo.insert(0, Step("Beside them", ["waits"], 0))
    ended = list(run_all(todo, 30, os.environ | {"PYTHONPATH": str(tmp_path)}))
    assert [each.status for each in ended] == [
        "failed with exit code 1",
        "stopped at its time limit",
        "passed",
        "passed",
    ]
    text = report(ended, {tmp_path: "SCRATCH", Path("/"): "~"})
    assert "OSError: SCRATCH/fails.py" in text and "an answer" in text and str(tmp_path) not in text


def test_no_step_names_cifar_unless_it_is_there(tmp_path):
    def names_cifar():
        return any("cifar10" in str(word) for step in steps("cuda", Path("data"), Path("s")) for word in step.words)

    assert not names_cifar()
    Path("data/cifar-10-batches-py").mkdir(parents=True)
    Path("data/cifar-10-batches-py/test_batch").touch()
    assert names_cifar()
