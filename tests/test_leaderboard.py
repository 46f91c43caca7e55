"""The leaderboard's page says what the committed records say."""

import shutil
from pathlib import Path
from statistics import fmean

import pytest

from leaderboard import page, published_models, single_models, survivors
from muonbench import Record, load_model
from muonbench.checkpoint import module_digest
from muonbench.formats.masks import members
from muonbench.reporting.formats.markdown import grid
from muonbench.reporting.seeds import seeds_table
from tests.toys import ROOT


@pytest.fixture(scope="module")
def tracks():
    return page.load()


@pytest.mark.parametrize("name", page.PAGES)
def test_each_page_is_what_the_records_give(name, tracks):
    assert (page.HOME / name).read_text("utf-8") == page.render(name, tracks), "run `make leaderboard`"


def test_the_readme_shows_the_headline_table(tracks):
    assert grid(tracks["cpu-track"].over_seeds()) in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("name", page.TRACKS)
def test_every_record_is_ranked_and_reliable(tracks, name):
    records = [record for board in tracks[name].report.boards for record in board.ranked]
    assert len(records) == len(list(tracks[name].folder.glob("*.json")))
    assert not any(record.flags for record in records)


def test_every_optimizer_had_as_many_trials_and_chose_no_value_at_an_edge(tracks):
    track = tracks["cpu-track"]
    assert set(track.tuning) == set(track.rivals) == {"SGD", "AdamW", "Muon", "SAM", "SOAP"}
    assert len({len(result.trials) for result in track.tuning.values()}) == 1
    for result in track.tuning.values():
        for option in ("lr", "weight_decay"):
            tried = [trial.options[option] for trial in result.trials]
            assert min(tried) < result.chosen[option] < max(tried)


@pytest.mark.parametrize("name", page.TRACKS)
def test_the_records_are_all_that_their_study_asks_for(name, cli):
    shutil.copytree(page.HOME / name, "out")
    cli("sweep", page.HOME / "studies" / f"{name}.toml", "--out", "out")
    assert not Path("checkpoints").exists()


def test_the_committed_model_is_the_one_that_its_record_and_the_readme_describe():
    record = single_models.load("fast-10000")
    weights = {Record.load(path).model.weights_sha256 for path in single_models.RECORDS.rglob("*.json")}
    assert weights == {module_digest(load_model(ROOT / "checkpoints" / "cifar10-quick"))}
    known = single_models.best_known(record.samples)
    union, clean = (100 * known[name].bit_count() / record.samples for name in ("union", "clean"))
    assert f"{union:.2f}% union at {clean:.2f}% clean" in (ROOT / "README.md").read_text("utf-8") and not record.flags


def test_the_best_known_figure_counts_every_counterexample_of_every_record_and_no_other():
    known = single_models.best_known(10_000)
    records = [Record.load(path) for path in single_models.RECORDS.glob("*.json")]
    for norm in ("linf", "l2", "l1"):
        broken = {sample for each in records if norm in each.headline for sample in members(each.headline[norm].fooled)}
        assert set(members(known[norm])) == set(members(known["clean"])) - broken
    assert known["union"] == known["linf"] & known["l2"] & known["l1"]


@pytest.mark.parametrize("entry", published_models.MODELS, ids=lambda entry: entry.model)
def test_no_published_model_falls_below_its_certificate(entry):
    record = Record.load(entry.record)
    assert record.samples == entry.samples and not record.flags and record.certified
    if entry.certified.replace(".", "").isdigit():  # It is for the same images.
        assert record.score.count >= round(float(entry.certified) * entry.samples / 100)
        assert record.metrics["certified"].count <= round(float(entry.best_attack) * entry.samples / 100)


def test_the_certified_track_shows_what_its_text_says(tracks):
    track, table = tracks["certified"], tracks["certified"].over_seeds()
    verdicts = {row[0]: row[table.columns.index("Test")] for row in table.rows}
    assert verdicts == {"Muon": "leader", "SOAP": "tied", "AdamW": "behind", "SGD": "behind"}
    assert max(track.rivals, key=track.condition) == "Muon"
    assert track.lead("AdamW").is_settled and track.lead("AdamW").size > 0
    assert all(track.lead(name, tracks["certified-equal-time"]).interval[0] > 0 for name in ("SOAP", "AdamW", "SGD"))


def test_the_cpu_track_shows_what_the_claims_and_its_text_say(tracks):
    track = tracks["cpu-track"]
    behind, table = {"SGD", "AdamW", "SAM"}, seeds_table(track.fast, "best")
    assert all(0.015 < track.lead(name).size < 0.02 and track.lead(name).interval[0] > 0 for name in behind)
    verdicts = {name: rest for name, *rest in table.with_columns(["Optimizer", "Test", "To settle"]).rows}
    assert {name for name, (verdict, _) in verdicts.items() if verdict == "behind"} == behind
    assert verdicts["SOAP"] == ["tied", "more images"] and not track.lead("SOAP").is_settled
    assert max(track.rivals, key=lambda name: fmean(track.rivals[name].shares("best", "clean"))) == "SOAP"
    low, high = tracks["cpu-short"].lead("SGD", track).interval
    assert -0.015 < low < 0 < high
    assert 3 * track.condition("Muon") < track.condition("AdamW")
    assert min(track.rivals, key=track.condition) == "Muon"
    assert track.union("SGD") >= track.union("SAM") and track.condition("SGD") > 2 * track.condition("SAM")
    unions = {name: method.shares("best", "union") for name, method in track.rivals.items()}
    assert min(unions["Muon"]) > max(max(unions[name]) for name in behind)
    assert {len(shares) for shares in unions.values()} == {5}
    assert track.tuning["Muon"].tied_with_the_best() == track.tuning["Muon"].trials


def test_the_other_threats_show_what_the_cpu_tracks_text_says(tracks):
    track = tracks["cpu-track"]
    assert all(track.lead("SGD", threat=threat).interval[0] < 0 for threat in ("l0", "patch", "spatial"))
    assert track.lead("SGD", threat="corruptions").interval[0] > 0
    rows = track.unseen_threats().with_columns(["Clean", "Corruptions"]).rows
    assert sorted(rows, key=lambda row: row[0].value) == sorted(rows, key=lambda row: row[1].value)


@pytest.mark.parametrize("run", ["muon-s1", "soap-s1"])
def test_full_breaks_no_image_of_the_cpu_track_that_fast_leaves(run):
    fast, full = (Record.load(page.HOME / "cpu-track" / f"{run}-best-{end}.json") for end in ("fast-2000", "full-100"))
    for norm in ("linf", "l2", "l1"):
        assert not fast.masks[norm] & ~full.masks[norm] & (1 << full.samples) - 1


@pytest.mark.parametrize("name", ["cpu-track", "transformer", "certified"])
def test_the_tuned_runs_are_short_and_end_with_their_loss_still_falling(tracks, name):
    for record in tracks[name].fast.ranked:
        losses = record.training.history["train_loss"]
        assert len(losses) <= 8 and losses[-1] < losses[-2]


def test_the_transformer_studies_show_what_the_claim_and_their_text_say(tracks):
    tuned, paper_rate = tracks["transformer"], tracks["transformer-paper-rate"]
    unions = {name: method.shares("best", "union") for name, method in tuned.rivals.items()}
    assert max(unions["SGD"]) < min(unions["AdamW"]) <= max(unions["AdamW"]) < min(unions["Muon"])
    assert [row[-1] for row in tuned.over_seeds().rows] == ["leader", "tied", "behind"]
    assert [round(100 * tuned.lead(name).size) for name in ("AdamW", "SGD")] == [4, 10], "as the README says"
    assert all(paper_rate.union(name) < tuned.union(name) - 4 for name in unions)
    assert paper_rate.union("SGD") < paper_rate.union("AdamW") > paper_rate.union("Muon") - 2
    for result in tuned.tuning.values():
        tried = [trial.options["lr"] for trial in result.trials]
        assert len(tried) == 5 and min(tried) < result.chosen["lr"] < max(tried)
    sgd = tuned.tuning["SGD"]
    assert sgd.tied_with_the_best() == [trial for trial in sgd.trials if trial.score is not None]


@pytest.mark.parametrize("norms", ["L∞+L1", "L∞", "L1", "L2"])
def test_table_1_in_small_shows_what_the_claim_and_its_text_say(tracks, norms):
    track = tracks["table-1-small"]
    assert track.overfitting("Muon", norms) >= track.overfitting("SGD", norms) > track.overfitting("AdamW", norms)
    history = {name: track.run(name, norms).records["last"][0].training.history for name in ("Muon", "SGD", "AdamW")}
    assert history["Muon"]["train_loss"][24] < history["SGD"]["train_loss"][24]
    validations = [score for score in history["Muon"]["val_linf"] if score is not None]
    assert validations[0] == max(validations)
    assert min(history["AdamW"]["train_loss"]) > 1


def test_fast_breaks_every_image_of_the_committed_model_that_autoattack_breaks():
    fast, other = single_models.load("fast-10000"), single_models.load("autoattack-100")
    for norm in ("linf", "l1"):
        assert not fast.masks[norm] & ~other.masks[norm] & (1 << other.samples) - 1


def test_the_page_says_how_fast_and_apgd_differ_on_the_committed_model():
    fast, apgd = single_models.standing([single_models.load("fast-10000")], 2000), single_models.apgd_masks()
    assert fast["clean"] == apgd["clean"]
    assert [(fast[norm] & ~apgd[norm]).bit_count() for norm in ("linf", "l2", "l1")] == [0, 0, 1]
    assert sum((apgd[norm] & ~fast[norm]).bit_count() for norm in ("linf", "l2", "l1")) == 29


def test_each_record_of_survivors_is_a_whole_attack_on_the_images_of_its_block():
    fast, blocks = single_models.load("fast-10000"), survivors.blocks()
    for path, images in zip(sorted(survivors.RECORDS.glob("*.json")), blocks, strict=True):
        record = Record.load(path)
        assert record.data.labels == [fast.data.labels[image] for image in images]
        assert record.threats == fast.threats and record.clean_accuracy == 1
        assert record.complete and record.protocol.autoattack and not record.flags
        assert record.robust_accuracy["union"] == 1, "a survivor fell, so the page and the README state too much"


def test_the_certified_model_is_the_one_that_its_record_and_the_manual_describe():
    record, folder = Record.load(page.HOME / "certified-model.json"), ROOT / "checkpoints" / "cifar10-certified"
    assert record.model.weights_sha256 == module_digest(load_model(folder)) and record.samples == 10_000
    for path in ("README.md", "docs/certificates.md"):
        assert f"{record.metrics['certified'].share:.2%} certified" in (ROOT / path).read_text("utf-8")
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 5e6
