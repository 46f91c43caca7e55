"""The leaderboard's page says what the committed records say."""

import pytest

from leaderboard import page
from tests.toys import ROOT


@pytest.fixture(scope="module")
def report():
    return page.load()


def test_the_page_is_what_the_records_give(report):
    assert (page.HOME / "README.md").read_text("utf-8") == page.render(report), "run `make leaderboard`"


def test_the_readme_shows_the_headline_table(report):
    assert page.headline(report) in (ROOT / "README.md").read_text("utf-8")


def test_every_record_is_ranked_and_reliable(report):
    records = [record for board in report.boards for record in board.ranked]
    assert len(records) == len(list(page.TRACK.glob("*.json")))
    assert not any(record.flags for record in records)
