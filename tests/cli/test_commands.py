import subprocess
import sys

import pytest

from muonbench import plugins
from tests.toys import saved


@pytest.mark.parametrize(
    "words", [["--help"], ["report", "r.json", "--out", "r.html"], ["check", "r.json", "--min", "union=1"]]
)
def test_no_torch_is_imported(words):
    saved("r.json", optimizer="muon")
    command = [sys.executable, "-X", "importtime", "-m", "muonbench", *words]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "click" in imported and "torch" not in imported


def test_list_describes_every_name(cli):
    lines = {line.split()[0]: line.split()[1:] for line in cli("list").stdout.splitlines()}
    for registry in (plugins.OPTIMIZERS, plugins.ARCHITECTURES, plugins.ATTACKS):
        assert all(lines[name] for name in registry.names())
    assert lines["fashion-mini"] and lines["paper-wrn-34-10-muon"]


@pytest.mark.slow
def test_the_demos_models_learn_and_the_normally_trained_one_falls(cli):
    from muonbench.reporting.sources import collect

    assert "normal-training" in cli("demo", "--out", "demo").stdout
    records = {record.model.name: record for record in collect(["demo/results"]).records.values()}
    plain = records.pop("normal-training").robust_accuracy["union"]
    assert len(records) == 3
    assert all(each.clean_accuracy > 0.65 and each.robust_accuracy["union"] > plain + 0.25 for each in records.values())
