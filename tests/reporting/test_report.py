"""`muonbench report`: what is ranked with what."""

from pathlib import Path

import pytest

from muonbench.formats.outcomes import Outcomes
from tests.toys import first, record, saved


def table(content, title):
    (found,) = (each for each in content["tables"] if each["title"].startswith(title))
    return [dict(zip(found["columns"], row, strict=True)) for row in found["rows"]]


def test_ranks_intervals_and_ties_with_the_leader(report):
    for name, robust in {"b": range(5, 400), "c": range(300), "a": [*range(390), *range(500, 510)]}.items():
        saved(f"results/{name}.json", name, robust)
    rows = table(report(), "cifar10")
    assert [(row["Rank"], row["Method"], row["Paired test"]) for row in rows] == [
        ("1", "a", "leader"),
        ("2", "b", "tied"),
        ("3", "c", "behind"),
    ]
    assert (rows[0]["L∞"], rows[0]["L∞ 95%"]) == ("40.00", "37.0–43.1")


@pytest.mark.parametrize("other", [{"radius": "0.031"}, {"samples": 999}, {"data": "other"}, {"suite": "apgd"}])
def test_records_that_are_not_comparable_never_share_a_ranking(other, report, refused):
    paths = saved("a.json", "a"), saved("b.json", "b", **other)
    boards = report(*paths)["leaderboards"]
    assert [len(board["rows"]) for board in boards] == [1, 1] and boards[0]["title"] != boards[1]["title"]
    refused("not comparable", "check", paths[0], "--baseline", paths[1])


def test_a_black_box_shows_its_access_and_budget_and_ranks_only_beside_its_like(report):
    for name, access, queries in (
        ("a", "scores", 500),
        ("b", "scores", 500),
        ("c", "scores", 900),
        ("d", "labels", 500),
    ):
        made = record(name)
        made.protocol = made.protocol.model_copy(update={"access": access, "queries": queries})
        made.save(f"results/{name}.json")
    boards = {board["title"].partition("fast, ")[2]: len(board["rows"]) for board in report()["leaderboards"]}
    assert boards == {
        "scores only, at most 500 queries an image": 2,
        "scores only, at most 900 queries an image": 1,
        "labels only, at most 500 queries an image": 1,
    }


def test_best_known_is_the_worst_case_over_suites(report):
    paths = saved("a.json", "m", range(400)), saved("b.json", "m", range(10, 405), suite="autoattack")
    assert [board["rows"][0]["best_known"] for board in report(*paths)["leaderboards"]] == [0.39, 0.39]


def test_incomplete_and_corrupt_records_are_named_and_left_out(cli, refused):
    saved("results/good.json", "good")
    Path("results/cut.json").write_text(Path("results/good.json").read_text()[:300])
    unfinished = record("unfinished")
    unfinished.outcomes = [Outcomes(norm="linf", radius="8/255", survived=0, fooled=0, not_tried=first(1000))]
    unfinished.save("results/open.json")
    result = cli("report")
    assert "cut.json is damaged" in result.stderr and "open.json is incomplete" in result.stderr
    assert "| good" in result.stdout and "unfinished" not in result.stdout and "Left out" in result.stdout
    refused("damaged", "check", "results/cut.json")
    refused("incomplete", "check", "results/open.json")
    refused("baseline is incomplete", "check", "results/good.json", "--baseline", "results/open.json")


def test_nothing_to_report_and_bad_options_are_refused(refused):
    refused("run `muonbench attack` first", "report")
    refused("no record or folder", "report", "gone.json")
    refused("so it is kept", "report", saved("r.json"), "--out", "r.json")
    refused("Did you mean 'seeds'", "report", "r.json", "--tables", "seed")


def test_optimizers_are_compared_over_seeds_in_the_papers_shapes(report):
    for optimizer, counts in {"muon": (400, 410, 420), "sgd": (380, 400, 425), "adamw": (300, 305, 310)}.items():
        for seed, count in enumerate(counts):
            for checkpoint, loss in (("best", 0), ("last", 10)):
                name, facts = f"{optimizer}-{seed}", {"optimizer": optimizer, "seed": seed, "checkpoint": checkpoint}
                saved(f"results/{name}-{checkpoint}.json", name, count - loss, weights=name + checkpoint, **facts)
    content = report()
    rows = [(row["Optimizer"], row["L∞"], row["Test"]) for row in table(content, "Over seeds, best")]
    assert rows == [
        ("Muon", "41.00 ± 1.00", "leader"),
        ("SGD", "40.17 ± 2.25", "tied"),
        ("AdamW", "30.50 ± 0.50", "behind"),
    ]
    muon = table(content, "Best and last")[1]
    assert (muon["Best L∞"], muon["Last L∞"]) == ("41.00 ± 1.00", "40.00 ± 1.00")
    assert table(content, "Training time")[0]["L∞"] == "1.5 min"


def test_each_attacks_own_accuracy_gets_a_table(report):
    full = record("m", 300, suite="autoattack", optimizer="muon")
    full.outcomes[0].attacks = {
        "autoattack": first(310),
        "pgd": first(350),
        "cw": first(330),
        "transfer-cw": first(600),
    }
    full.save("r.json")
    content = report("r.json")
    assert table(content, "AutoAttack alone")[0]["Best AutoAttack L∞"] == "31.00"
    assert table(content, "PGD and CW alone")[0]["Best CW L∞"] == "33.00"
    assert table(content, "Transfer alone")[0]["Best CW L∞"] == "60.00"


def test_the_flag_of_any_record_of_a_row_shows(report):
    saved("results/a.json", "m", 400)
    saved("results/b.json", "m", 401, flags=["masking"], warnings=["The cause."])
    content = report()
    assert [(row["L∞"], row["Unreliable"]) for row in table(content, "cifar10")] == [("40.00", "masking")]
    assert content["leaderboards"][0]["rows"][0]["warnings"] == ["The cause."]


@pytest.mark.parametrize("flag", ["masking", "leak"])
def test_a_flag_shows_in_every_table(flag, report):
    for optimizer in ("muon", "sgd"):
        for seed in range(3):
            flags = [flag] * (optimizer == "muon" and seed == 1)
            own = record(
                f"{optimizer}{seed}", 400 + seed, suite="autoattack", optimizer=optimizer, seed=seed, flags=flags
            )
            own.outcomes[0].attacks |= {"pgd": first(500), "transfer-cw": first(600)}
            own.outcomes.insert(0, record(robust=700, radius="2/255").outcomes[0])
            own.save(f"results/{optimizer}{seed}.json")
    tables = report()["tables"]
    assert len(tables) >= 8 and all(flag in str(each["rows"]) for each in tables)


def test_runs_on_other_training_images_are_other_methods(report):
    for seed in range(4):
        own = record(f"m{seed}", 400 + seed, optimizer="muon", seed=seed)
        own.training.data_sha256 = "ab"[seed // 2]
        own.save(f"results/{seed}.json")
    rows = table(report(), "Over seeds")
    assert [(row["Optimizer"], row["Seeds"]) for row in rows] == [
        ("Muon (data hash=b)", "2"),
        ("Muon (data hash=a)", "2"),
    ]


@pytest.mark.parametrize("name", ["out.md", "out.html", "out.tex", "out.csv", "out.json"])
def test_a_report_replaces_an_earlier_report_and_nothing_else(name, cli, refused):
    saved("r.json")
    for flags in ([], ["--title", "Mine", "--columns", "clean"], ["--tables", "seeds"], []):
        cli("report", "r.json", "--out", name, *flags)
    for content in ("# Notes\n\nMine.\n", saved("other.json").read_text()):
        Path(name).write_text(content)
        refused("so it is kept", "report", "r.json", "--out", name)
        assert Path(name).read_text() == content


def test_one_engineers_models_get_no_columns_or_names_of_a_study(cli):
    saved("results/a.json", "imported", 100, notes=["A note about the search."])
    saved("results/b.json", "hardened", 400, optimizer="adamw")
    text = cli("report").stdout
    assert "Best known" not in text and "Extra data" not in text and "Best and last" not in text
    assert "imported: A note about the search." in text
    assert "Optimizer" not in cli("report", "results/a.json").stdout
    assert "Best known" in cli("report", "--columns", "method,best-known").stdout
