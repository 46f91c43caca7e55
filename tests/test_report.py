"""`muonbench report`: what is ranked with what, and text that stays text."""

import csv
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from muonbench.records import Outcomes
from tests.toys import first, record, saved

NAMES = ["a|b", "<script>alert(1)</script>", "50%_&#$x", "=SUM(A1)", "Crème brûlée", "[x](y) *z*", "two\nlines"]
ENTRY = {"name": "A title", "dataset": "cifar10", "eps": "8/255", "clean_acc": "90.10", "autoattack_acc": "60.5"}


@pytest.fixture
def report(cli):
    return lambda *words: json.loads(cli("report", "--format", "json", *words).stdout)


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
    assert (rows[0]["Union"], rows[0]["Union 95%"]) == ("40.00", "37.0–43.1")


@pytest.mark.parametrize("other", [{"radius": "0.031"}, {"samples": 999}, {"data": "other"}, {"suite": "apgd"}])
def test_records_that_are_not_comparable_never_share_a_ranking(other, report, refused):
    paths = saved("a.json", "a"), saved("b.json", "b", **other)
    boards = report(*paths)["leaderboards"]
    assert [len(board["rows"]) for board in boards] == [1, 1] and boards[0]["title"] != boards[1]["title"]
    refused("not comparable", "check", paths[0], "--baseline", paths[1])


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
    refused("one of the records", "report", saved("r.json"), "--out", "r.json")
    refused("Did you mean 'seeds'", "report", "r.json", "--tables", "seed")


def test_optimizers_are_compared_over_seeds_in_the_papers_shapes(report):
    for optimizer, counts in {"muon": (400, 410, 420), "sgd": (380, 400, 425), "adamw": (300, 305, 310)}.items():
        for seed, count in enumerate(counts):
            for checkpoint, loss in (("best", 0), ("last", 10)):
                name, facts = f"{optimizer}-{seed}", {"optimizer": optimizer, "seed": seed, "checkpoint": checkpoint}
                saved(f"results/{name}-{checkpoint}.json", name, count - loss, weights=name + checkpoint, **facts)
    content = report()
    rows = [(row["Optimizer"], row["Union"], row["Test"]) for row in table(content, "Over seeds, best")]
    assert rows == [
        ("Muon", "41.00 ± 1.00", "leader"),
        ("SGD", "40.17 ± 2.25", "tied"),
        ("AdamW", "30.50 ± 0.50", "behind"),
    ]
    muon = table(content, "Best and last")[1]
    assert (muon["Best Union"], muon["Last Union"]) == ("41.00 ± 1.00", "40.00 ± 1.00")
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


class Cells(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.texts, self.tags = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_every_format(cli):
    from markdown_it import MarkdownIt

    for number, name in enumerate(NAMES):
        saved(f"results/{number}.json", name, 400 - number, warnings=["careful"])
    out = {form: cli("report", "--format", form).stdout for form in ("markdown", "html", "csv", "latex", "json")}
    rendered = Cells(MarkdownIt().enable("table").render(out["markdown"]))
    assert {" ".join(name.split()) for name in NAMES} <= set(rendered.texts)
    assert set(rendered.tags) == {"h2", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert set(NAMES) <= set(Cells(out["html"]).texts) and Cells(out["html"]).tags.count("script") == 1
    assert [row["method"] for row in csv.DictReader(io.StringIO(out["csv"]))] == [
        "'" * (n[0] == "=") + n for n in NAMES
    ]
    assert [row["method"] for row in json.loads(out["json"])["leaderboards"][0]["rows"]] == NAMES
    assert all(text in out["latex"] for text in (r"50\%\_\&\#\$x", r"a\textbar{}b", r"\textless{}script"))


def test_the_figures(toy_run, cli):
    cli("attack", toy_run.best, "--eps", "linf=0.04,0.08", "--norms", "linf", "--save-adversarial")
    cli("report", "--figures", "site/my figures", "--out", "site/report.md")
    names = {path.stem for path in Path("site/my figures").iterdir()}
    curves = {"accuracy", "condition", "condition-robustness", "spectral-norm", "loss", "nuclear-norm"}
    assert names == curves | {"radius", "cost", "counterexamples-1"}
    assert "](my%20figures/radius.png)" in Path("site/report.md").read_text()
