"""`muonbench attack`: records, resume, ranks and surrogates."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from muonbench import Record, load_model
from muonbench.attacks.pgd import PGD
from muonbench.evaluation.blocks import BlockRunner
from muonbench.store import WORK
from muonbench.threats.norm import get_norm
from tests.toys import THREATS, contents, finish, start, verdicts, wait_for

QUICK = ["--attack", "pgd:steps=5", "--norms", "linf,l2"]


def test_the_record_on_stdout(toy_run, cli):
    result = cli("-v", "attack", toy_run.best, "--json", "--samples", "20", "--out", "r.json")
    record = json.loads(result.stdout)
    assert record == json.loads(Path("r.json").read_text()) and "new breaks" in result.stderr
    assert (record["samples"], record["warnings"], record["protocol"]["suite"]) == (20, [], "fast")
    assert list(record["robust_accuracy"]) == ["linf", "l2", "l1", "union"]
    assert "AutoAttack" not in cli("report", "r.json").stdout


def test_a_killed_attack_resumes_and_two_ranks_agree_with_one(toy_run, cli, refused):
    words = ["attack", toy_run.best, "--batch-size", "8", "--attack", "apgd:steps=20,restarts=1", "--out"]
    process = start(*words, "cut/r.json")
    wait_for(lambda: len(list(Path("cut").rglob("*.safetensors"))) > 12, process)
    process.send_signal(signal.SIGSTOP)
    try:
        refused("another process", *words, "cut/r.json")
        refused("point --out at another folder", *words, "cut/other.json")  # The two would share their shards.
        cli(*words, "whole/r.json")
    finally:
        process.kill()
    finish(process, -signal.SIGKILL)
    shards = {path: path.stat().st_mtime_ns for path in Path("cut").rglob("*.safetensors")}
    assert not Path("cut/r.json").exists()
    finish(start(*words, "cut/r.json", ranks=2))
    assert verdicts("cut/r.json") == verdicts("whole/r.json")
    assert Record.load("cut/r.json").cost.forwards == Record.load("whole/r.json").cost.forwards
    assert shards == {path: path.stat().st_mtime_ns for path in shards}


@pytest.mark.parametrize("suite", ["fast", "full"])
@pytest.mark.parametrize(("samples", "batch"), [(1, 8), (3, 1)])
def test_a_block_of_one_sample_is_stored(suite, samples, batch, toy_run, cli, brief):
    flags = ["--suite", suite, "--surrogate", toy_run.last, "--samples", samples, "--batch-size", batch]
    cli("attack", toy_run.best, *flags, "--eps", "linf=0.3", "--norms", "linf", "--save-adversarial", "--out", "r.json")
    record = Record.load("r.json")
    assert record.complete and record.headline["linf"].fooled == record.correct == 2**samples - 1


def test_finished_work_is_not_done_again(toy_run, cli, monkeypatch):
    cli("attack", toy_run.best, *QUICK, "--out", "r.json")
    before = verdicts("r.json")
    monkeypatch.setattr(BlockRunner, "_run_block", None)
    assert "already done" in cli("attack", toy_run.best, *QUICK, "--out", "r.json").stderr
    Path("r.json").unlink()
    cli("attack", toy_run.best, *QUICK, "--out", "r.json")
    assert verdicts("r.json") == before


@pytest.mark.parametrize("change", ["weights", "samples", "radius", "data"])
def test_other_weights_data_or_radius_never_meet_the_old_shards(change, toy_run, toy_data, train, cli, refused):
    cli("attack", toy_run.best, *QUICK, "--out", "old/r.json")
    arrays = dict(np.load(toy_data))
    np.savez("blobs.npz", **arrays | {"x_test": arrays["x_test"][::-1], "y_test": arrays["y_test"][::-1]})
    model = train("toy", epochs=1).best if change == "weights" else toy_run.best
    flags = {"samples": ["--samples", "30"], "radius": ["--eps", "linf=0.15"], "data": ["--data-dir", "."]}
    words, before = ["attack", model, *QUICK, *flags.get(change, []), "--out"], verdicts("old/r.json")
    refused("differs in its " + {"weights": "model", "radius": "threats"}.get(change, "images"), *words, "old/r.json")
    cli(*words, "old/r.json", "--overwrite")
    cli(*words, "new/r.json")
    assert verdicts("old/r.json") == verdicts("new/r.json") != before


def test_saved_counterexamples_fool_the_reloaded_model_from_inside_ball_and_box(toy_run, cli, brief):
    cli("attack", toy_run.best, "--save-adversarial", "--out", "r.json")
    record, model = Record.load("r.json"), load_model(toy_run.best)
    for norm, radius in THREATS.items():
        parts = [load_file(path) for path in Path("r.adversarial").glob(f"{norm}-*")]
        ids, labels, clean, moved = (
            torch.cat([p[key] for p in parts]) for key in ("ids", "labels", "clean", "adversarial")
        )
        assert sum(1 << index for index in ids.tolist()) == record.headline[norm].fooled
        assert (model(moved).argmax(1) != labels).all() and moved.min() >= 0 and moved.max() <= 1
        assert get_norm(norm).size((moved.double() - clean.double()).flatten(1)).max() <= radius + 1e-7


def test_a_crashed_attack_gives_an_incomplete_record_that_a_second_run_mends(toy_run, cli, refused, monkeypatch):
    words = ["attack", toy_run.best, *QUICK, "--out", "r.json"]
    with monkeypatch.context() as patch:
        patch.setattr(PGD, "ascend", lambda *_, **__: 1 / 0)
        refused("incomplete", *words)
    assert Record.load("r.json").robust_accuracy["union"] == 0
    refused("incomplete", "check", "r.json", "--min", "union=1")
    cli(*words)
    assert Record.load("r.json").robust_accuracy["union"] > 0


def test_a_damaged_shard_is_done_again(toy_run, cli):
    words = ["attack", toy_run.best, *QUICK, "--out", "r.json"]
    cli(*words)
    before = verdicts("r.json")
    for number, (path, content) in enumerate(contents(WORK).items()):
        path.write_bytes(content[:-9] if number % 2 else content[:-1] + bytes([content[-1] ^ 1]))
    Path("r.json").unlink()
    assert "done again" in cli(*words).stderr and verdicts("r.json") == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--samples", "49"], "from 1 to 48"),
        (["--eps", "linf=8"], "did you mean 8/255?"),
        (["--eps", "l2=0,5"], "ambiguous"),
        (["--norms", "linf", "--eps", "l2=1"], "not among the norms"),
        (["--norms", "none"], "no threat"),
        (["--dataset", "fashion-mini"], "takes images of shape"),
        (["--surrogate", "gone"], "no model or run at gone"),
        (["--attack", "pdg"], "Did you mean 'pgd'"),
    ],
)
def test_bad_options_are_refused(flags, cause, toy_run, refused):
    refused(cause, "attack", toy_run.best, *flags)


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors"])
def test_a_truncated_model_is_refused(name, toy_run, refused):
    path = shutil.copytree(toy_run.best, Path("m")) / name
    path.write_bytes(path.read_bytes()[:200])
    refused(f"{path} is damaged", "attack", "m")


def test_a_time_limit_always_lets_the_attack_get_further(toy_run, cli):
    words = ["attack", toy_run.best, *QUICK, "--batch-size", "24", "--out"]
    for _ in range(5):  # Two blocks for the clean pass and for each norm.
        assert "the same command goes on" in cli(*words, "cut/r.json", "--time-limit", "0", code=143).stderr
    cli(*words, "cut/r.json", "--time-limit", "0")
    cli(*words, "whole/r.json")
    assert verdicts("cut/r.json") == verdicts("whole/r.json")


def test_a_dry_run_bounds_the_passes_and_writes_nothing(toy_run, cli):
    words = ["attack", toy_run.best, "--attack", "pgd:steps=20", "--norms", "l2"]
    passes = int(re.search(r"about ([\d,]+) passes", cli(*words, "--dry-run").stdout)[1].replace(",", ""))
    assert not list(Path().iterdir())
    cost = json.loads(cli(*words, "--json").stdout)["cost"]
    assert passes / 3 < cost["forwards"] + cost["backwards"] < 1.1 * passes


def test_a_file_as_out_always_holds_the_result(toy_run, cli, refused):
    cli("attack", toy_run.last, *QUICK, "--out", "r.json")
    cli("attack", toy_run.path, *QUICK, "--out", "r.json", "--overwrite")
    assert Record.load("r.json").model.checkpoint == "best"
    refused("only one model", "attack", toy_run.best, toy_run.last, "--out", "r.json", "--overwrite")


@pytest.mark.parametrize("file", ["r.json", "r.adversarial/notes.txt"])
def test_overwrite_leaves_a_users_own_files(file, toy_run, refused):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text('{"name": "mine"}')
    refused("so it is kept", "attack", toy_run.best, *QUICK, "--out", "r.json", "--overwrite", "--save-adversarial")
    assert Path(file).read_text() == '{"name": "mine"}'
