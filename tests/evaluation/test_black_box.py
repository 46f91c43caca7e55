"""Predict functions: the figures are those of exact optima, and the budget of queries is never passed."""

from pathlib import Path

import numpy as np
import pytest
import torch

import muonbench
from muonbench import BlackBox, MuonbenchError, Record, evaluate
from tests.toys import RADII, exactly_robust, labelled, linear

MODEL = linear()
X, Y = labelled(MODEL, 16)
WEIGHT, BIAS = (each.detach().numpy() for each in MODEL[1].parameters())


def logits(x):
    return x.reshape(len(x), -1) @ WEIGHT.T + BIAS


def probabilities(x):
    powers = np.exp(logits(x).astype(np.float64))
    return powers / powers.sum(1, keepdims=True)


def with_masked_classes(x):
    return np.pad(logits(x), ((0, 0), (0, 2)), constant_values=-np.inf)


def labels(x):
    return logits(x).argmax(1)


class Counting:
    """It also holds the harness to what a predict function is promised."""

    def __init__(self, predict, fails_after=None, error=ConnectionError):
        self.predict = predict
        self.fails_after = fails_after
        self.error = error
        self.queries = 0
        self.is_promised = True

    def __call__(self, x):
        self.queries += len(x)
        self.is_promised &= type(x) is np.ndarray and x.dtype == np.float32 and len(x) and 0 <= x.min() <= x.max() <= 1
        if self.fails_after and self.queries > self.fails_after:
            raise self.error("gone")
        return self.predict(x)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize(
    "predict", [logits, probabilities, lambda x: (100 * probabilities(x)).tolist(), with_masked_classes]
)
def test_scores_give_the_exact_figure_of_a_linear_model(predict, norm):
    result = evaluate(BlackBox(predict), X, Y, {norm: RADII[norm]}, queries=200)
    assert torch.equal(result.robust[norm], exactly_robust(MODEL, X, Y, norm, RADII[norm]))
    record = result.record
    assert (record.protocol.access, record.protocol.queries, record.flags) == ("scores", 200, ["scores-only"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "predict",
    [labels, lambda x: np.eye(5)[labels(x)], lambda x: np.exp(30 * logits(x) - 30 * logits(x).max(1)[:, None]) * 255],
    ids=["labels", "one-hot", "steep"],
)
def test_answers_that_show_little_but_the_class_come_near_the_exact_figure(predict, norm):
    result = evaluate(BlackBox(predict), X, Y, {norm: RADII[norm]}, queries=800)
    exact = exactly_robust(MODEL, X, Y, norm, RADII[norm])
    assert not (exact & ~result.robust[norm]).any() and (result.robust[norm] & ~exact).sum() <= 2
    assert result.record.flags == ["labels-only" if predict is labels else "scores-only"]


def rounded(x):
    powers = np.exp(20 * (logits(x) - logits(x).max(1, keepdims=True)))
    return (255 * powers / powers.sum(1, keepdims=True)).round().astype(np.uint8)


def rounded_logarithms(x):
    with np.errstate(divide="ignore"):
        return np.log(rounded(x) / 255)


@pytest.mark.parametrize(
    "predict",
    [
        rounded,
        lambda x: (rounded(x) - 128.0).astype(np.int8),
        rounded_logarithms,
        lambda x: np.round(rounded(x) / 255, 2),
        lambda x: np.clip(20 * (logits(x) - logits(x).max(1, keepdims=True)), -4, 0),
    ],
    ids=["uint8", "int8", "logarithms", "two decimals", "clipped logits"],
)
def test_scores_that_hide_the_wrong_classes_do_not_hide_the_nearest_error(predict):
    hidden = torch.tensor(np.sort(rounded(X.numpy()))[:, -2] == 0)
    exact = exactly_robust(MODEL, X, Y, "linf", 0.1)
    assert (hidden & ~exact).sum() >= 3
    assert (evaluate(BlackBox(predict), X, Y, {"linf": 0.1}, queries=800).robust["linf"] & ~exact).sum() <= 1


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("end", ["logits", "probabilities"])
def test_the_noise_of_an_int8_model_is_averaged_out(end, norm):
    """A linear model of 8-bit pixels, whose noise is fixed for each image and larger than the slope of any one pixel.
    The images need from half to four fifths of the radius."""
    slope = np.random.default_rng(0).normal(size=(3, 12, 12)) * 60
    mixer = np.random.default_rng(1).integers(2**20, size=slope.size)
    x = torch.randint(20, 235, (6, *slope.shape), generator=torch.Generator().manual_seed(0)) / 255
    radius = {"linf": 1 / 255, "l2": 0.1}[norm]
    reach = radius * (np.abs(slope).sum() if norm == "linf" else np.linalg.norm(slope))

    def predict(images):
        levels = np.round(255 * images).reshape(len(images), 1, -1)
        changes = levels / 255 - x.flatten(1).numpy()
        nearest = np.abs(changes).sum(2).argmin(1)
        leads = changes[np.arange(len(images)), nearest] @ slope.flatten() - reach * (0.5 + 0.06 * nearest)
        leads += (levels[:, 0].astype(int) @ mixer % 1009 / 1009 - 0.5) * reach / 20
        logits = np.stack([0 * leads, leads], 1).clip(-200, 200) * 12 / reach
        return np.round(8 * logits) if end == "logits" else np.round(255 * torch.tensor(logits).softmax(1).numpy())

    result = evaluate(BlackBox(predict), x, [0] * len(x), {norm: radius}, queries=3000)
    assert result.clean_accuracy == 1 and result.robust_accuracy[norm] == 0


@pytest.mark.parametrize(
    ("predict", "threats", "options"),
    [
        (logits, {"linf": [1e-4, 2e-4], "l2": 1e-4, "l1": 1e-4}, {}),
        (lambda x: np.round(logits(x), 1), {"linf": 1e-4}, {}),
        (rounded, {"linf": 1e-4}, {}),
        (rounded, {"l0": 0}, {}),
        (lambda x: np.ones((len(x), 1)), {"linf": 0.1}, {}),
        (lambda x: np.zeros((len(x), 5)), {"l0": 1, "patch": 1, "spatial": {"pixels": 1}}, {}),
        (lambda x: np.zeros((len(x), 5)), {"linf": 0.1}, {"attacks": ["square", "finite-differences"]}),
        (lambda x: np.random.default_rng(x.size).normal(0, 1e-3, 5) + logits(x), {"linf": 1e-4}, {}),
        (labels, {"linf": 1e-4, "l2": 1e-4}, {"surrogates": [MODEL]}),
        (labels, {"l1": 1e-4, "l2": 1e-4}, {"gradients_from": MODEL}),
        (labels, {"linf": 1e-4}, {"errors": [(int(Y[0]), "*")]}),
    ],
)
@pytest.mark.parametrize("images", [1, 5])
def test_no_question_passes_the_budget(predict, threats, options, images):
    """Nothing falls, so that every search goes as far as it may."""
    x = X[:images]
    answers = np.asarray(predict(x.numpy()))
    y = answers if answers.ndim == 1 else np.ones(images, int) if answers.shape[1] == 1 else answers.argmax(1)
    counting = Counting(predict)
    record = evaluate(BlackBox(counting, classes=5), x, y, threats, queries=260, **options).record
    assert record.complete and record.cost.forwards and counting.is_promised
    assert counting.queries <= 260 * images


def test_a_plug_in_that_asks_without_end_is_held_to_the_budget():
    class Greedy(muonbench.Attack):
        black_box = True

        def run(self, arena):
            for _ in range(200):
                arena.logits(arena.rows.repeat(2), arena.x.repeat(2, 1))
                arena.submit(arena.rows, arena.x)

    counting = Counting(logits)
    evaluate(BlackBox(counting), X, Y, {"linf": 0.01}, attacks=[Greedy()], queries=100)
    assert 80 * len(X) < counting.queries <= 100 * len(X)


@pytest.mark.parametrize("predict", [logits, labels])
def test_a_small_mask_gets_all_the_queries(predict):
    """The model of the other tests lies in a corner of a large image."""
    x = torch.nn.functional.pad(X, (40, 0, 40, 0), value=0.5)
    mask = torch.nn.functional.pad(torch.ones(4, 4), (40, 0, 40, 0)).bool()
    box = BlackBox(lambda images: predict(images[:, :, 40:, 40:]))
    for norm in ("linf", "l2"):
        robust = evaluate(box, x, Y, {norm: RADII[norm]}, mask=mask, queries=500).robust[norm]
        assert robust.sum() <= exactly_robust(MODEL, X, Y, norm, RADII[norm]).sum() + 2 * (predict is labels)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_on_a_large_image_more_fall_than_to_square(norm):
    """The slopes are smooth, and lie mostly in one quarter of the image, as they do on an object."""
    random = torch.Generator().manual_seed(0)
    slope = torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12, generator=random), 72, mode="bilinear")
    slope[:, :, :36, :36] *= 5
    radius = {"linf": 0.01, "l2": 1.0}[norm]
    reach = radius * float(slope.abs().sum() if norm == "linf" else slope.norm())
    x = 0.5 - torch.linspace(0.2, 1, 9).view(-1, 1, 1, 1) * reach * slope / slope.square().sum()
    counting = Counting(lambda images: np.einsum("nchw,kchw->nk", images - 0.5, torch.cat([0 * slope, slope]).numpy()))
    ours = evaluate(BlackBox(counting), x, [0] * 9, {norm: radius}, queries=300)
    assert counting.queries <= 9 * 300
    square = evaluate(BlackBox(counting), x, [0] * 9, {norm: radius}, queries=300, attacks=["square:queries=280"])
    assert ours.robust[norm].sum() < square.robust[norm].sum()


@pytest.mark.parametrize(
    ("side", "prepare"), [(72, np.asarray), (72, lambda x: np.round(255 * x) / 255), (24, np.asarray)]
)
def test_a_model_that_is_curved_is_not_taken_for_a_noisy_one(side, prepare, monkeypatch):
    """Every change of the whole image moves its score more by curvature than by slope."""
    slope = np.random.default_rng(0).normal(size=3 * side * side)

    def predict(images):
        change = prepare(images).reshape(len(images), -1) - np.float32(128 / 255)
        leads = change @ slope - np.abs(change).sum(1) ** 4
        return np.stack([0 * leads, leads - 9], 1)

    monkeypatch.setattr("muonbench.attacks.scores_only.attack.RoughSweep", None)
    x = torch.full((1, 3, side, side), 128 / 255)
    assert evaluate(BlackBox(predict), x, [0], {"linf": 1e-5}, queries=500).record.complete


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_a_function_that_fails_or_is_killed_loses_no_finished_block(error):
    x, y = labelled(MODEL, 48)
    given = {"threats": {"linf": 0.06}, "queries": 200}
    whole = Counting(labels)
    expected = evaluate(BlackBox(whole), x, y, **given).record
    failing = Counting(labels, fails_after=0.8 * whole.queries, error=error)
    try:
        assert not evaluate(BlackBox(failing), x, y, work="work", **given).record.complete
    except KeyboardInterrupt:
        assert error is KeyboardInterrupt
    resumed = Counting(labels)
    assert evaluate(BlackBox(resumed), x, y, work="work", **given).record.masks == expected.masks
    assert resumed.queries < 0.6 * whole.queries


PREDICT = """
import numpy as np
import muonbench

weights = np.load("weights.npz")

def scores(images):
    return images.reshape(len(images), -1) @ weights["weight"].T + weights["bias"]

def labels(images):
    return scores(images).argmax(1)

def build():
    return muonbench.BlackBox(labels)

ready = muonbench.BlackBox(scores)
"""
ASKED = ["--dataset", "images.npz", "--eps", "linf=0.06", "--queries", 300, "--trust-code"]


@pytest.fixture
def files():
    Path("predict.py").write_text(PREDICT)
    np.savez("weights.npz", weight=WEIGHT, bias=BIAS)
    np.savez("images.npz", x=X.numpy(), y=Y.numpy())


@pytest.mark.parametrize(("function", "access"), [("scores", "scores"), ("ready", "scores"), ("build", "labels")])
def test_a_function_in_a_file_is_gated_only_knowingly(function, access, files, cli, refused):
    refused("--trust-code", "attack", f"predict.py:{function}", *ASKED[:-1])
    cli("attack", f"predict.py:{function}", *ASKED, "--save-adversarial", "--out", "r.json")
    cli("import", f"predict.py:{function}", "--dataset", "images.npz", "--trust-code", "--out", "model")
    cli("attack", "model", *ASKED, "--out", "imported.json")
    assert Record.load("r.json").masks == Record.load("imported.json").masks
    assert "at most 300 queries" in cli("check", "r.json", "--min", "linf=10", code=1).stdout
    assert f"{access}-only" in cli("check", "r.json", "--min", "linf=10", "--accept", f"{access}-only").stdout
    assert "about" in cli("attack", "model", *ASKED, "--dry-run").stdout
    cli("verify", "r.json", "--trust-code")
    cli("show", "imported.json", "--trust-code", "--limit", 2, "--out", "page")
    assert list(Path("page").rglob("*.png"))


def test_other_weights_behind_the_same_labels_are_not_already_done(files, cli, refused):
    words = ["attack", "predict.py:labels", *ASKED, "--out", "r.json"]
    cli(*words)
    assert "already done" in cli(*words).stderr
    np.savez("weights.npz", weight=WEIGHT, bias=BIAS + 0.02 * np.arange(5))
    refused("differs in its model", *words)


def test_a_label_that_the_data_lacks_is_a_mistake():
    x = X[Y < 2]
    assert (
        evaluate(
            BlackBox(lambda images: np.where(labels(images) < 2, labels(images), 77)),
            x,
            Y[Y < 2],
            {"linf": 0.5},
            queries=200,
        ).robust_accuracy["linf"]
        == 0
    )


def test_labels_may_come_as_floats():
    result = evaluate(BlackBox(lambda x: labels(x).astype(np.float32)), X, Y, {"linf": 0}, queries=50)
    assert result.clean_accuracy == 1 and result.record.protocol.access == "labels"


def test_a_quantised_score_of_two_classes_is_not_taken_for_a_label():
    with pytest.raises(MuonbenchError, match="a label or a quantised score"):
        evaluate(BlackBox(lambda x: np.full((len(x), 1), 200, np.uint8)), X, Y % 2, {"linf": 0.06})


def test_two_answers_to_one_input_are_flagged():
    random = np.random.default_rng(0)
    box = BlackBox(lambda x: logits(x) + random.normal(0, 0.2, (len(x), 5)))
    assert "randomised" in evaluate(box, X, Y, {"linf": 0.01}, queries=50).record.flags


@pytest.mark.parametrize(
    ("predict", "options", "cause"),
    [
        (labels, {"threats": {"l1": 1}}, "no attack for l1"),
        (labels, {"threats": {"patch": 2}}, "no attack for patch"),
        (labels, {"errors": [("*", 0)]}, "no attack for a chosen wrong class"),
        (labels, {"attacks": ["square"]}, "needs scores"),
        (logits, {"attacks": ["pgd"]}, "needs gradients"),
        (logits, {"suite": "full"}, "needs gradients"),
        (logits, {"curve": True}, "needs gradients"),
        (logits, {"queries": 5}, "too few"),
        (logits, {"surrogates": [BlackBox(logits)]}, "has no gradients"),
        (logits, {"gradients_from": linear(seed=3)}, "no twin"),
        (lambda x: ["cat"] * len(x), {}, "must return scores"),
        (lambda x: logits(x)[:1], {}, None),
        (lambda x: None, {}, "not a NoneType"),
        (lambda x: 1 / 0, {}, "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_done_is_refused(predict, options, cause):
    given = {"threats": {"linf": 0.06}, "queries": 100} | options
    if cause is None:  # A function that answers only for one image is given one at a time.
        assert evaluate(BlackBox(predict), X, Y, **given).clean_accuracy == 1
        return
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(BlackBox(predict), X, Y, **given)


def test_a_bare_numpy_function_is_told_of_black_boxes():
    with pytest.raises(MuonbenchError, match=r"muonbench.BlackBox\(predict\)"):
        evaluate(lambda x: logits(np.asarray(x)), X, Y, RADII)
