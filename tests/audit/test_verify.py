"""`muonbench verify`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.verify import pass_rate
from muonbench import Record
from muonbench.audit.spot_check import NOISE, SpotCheck
from muonbench.formats.masks import members
from muonbench.formats.outcomes import StageSummary
from tests.toys import ROOT


@pytest.fixture
def words(toy_run, cli):
    cli("attack", toy_run.best, "--attack", "race", "--norms", "linf,l2", "--save-adversarial", "--out", "r.json")
    return ["verify", "r.json", "--model", toy_run.path, "--seed", "7"]


def forge(tidy=True, **changes):
    """Every correct image survives. A `tidy` forger also removes the stages that contradict that."""
    record = Record.load("r.json")
    for entry in record.outcomes:
        entry.survived, entry.fooled, entry.stages = record.correct, 0, [] if tidy else entry.stages
        entry.predicted = []
    record.model_copy(update=changes).save("r.json")


def test_an_honest_record_passes_and_learns_what_could_have_been_missed(words, cli):
    text = cli(*words).stdout
    assert "saved counterexamples fool the model" in text and "Union: 0 of" in text and "could have been missed" in text
    assert "the class that the record states" in text
    assert "0 of 3 claimed" in cli(*words, "--samples", "3").stdout


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [({"tidy": False}, "contradicts itself"), ({}, "its own counterexamples"), ({"counterexamples": None}, "too high")],
)
def test_an_inflated_record_fails(forgery, cause, words, cli):
    forge(**forgery)
    assert cause in cli(*words, code=1).stdout


def test_a_false_counterexample_fails(words, cli):
    path = next(Path("r.adversarial").glob("linf*"))
    content = load_file(path)
    save_file(content | {"adversarial": content["clean"].clone()}, "new", {"norm": "linf", "radius": "2/25"})
    shutil.move("new", path)
    assert "do not fool the model" in cli(*words, code=1).stdout


def _another_wrong_class(record, entry):
    sample = members(entry.fooled)[0]
    entry.predicted[0] = min({0, 1, 2, 3} - {record.data.labels[sample], entry.predicted[0]})


def _the_true_class(record, entry):
    entry.predicted[0] = record.data.labels[members(entry.fooled)[0]]
    record.counterexamples = None


def _a_class_that_the_model_lacks(record, entry):
    entry.predicted[0] = 4


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (_another_wrong_class, "gives 1 of"),
        (_the_true_class, "is no mistake"),
        (_a_class_that_the_model_lacks, "is no mistake"),
        (lambda record, entry: entry.predicted.pop(), "not one predicted class for each"),
    ],
)
def test_a_false_predicted_class_fails(forgery, cause, words, cli):
    record = Record.load("r.json")
    forgery(record, record.outcomes[0])
    record.save("r.json")
    assert cause in cli(*words, "--samples", 1, code=1).stdout


def test_the_classes_of_a_curve_with_several_radii_are_those_of_its_saved_counterexamples(toy_run, cli):
    search = ["--norms", "linf", "--eps", "linf=0.1,0.3", "--curve", "--suite", "fast", "--attack", "pgd:steps=3"]
    cli("attack", toy_run.best, *search, "--samples", 12, "--save-adversarial", "--out", "r.json")
    assert "the class that the record states" in cli("verify", "r.json", "--seed", 0, "--samples", 1).stdout
    shutil.rmtree("r.adversarial")
    assert "so those are not tested" in cli("verify", "r.json", "--seed", 0, "--samples", 1).stdout


def test_a_misclassified_image_that_is_claimed_and_a_removed_flag_fail(train, toy_data, cli):
    arrays = dict(np.load(toy_data))
    np.savez("d.npz", x=arrays["x_train"][:40], y=(arrays["y_train"][:40] + (np.arange(40) == 3)) % 4)
    run = train("run", epochs=3, val_samples=4)
    cli("attack", run.last, "--dataset", "d.npz", "--attack", "race", "--norms", "l2", "--out", "r.json")
    record = Record.load("r.json")
    assert 3 not in members(record.correct)
    record.correct, record.flags, record.outcomes[0].errored = record.correct | 8, [], 0
    record.outcomes[0].fooled, record.outcomes[0].stages = record.outcomes[0].fooled | 8, []
    record.save("r.json")
    text = cli("verify", "r.json", code=1).stdout
    assert "misclassifies 1 clean" in text and "raise the flags leak" in text


def test_another_model_or_other_images_are_refused(words, toy_data, train, refused):
    refused("its weights differ", *words, "--model", train("other", epochs=1, train_samples=32).last)
    arrays = dict(np.load(toy_data))
    np.savez("other.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    refused("are not those of r.json", *words, "--dataset", "other.npz")


def test_a_version_1_record_is_verified_by_its_weights(cli, brief):
    """With one survivor a threat, because today's attacks break enough of the others to fail it at some seeds."""
    home = ROOT / "tests" / "fixtures" / "v1"
    text = cli("verify", home / "record.json", "--model", home / "run" / "best", "--seed", 0, "--samples", 1).stdout
    assert "images are the record's" in text and "got stronger" in text


@pytest.mark.parametrize(("images", "accuracy", "norms"), [(1000, 0.4, 1), (2000, 0.25, 3), (10_000, 0.9, 1)])
def test_the_error_rates_at_the_default_size(images, accuracy, norms):
    assert pass_rate(images, accuracy, norms, 0, NOISE, 20_000) >= 0.99
    assert pass_rate(images, accuracy, norms, 0.02, 0, 20_000) <= 0.05
    plan = SpotCheck(images, round(accuracy * images), NOISE, 0.01)
    assert 0.01 < plan.could_miss(plan.default_size()) < 0.02 < plan.could_miss(20)


def claim_autoattack(record):
    record.protocol.autoattack, record.protocol.attacks["autoattack"] = True, {}
    for entry in record.outcomes:
        entry.attacks["autoattack"] = record.correct


def claim_autoattack_with_its_stages(record):
    claim_autoattack(record)
    for entry in record.outcomes:
        entry.stages += [
            StageSummary(attack="autoattack", name=name) for name in ("apgd-ce", "apgd-t", "fab-t", "square")
        ]


def claim_eot(record):
    own = record.outcomes[0]
    moved = sum(1 << sample for sample in members(own.fooled)[:3])
    own.fooled, own.survived, own.attacks = own.fooled ^ moved, own.survived ^ moved, {}
    own.stages[0].new_breaks = own.stages[0].broken = own.fooled.bit_count()
    record.protocol.eot, record.counterexamples = 1, None


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (claim_autoattack, "did not all run"),
        (claim_autoattack_with_its_stages, "FAIL         L∞ 0.08, autoattack alone"),
        (claim_eot, "too high"),
        (lambda record: setattr(record.protocol, "autoattack", True), "contradicts itself"),
        (lambda record: setattr(record.protocol, "suite", "AutoAttack"), "there is no suite"),
        (lambda record: setattr(record.protocol, "suite", "full"), "has the attack apgd"),
        (lambda record: record.data.labels.reverse(), "its labels are not"),
        (lambda record: setattr(record.protocol, "gradients_from", "twin"), "INCONCLUSIVE"),
    ],
)
def test_a_forged_statement_fails(forgery, cause, words, cli, brief):
    forgery(record := Record.load("r.json"))
    record.save("r.json")
    assert cause in cli(*words, code=1).stdout


def test_an_honest_record_of_a_useless_attack_fails(toy_run, cli):
    cli("attack", toy_run.best, "--attack", "pgd:steps=1,step_size=0.0001", "--norms", "l2", "--out", "r.json")
    assert "too high" in cli("verify", "r.json", code=1).stdout


def test_an_honest_record_of_the_suite_full_passes(toy_run, cli, brief):
    cli("attack", toy_run.best, "--suite", "full", "--norms", "linf", "--samples", 12, "--out", "r.json")
    assert Record.load("r.json").protocol.autoattack and cli("verify", "r.json").stdout.endswith("pass\n")
