"""What `evaluate` returns, as a notebook uses it."""

import pickle

import pytest
import torch

from muonbench import MuonbenchError, evaluate
from tests.toys import exactly_robust, labelled, linear

SMALL, LARGE = 0.03, 0.06


@pytest.fixture(scope="module")
def attacked():
    model = linear()
    x, y = labelled(model)
    y[0] = (y[0] + 1) % 5
    threats = {"linf": [SMALL, LARGE], "l2": 0.2}
    return model, x, y, evaluate(model, x, y, threats, attacks=["race"], curve=True, certify=True, name="<b>m</b>")


@pytest.mark.parametrize("radius", [SMALL, LARGE])
def test_every_radius_has_its_own_verdicts_certificates_and_counterexamples(radius, attacked):
    model, x, y, result = attacked
    chosen = result.at(linf=radius)
    exact = exactly_robust(model, x, y, "linf", radius)
    assert torch.equal(chosen.robust["linf"], exact) and torch.equal(chosen.certified["linf"], exact)
    assert torch.equal(chosen.robust["union"], exact & result.robust["l2"])
    assert chosen.robust_accuracy["linf"] == exact.sum().item() / len(x)
    assert torch.equal(model(chosen.adversarial["linf"]).argmax(1) == y, exact)
    assert (chosen.adversarial["linf"] - x).abs().max() <= radius + 1e-6


def test_the_largest_radius_is_the_default_and_one_that_was_not_attacked_is_refused(attacked):
    result = attacked[-1]
    assert result.robust_accuracy == result.at(linf=LARGE).robust_accuracy != result.at(linf=SMALL).robust_accuracy
    assert [float(radius) for radius in result.radii["linf"]] == [SMALL, LARGE]
    with pytest.raises(MuonbenchError, match="L∞ 0.05 was not attacked"):
        result.at(linf=0.05)


def test_the_rows_go_into_pandas(attacked):
    model, x, y, result = attacked
    frame = pytest.importorskip("pandas").DataFrame(result.rows)
    assert frame["sample"].tolist() == list(range(len(x))) and frame["label"].tolist() == y.tolist()
    assert frame["correct"].tolist() == (model(x).argmax(1) == y).tolist()
    assert frame[f"robust_linf_{SMALL}"].tolist() == exactly_robust(model, x, y, "linf", SMALL).tolist()
    assert frame["robust_union"].mean() == pytest.approx(result.robust_accuracy["union"])
    assert frame["distance_l2"].tolist() == pytest.approx(result.distance["l2"].tolist())
    fooled = frame["correct"] & ~frame["robust_l2"]
    answers = model(result.adversarial["l2"]).argmax(1)
    assert frame["predicted_l2"][fooled].tolist() == answers[fooled.tolist()].tolist() != []


def test_it_shows_itself_briefly_with_every_radius(attacked):
    result = attacked[-1]
    page = result._repr_html_()
    assert f"L∞ {SMALL}" in page and "<table>" in page and "&lt;b&gt;m" in page and "<b>m" not in page
    assert str(SMALL) in repr(result) and max(len(repr(result.record)), len(str(result.record))) < 400


def test_it_draws_its_curves_and_its_counterexamples(attacked):
    result = attacked[-1]
    curves = result.plot_curves()
    assert [axes.get_xlabel() for axes in curves.axes] == ["L∞ radius", "L2 radius"] and not curves.legends
    assert curves.axes[1].lines[0].get_ydata()[0] == pytest.approx(100 * result.clean_accuracy)
    sheet = result.plot_counterexamples("l2", count=2)
    sample = int(sheet.axes[0].get_title().split()[0].removeprefix("#"))
    assert torch.equal(torch.tensor(sheet.axes[1].images[0].get_array().data), result.adversarial["l2"][sample, 0])
    assert len(sheet.axes) == 6 and sheet._repr_png_().startswith(b"\x89PNG")


def test_it_outlives_its_inputs_and_can_be_pickled():
    model = linear()
    x, y = labelled(model)
    result = evaluate(model, x, y, {"linf": LARGE}, attacks=["race"])
    before = x.clone()
    x.zero_()
    assert (pickle.loads(pickle.dumps(result)).adversarial["linf"] - before).abs().max() <= LARGE + 1e-6
