"""The leaderboard's page says what the committed records say."""

import pytest

from leaderboard import page, published_models
from muonbench import Record, load_model
from muonbench.checkpoint import module_digest
from muonbench.reporting.table import NONE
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


def test_the_committed_model_is_the_one_that_its_record_and_the_readme_describe():
    record = Record.load(page.SINGLE_MODELS / "cifar10-quick-fast-2000.json")
    assert module_digest(load_model(ROOT / "checkpoints" / "cifar10-quick")) == record.model.weights_sha256
    union, clean = (100 * record.masks[name].bit_count() / record.samples for name in ("union", "clean"))
    assert f"{union:.2f}% union at {clean:.2f}% clean" in (ROOT / "README.md").read_text("utf-8") and not record.flags


@pytest.mark.parametrize("entry", published_models.MODELS, ids=lambda entry: entry.model)
def test_no_published_model_falls_below_its_certificate(entry):
    record = Record.load(entry.record)
    assert record.samples == entry.samples and not record.flags
    assert entry.certified == NONE or record.masks["union"].bit_count() >= round(
        float(entry.certified) * entry.samples / 100
    )
