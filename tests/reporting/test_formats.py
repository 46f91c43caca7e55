"""Users' text stays text in every format."""

import csv
import io
import json
import logging
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.toys import saved

NAMES = ["a|b", "<script>alert(1)</script>", "50%_&#$x", "=SUM(A1)", "Crème brûlée", "[x](y) *z*", "two\nlines"]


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
    lines = [name.replace("\n", " ") for name in NAMES]
    assert set(lines) <= set(Cells(out["html"]).texts) and Cells(out["html"]).tags.count("script") == 1
    assert [row["method"] for row in csv.DictReader(io.StringIO(out["csv"]))] == [
        "'" * (n[0] == "=") + n for n in lines
    ]
    assert [row["method"] for row in json.loads(out["json"])["leaderboards"][0]["rows"]] == NAMES
    assert all(text in out["latex"] for text in (r"50\%\_\&\#\$x", r"a\textbar{}b", r"\textless{}script"))


@pytest.mark.parametrize("name", ["x\n::error::y", "::error::y", "a\x07\x1b[2J\r\x00b", "caf\udce9", "a\u2028\u202eb"])
def test_control_characters_and_lone_surrogates_are_inert(name, cli):
    saved("results/a.json", name, 400, optimizer=name, warnings=[name], flags=["weights"])
    outputs = [cli("report", "--format", form).stdout for form in ("markdown", "html", "csv", "latex", "robustbench")]
    outputs += [cli("check", "results/a.json", "--min", "union=1", "--junit", "j.xml", "--summary", "s.md").output]
    outputs += [Path(file).read_text("utf-8") for file in ("j.xml", "s.md")]
    for line in (line for output in outputs for line in output.replace("\r\n", "\n").split("\n")):
        assert line.isprintable() and not line.lstrip().startswith("::")
    assert json.loads(cli("report", "--format", "json").stdout)["leaderboards"][0]["rows"][0]["method"] == name


def test_a_folder_whose_name_is_not_utf_8_goes_through_every_command(train, cli, monkeypatch):
    # pytest would put the name in its report, which a parallel worker can't send.
    monkeypatch.setattr(logging.getLogger("muonbench"), "propagate", False)
    run = train("caf\udce9\n", epochs=1, train_samples=32)
    assert cli("attack", run.last, "--attack", "pgd:steps=1").stdout.startswith("caf")
    assert (
        "caf" in cli("inspect", run.last).stdout
        and "caf" in cli("report", run.path, "results", "--format", "html").stdout
    )
