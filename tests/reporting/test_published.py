"""Figures that others reported, and entries for RobustBench."""

import json
from pathlib import Path

import pytest

from muonbench.formats.record import MaskInfo
from tests.toys import record, saved

ENTRY = {"name": "A title", "dataset": "cifar10", "eps": "8/255", "clean_acc": "90.10", "autoattack_acc": "60.5"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_published_figures_stand_apart_as_reported(encoding, report):
    path = Path("model info/cifar10/Linf/Doe2020.JSON")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(ENTRY, indent=1), encoding, newline="\r\n")
    content = report(saved("r.json"), "model info", "--paper", "1")
    assert [row["method"] for board in content["leaderboards"] for row in board["rows"]] == ["m"]
    theirs, paper = content["reported"]
    assert theirs["title"].startswith("Reported") and "60.50" in theirs["rows"][0]
    assert paper["title"].startswith("Reported") and paper["rows"][0][1:7:5] == ["SGD", "40.37"]


def test_every_figure_of_the_papers_tables_is_in_the_paper(shared, report):
    text, tables = (shared / "paper.txt").read_text(), report("--paper", "all")["reported"]
    assert len(tables) >= 14
    for each in tables:
        assert all(
            len(row) == len(each["columns"]) and all(cell.replace(":", "h") in text for cell in row[2:])
            for row in each["rows"]
        )


def test_robustbench_entries_claim_autoattack_only_where_it_ran(cli, report):
    paths = saved("a.json", "quick"), saved("b.json", "real", 390, suite="autoattack")
    cli("report", *paths, "--format", "robustbench", "--out", "site")
    quick, real = (
        json.loads(Path(f"site/model_info/cifar10/Linf/{name}.json").read_text()) for name in ("quick", "real")
    )
    assert (quick["autoattack_acc"], quick["external"], real["autoattack_acc"], real["eps"]) == (
        "",
        "40.00",
        "39.00",
        "8/255",
    )
    assert len(report("site")["reported"][0]["rows"]) == 2


@pytest.mark.parametrize("narrower", [{"mask": MaskInfo(sha256="a" * 64)}, {"errors": [(None, 0)]}])
def test_a_narrower_question_gets_no_robustbench_entry(narrower, cli):
    made = record("narrow", 900)
    made.protocol = made.protocol.model_copy(update=narrower)
    made.save("narrow.json")
    result = cli("report", "narrow.json", saved("plain.json", "plain"), "--format", "robustbench")
    assert list(json.loads(result.stdout)) == ["model_info/cifar10/Linf/plain.json"] and "narrow" in result.stderr
