"""`--errors`: only the listed mistakes count, and the record keeps the class that each counterexample got."""

import pytest
import torch

from muonbench import MuonbenchError, Record, assert_robust, evaluate
from muonbench.arena.criterion import counted, judged_logits, most_targets
from muonbench.formats.confusions import confusions
from muonbench.formats.criterion import Criterion, numbered_mistakes
from tests.evaluation.exact import best_leads_towards, weights
from tests.toys import Wrapped, best_gain, labelled, linear

SHAPE = (3, 4, 4)
MODEL = linear(7, SHAPE)
X, Y = labelled(MODEL, 48, SHAPE)
RADII = {"linf": 0.08, "l2": 0.5, "l1": 2.2}


def best_leads_past_the_label(x, y, target, norm):
    """A certificate shows that the target can't even pass the true class."""
    weight, bias = weights(MODEL)
    leads = []
    for point, label in zip(x.flatten(1).double().numpy(), y.tolist(), strict=True):
        slope = weight[target] - weight[label]
        leads.append(slope @ point + bias[target] - bias[label] + best_gain(slope, point, norm, RADII[norm]))
    return torch.tensor(leads)


def kept(result):
    return torch.tensor(result.record.data.positions or range(result.record.samples))


@pytest.mark.parametrize("norm", RADII)
def test_a_target_class_on_a_linear_model_gets_the_solvers_answer(norm):
    result = evaluate(MODEL, X, Y, {norm: RADII[norm]}, errors=[("*", 2)])
    x = X[Y != 2]
    truth = best_leads_towards(MODEL, x, [[2]] * len(x), norm, RADII[norm]) < 0
    assert 0 < truth.sum() < len(x) < len(X)
    assert torch.equal(result.robust[norm], truth) and not result.record.unreliable
    assert (MODEL(result.adversarial[norm]).argmax(1) == 2)[~truth].all()
    assert torch.equal(X[kept(result)], x)
    assert f"{len(X) - len(x)} of the {len(X)} images were left out" in " ".join(result.record.notes)


@pytest.mark.parametrize("suite", ["fast", "apgd"])
def test_each_label_may_have_its_own_targets_and_a_mask(suite):
    targets = {0: [1, 2, 3, 4, 5, 6], 1: [0, 4], 3: [5]}
    mask = torch.arange(16).view(4, 4) % 3 > 0
    result = evaluate(MODEL, X, Y, {"linf": 0.08}, suite, errors="0:*, 1:0, 1:4, 3:5", mask=mask)
    x, y = X[kept(result)], Y[kept(result)].tolist()
    truth = best_leads_towards(MODEL, x, [targets[label] for label in y], "linf", 0.08, mask) < 0
    assert set(y) == set(targets) and 0 < truth.sum() < len(x)
    assert torch.equal(result.robust["linf"], truth) and not result.record.unreliable


def test_an_image_with_a_harmless_mistake_is_attacked_and_one_with_a_listed_mistake_is_not_robust():
    result = evaluate(MODEL, X, torch.zeros_like(Y), {"linf": 0.08}, errors=[(0, 2)], certify=True)
    truth = best_leads_towards(MODEL, X, [[2]] * len(X), "linf", 0.08) < 0
    assert result.clean_accuracy == int((Y != 2).sum()) / len(X)
    assert torch.equal(result.robust["linf"], truth) and result.certified["linf"][Y != 0].any()
    assert "clean" in result.record.flags  # With every mistake counted, this model is no better than chance.


@pytest.mark.parametrize("norm", RADII)
def test_a_curve_has_the_distances_to_the_target_and_a_proof_needs_only_the_target(norm):
    x, y = X[Y != 2][:12], Y[Y != 2][:12]
    result = evaluate(MODEL, x, y, {norm: RADII[norm]}, errors=["*:2"], curve=True, certify=True)
    assert torch.equal(result.certified[norm], best_leads_past_the_label(x, y, 2, norm) < 0)
    distances = result.distance[norm]
    assert distances.isfinite().any() and set(result.record.outcomes[0].predicted) == {2}
    for image, distance in zip(x[distances.isfinite()], distances[distances.isfinite()].tolist(), strict=True):
        assert best_leads_towards(MODEL, image[None], [[2]], norm, 0.98 * distance) < 0


def top_three(logits):
    return logits.masked_fill(logits < logits.topk(3).values[:, 2:], -1e4)


@pytest.mark.parametrize("hiding", [top_three, lambda logits: logits.clamp_min(-0.5), lambda logits: logits.softmax(1)])
def test_a_model_that_hides_the_targets_score_gets_the_same_figure_or_a_flag(hiding, brief):
    x, y = X[Y != 2][:12], Y[Y != 2][:12]
    result = evaluate(Wrapped(MODEL, after=hiding), x, y, {"linf": 0.08}, errors="*:2")
    truth = best_leads_towards(MODEL, x, [[2]] * len(x), "linf", 0.08) < 0
    is_hidden = bool((hiding(MODEL(x))[:, 2] <= -0.5).any())
    assert ("saturated" in result.record.flags) == is_hidden
    assert is_hidden or torch.equal(result.robust["linf"], truth)


def test_a_close_call_between_several_harmless_classes_is_found():
    """One pixel outside the mask shifts the target's logit, so that each image's optimum leads by only 0.005."""
    mask = torch.arange(16).view(4, 4) > 0
    model = linear(7, SHAPE)
    x, y = X[Y != 2][:16].clone(), Y[Y != 2][:16]
    with torch.no_grad():
        model[1].weight[:, 0] = 40 * torch.eye(7)[2]
        model[1].bias[2] -= 20
    x[:, 0, 0, 0] = 0.5
    for norm in ("linf", "l1"):
        shifted = x.clone()
        shifted[:, 0, 0, 0] += (0.005 - best_leads_towards(model, x, [[2]] * len(x), norm, RADII[norm], mask)) / 40
        result = evaluate(model, shifted, y, {norm: RADII[norm]}, errors="*:2", mask=mask, precision="fp32")
        assert result.clean_accuracy == 1 and not result.robust[norm].any()


def test_a_randomised_model_must_give_the_target_in_most_passes():
    noisy = Wrapped(MODEL, after=lambda logits: logits + 0.01 * torch.randn_like(logits))
    result = evaluate(noisy, X[:12], Y[:12], {"linf": 0.1}, attacks=["pgd:steps=10"], errors="*:2", eot=2)
    votes = torch.stack([noisy(result.adversarial["linf"]).argmax(1) for _ in range(50)])
    assert ((votes == 2).float().mean(0) > 0.4)[~result.robust["linf"]].all()
    assert set(result.record.outcomes[0].predicted) == {2}


@pytest.mark.parametrize("seed", range(20))
def test_the_judged_logits_look_misclassified_just_when_the_answer_is_a_break(seed):
    random = torch.Generator().manual_seed(seed)
    sides = torch.randint(-2, 5, (1 + seed % 4, 2), generator=random).tolist()
    errors = [tuple(None if side < 0 else side for side in pair) for pair in sides]
    criterion = Criterion.of(errors, 5 if seed % 2 else None)
    logits = torch.randn(200, 6, generator=random)
    labels = torch.randint(0, 5, (200,), generator=random)
    truth = [
        answer != label
        and (answer != 5 or not seed % 2)
        and any(true in (None, label) and wrong in (None, answer) for true, wrong in errors)
        for label, answer in zip(labels.tolist(), logits.argmax(1).tolist(), strict=True)
    ]
    for given in (logits, logits.clone().requires_grad_()):
        assert (judged_logits(criterion, given, labels).argmax(1) != labels).tolist() == truth
    assert most_targets(criterion, 6) == counted(criterion, torch.arange(6), 6).sum(1).max()


@pytest.mark.parametrize("options", [{}, {"curve": True}], ids=str)
def test_the_record_keeps_the_class_of_each_counterexample(options, tmp_path):
    result = evaluate(MODEL, X, Y, {"linf": [0.01, 0.03], "l0": 1}, **options)
    result.save(tmp_path / "r.json")
    record = Record.load(tmp_path / "r.json")
    pairs = set()
    for name, entry in record.headline.items():
        logits = MODEL(result.adversarial[name])
        assert list(entry.predicted_by_sample) == (~result.robust[name]).nonzero()[:, 0].tolist()
        for sample, predicted in entry.predicted_by_sample.items():
            # The nearest counterexample lies on the boundary, where another batch may round the other way.
            assert predicted != Y[sample] and logits[sample, predicted] > logits[sample].max() - 1e-5
            pairs.add((sample, predicted))
    found = confusions(record)
    assert sum(each.images for each in found) == len(pairs) and found[0].images == max(each.images for each in found)
    assert len(record.outcomes[0].predicted) == record.outcomes[0].fooled.bit_count() > 0


NAMES = ["ok", "Hair crack", "stop, halt"]


@pytest.mark.parametrize(
    ("named", "numbered"),
    [
        ([("hair_crack", "OK")], [(1, 0)]),
        ([("*", "stop"), ("0", 2), (1, 0), ("1", "ok")], [(None, 2), (1, 0)]),
        ([("*", "*"), (1, 0)], None),
    ],
)
def test_one_list_of_errors_has_one_spelling(named, numbered):
    assert numbered_mistakes(named, NAMES) == numbered


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"errors": "1"}, "write TRUE:PREDICTED"),
        ({"errors": "1:2:3"}, "write TRUE:PREDICTED"),
        ({"errors": "1:"}, "write TRUE:PREDICTED"),
        ({"errors": []}, "the list is empty"),
        ({"errors": [(1, -1)]}, "count from 0"),
        ({"errors": [(1, 2.5)]}, "neither"),
        ({"errors": "1:1"}, "names one class twice"),
        ({"errors": "cat:dog"}, "have no names"),
        ({"errors": "*:7"}, "the model has 7"),
        ({"errors": "9:1"}, "none of the 48 images"),
        ({"errors": "*:6", "reject_class": 6}, "names the reject class"),
        ({"errors": "coat:trousers", "dataset": "fashion-mini"}, "Did you mean 'trouser'"),
    ],
)
def test_a_bad_list_is_refused(options, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(MODEL, X, Y, {"linf": 0.01}, **options)


def test_a_floor_holds_one_class():
    result = evaluate(MODEL, X, Y, {"linf": 0.02}, dataset="fashion-mini")
    share = 100 * float(result.robust["linf"][Y == 0].double().mean())
    assert 1 < share < 99
    for name in ("class:T-shirt", "Class: t-shirt", "class:0"):
        assert_robust(result, **{name: share}, project=False)
        with pytest.raises(AssertionError, match="For the class T-shirt"):
            assert_robust(result, **{name: share + 0.01}, project=False)
    for name, cause in (("class:bag", "no image of the class bag"), ("class:tshirt", "unknown class")):
        with pytest.raises(MuonbenchError, match=cause):
            assert_robust(result, **{name: 1}, project=False)


def test_a_floor_in_python_names_the_mask_and_the_errors():
    masks = torch.rand(len(X), 4, 4, generator=torch.Generator().manual_seed(0)) < 0.7
    result = evaluate(MODEL, X, Y, {"linf": 0.02}, mask=masks, errors=[("*", 2)])
    assert_robust(result, linf=1, mask=masks, errors="*:2", project=False)
    for other in ({"mask": ~masks}, {"mask": None}, {"errors": "*:3"}, {"errors": None}):
        with pytest.raises(MuonbenchError):
            assert_robust(result, linf=1, **{"mask": masks, "errors": "*:2"} | other, project=False)
