import os
import subprocess
import sys
from contextlib import suppress

import pytest

from muonbench import plugins
from muonbench.cli import main
from tests.toys import saved, start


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


@pytest.mark.parametrize("name", main.commands)
def test_help_has_a_whole_summary_groups_and_an_example(name, cli):
    text, summary = cli(name, "--help").stdout, main.commands[name].help.partition("\n")[0]
    assert f"  muonbench {name}" in text.partition("Example:")[2] and "General:" in text
    assert summary in " ".join(cli("--help").stdout.split())


def test_attack_answers_first_and_briefly(toy_run, cli):
    usual, quiet, verbose = (
        cli(*level, "attack", toy_run.path, "--samples", 8).output for level in ([], ["-q"], ["-v"])
    )
    lines = usual.splitlines()
    assert (
        len(lines) <= 20 and lines[2].split()[:2] == ["Threat", "Accuracy"] and lines[-1].startswith("Next: muonbench")
    )
    assert quiet.splitlines() == lines[1:15] and "race" not in usual and "race" in verbose and "\x1b" not in usual


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_a_bar_and_colours(no_colour, toy_run):
    import pty

    screen, terminal = pty.openpty()
    streams, environment = {"stdout": terminal, "stderr": terminal}, {"NO_COLOR": no_colour, "TERM": "xterm"}
    process = start("attack", toy_run.best, "--norms", "l1", "--attack", "race", env=environment, **streams)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while part := os.read(screen, 4096):
            shown += part
    assert process.wait() == 0 and b" left" in shown and (b"\x1b[1;36m" in shown) != bool(no_colour)
