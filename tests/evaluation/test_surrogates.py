"""Transfer attacks from the command line."""

import json

from muonbench import Record
from muonbench.attacks.pgd import PGD


def test_a_surrogates_examples_are_made_once_for_all_targets(toy_run, train, cli, monkeypatch):
    surrogate, other, made, ascend = (
        train("plain", norms="none", epochs=6),
        train("other", epochs=6, seed=1),
        [],
        PGD.ascend,
    )
    monkeypatch.setattr(PGD, "ascend", lambda self, arena, judged: made.append(1) or ascend(self, arena, judged))
    flags = ["--attack", "transfer-pgd:steps=5", "--surrogate", surrogate.last, "--norms", "linf", "--json"]
    records = [json.loads(cli("attack", model, *flags).stdout) for model in (toy_run.best, other.best)]
    assert len(made) == 1 and all(record["robust_accuracy"]["linf"] < record["clean_accuracy"] for record in records)


def test_full_finds_a_normally_trained_surrogate_or_says_how_to_train_one(toy_run, train, cli, brief):
    words = ["attack", toy_run.best, "--suite", "full", "--samples", "3", "--norms", "linf"]
    assert "--norms none" in cli(*words, "--out", "without.json").stderr
    train("checkpoints/plain", norms="none", epochs=1)
    cli(*words, "--out", "with.json")
    assert Record.load("without.json").flags == ["no transfer"]
    assert "transfer-cw" in Record.load("with.json").outcomes[0].attacks
