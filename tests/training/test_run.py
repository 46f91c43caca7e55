"""What a run does, what it stores, and what it refuses."""

import gc
import json
from pathlib import Path

import pytest
import torch

from muonbench import evaluate, load_model
from muonbench.formats.manifest import RUN, Manifest
from muonbench.training.folder import Run
from muonbench.training.learner import Learner
from muonbench.training.loop import Loop
from tests.toys import contents, image_folder


def test_train_attack_and_report_need_no_paths(words, cli):
    trained = cli(*words)
    assert "muon/hidden" in trained.stderr and "ETA" in trained.stderr
    assert trained.stdout.strip() == "checkpoints/blobs-small-cnn-muon-linf+l1-s0"
    cli("attack", trained.stdout.strip(), "--samples", "12")
    table = cli("report").stdout
    assert "s0 (best)" in table and "s0 (last)" in table and "L∞ 0.08, L2 0.45, L1 1.8" in table


def test_the_manifest_holds_the_whole_recipe_and_best_is_chosen_on_validation(toy_run):
    best, last = (Manifest.load(folder / "manifest.json") for folder in (toy_run.best, toy_run.last))
    scores = [row["val_union"] for row in toy_run.metrics]
    assert scores[best.training.epoch - 1] == max(scores) and last.training.epoch == 8
    assert best.training.recipe["norms"] == ["linf", "l1"] and best.training.recipe["opt"]["polar"] == "quintic"
    assert best.training.seconds > 0 and best.environment["torch"] and best.training.status == "finished"


def test_the_log_has_every_diagnostic(toy_run):
    row = toy_run.metrics[-1]
    names = "train_loss val_clean val_linf val_union best_minus_last condition_mean spectral_norm_max"
    names += " gradient_nuclear_norm momentum_nuclear_norm gradient_update_product orthogonalisation_error"
    assert all(row[name] >= 0 for name in [*names.split(), "radius_estimate_l1"])
    assert set(row["layers"]["3.weight"]) == {"spectral_norm", "condition", "stable_rank", "ceiling"}


def test_adversarial_training_makes_a_model_more_robust(train, images):
    plain, robust = (train(norms, norms=norms, epochs=5, eps={"linf": 0.12}) for norms in ("none", "linf"))
    plain, robust = (evaluate(load_model(run.last), *images, {"linf": 0.12}) for run in (plain, robust))
    assert plain.clean_accuracy > 0.8 and robust.robust_accuracy["linf"] > plain.robust_accuracy["linf"]


def test_early_stopping(train):
    run = train("run", optimizer="sgd", lr=1e-9, epochs=30, patience=2, train_samples=32)
    assert run.info.status == "finished" and 3 <= run.info.epoch < 30


def test_rarer_validation_changes_no_weight_and_always_takes_the_last_epoch(train, cli):
    often, rarely = (train(f"every-{gap}", epochs=5, val_every=gap, train_samples=64) for gap in (1, 2))
    torch.testing.assert_close(*(load_model(run.last).state_dict() for run in (often, rarely)), atol=0, rtol=0)
    scores = {row["epoch"]: row["val_union"] for row in rarely.metrics if "val_union" in row}
    assert scores == {epoch: often.metrics[epoch - 1]["val_union"] for epoch in (2, 4, 5)}
    assert scores[Manifest.load(rarely.best / "manifest.json").training.epoch] == max(scores.values())
    assert len(rarely.metrics) == 5
    cli("attack", rarely.path, "--norms", "linf", "--samples", "8")
    cli("report", "--out", "report.html")
    assert "Validation accuracy by epoch" in Path("report.html").read_text("utf-8")


def test_early_stopping_waits_for_a_validation(train, monkeypatch):
    scores = iter([0.5, 0.4])
    monkeypatch.setattr(Loop, "_validate", lambda *_: {"val_clean": 1.0, "val_union": next(scores)})
    run = train("run", epochs=30, patience=1, val_every=3, train_samples=32)
    assert [Manifest.load(folder / "manifest.json").training.epoch for folder in (run.best, run.last)] == [3, 6]


def test_fine_tuning_starts_from_the_model_and_takes_its_settings(toy_run, cli):
    cli("train", "--recipe", "e-at", "--init", toy_run.path, "--lr", "1e-7", "--attack-steps", "1", "--out", "run")
    before, after = (dict(load_model(path).named_parameters()) for path in (toy_run, "run/last"))
    torch.testing.assert_close(before, after, atol=1e-4, rtol=0)
    assert Manifest.load("run/last/manifest.json").radii == Manifest.load(toy_run.best / "manifest.json").radii


def test_an_image_folder_trains_and_its_own_images_are_flagged(train, cli):
    run = train(
        "run", dataset=image_folder("pets"), image_size=8, batch_size=16, val_samples=8, augment=True, workers=0
    )
    assert json.loads(cli("attack", run.last, "--norms", "linf", "--json").stdout)["samples"] == 16
    Path("pets/train").rename("flat")
    run = train("leaky", dataset="flat", image_size=8, batch_size=16, val_samples=8, epochs=1, workers=0)
    assert "leak" in json.loads(cli("attack", run.last, "--norms", "linf", "--json").stdout)["flags"]


def test_divergence_exits_1_keeps_the_best_model_and_shows_in_the_report(words, cli, monkeypatch):
    original = Learner.step
    monkeypatch.setattr(Learner, "step", lambda s, n, x, *rest: original(s, n, x if n < 10 else x * torch.nan, *rest))
    for _ in range(2):
        assert "diverged" in cli(*words, "--epochs", "3", "--out", "checkpoints/run", code=1).stderr
    assert load_model("checkpoints/run")(torch.rand(1, 1, 8, 8)).isfinite().all()
    assert "Runs that diverged" in cli("report").stdout


def test_a_run_is_never_overwritten(words, cli, refused):
    first = cli(*words).stdout.strip()
    before = contents(first)
    assert "already done" in cli(*words).stderr
    refused("lr 0.03, not 0.1", *words, "--lr", "0.1", "--out", first)
    assert cli(*words, "--lr", "0.1").stdout.strip() != first
    refused("not empty and is not a run", *words, "--out", "checkpoints")
    assert contents(first) == before


def test_a_run_that_another_worker_opens_during_the_check_is_not_refused(words, cli, monkeypatch):
    info, glob = Run(Path(cli(*words).stdout.strip())).info, Path.glob

    def opened_just_before(folder, pattern):
        info.save(folder / RUN)
        return glob(folder, pattern)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "glob", opened_just_before)
        assert Run(Path("shared")).check_free(info) == info


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--optimizer", "moun"], "Did you mean 'muon'"),
        (["--opt", "momentun=0.9"], "Did you mean 'momentum'"),
        (["--optimizer", "sgd", "--opt", "polar=svd"], "unknown option of sgd 'polar'"),
        (["--optimizer", "sam", "--opt", "nestrov=true"], "Did you mean 'nesterov'"),
        (["--opt", "polar=cubik"], "Did you mean 'cubic'"),
        (["--opt", "momentum=high"], "takes a number"),
        (["--arch", "smallcnn"], "Did you mean 'small-cnn'"),
        (["--dataset", "cifra10"], "Did you mean 'cifar10'"),
        (["--dataset", "gone.npz"], "no data at gone.npz"),
        (["--norms", "linf,l3"], "unknown norm"),
        (["--epochs", "0"], "epochs"),
        (["--lr", "nan"], "lr"),
        (["--accumulate", "5"], "multiple of"),
        (["--train-samples", "9999"], "too few"),
        (["--recipe", "papr"], "Did you mean 'paper'"),
        (["--init", "nowhere"], "no model or run"),
        (["--device", "tpu"], "cannot use the device"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(flags, cause, words, refused):
    refused(cause, *words, *flags)
    assert not contents(".")


def test_a_dry_run_writes_nothing(words, cli):
    text = cli(*words, "--dry-run").stdout
    assert all(part in text for part in ('optimizer = "muon"', "muon/hidden", "Estimated time")) and not contents(".")


def test_a_run_and_its_evaluation_free_their_weights_at_once(train):
    """A sweep trains one large model after another, and the cycle collector does not see the size of a tensor."""

    def held():
        return sum(issubclass(type(each), torch.Tensor) and not each.is_meta for each in gc.get_objects())

    def work(name):
        evaluate(load_model(train(name).best), torch.rand(2, 1, 8, 8), torch.tensor([0, 1]), {"linf": 0.1})

    work("first")  # torch's lazy imports keep the frames that triggered them.
    gc.collect()
    gc.disable()
    try:
        before = held()
        work("second")
        assert held() == before
    finally:
        gc.enable()
