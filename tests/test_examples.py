"""The files in examples/ run as they are."""

import runpy
from pathlib import Path

import pytest

from tests.toys import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def test_the_notebook_shows_a_table_two_figures_and_its_rows():
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": EXAMPLES}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [each["text/html"] for each in shown if "text/html" in each]
    assert "L∞ 0.05" in pages[0] and "distance_l2" in pages[1]
    assert sum("image/png" in each for each in shown) == 2


def test_the_callback_logs_every_epoch_to_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    mlflow = pytest.importorskip("mlflow")
    runpy.run_path(str(EXAMPLES / "log_to_mlflow.py"), run_name="__main__")
    run = mlflow.last_active_run()
    assert [each.step for each in mlflow.MlflowClient().get_metric_history(run.info.run_id, "train_loss")] == [1, 2]
    assert 0 < run.data.metrics["test_linf"] < run.data.metrics["test_clean"]
