import os
from pathlib import Path

from benchmarks.gpu import Step, report, run_all


def test_the_report_goes_on_past_a_failure_and_a_hang_and_names_no_private_folder(tmp_path):
    Path("fails.py").write_text("raise OSError(__file__)")
    Path("hangs.py").write_text("import time; print('began'); time.sleep(600)")
    Path("passes.py").write_text("print('an answer')")
    todo = [Step("One", ["fails"], 10), Step("Two", ["hangs"], 1), Step("Three", ["passes"], 10)]
    ended = list(run_all(todo, 30, os.environ | {"PYTHONPATH": str(tmp_path)}))
    assert [each.status for each in ended] == ["failed with exit code 1", "stopped at its time limit", "passed"]
    text = report(ended, {tmp_path: "SCRATCH", Path("/"): "~"})
    assert "OSError: SCRATCH/fails.py" in text and "an answer" in text and str(tmp_path) not in text
