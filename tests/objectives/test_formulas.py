"""Each objective against its formula, worked out in NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax

from muonbench.arena.losses import cross_entropy, divergence
from muonbench.plugins import OBJECTIVES

CLEAN, FIRST, SECOND = np.random.default_rng(0).normal(size=(3, 12, 4))
LABELS, WORST, ROWS = np.arange(12) % 4, np.arange(12) % 3 % 2, np.arange(12)


class Scripted:
    """The model is the identity, so an image is its own logits."""

    def __call__(self, images, labels, loss=cross_entropy, extra=None):
        self.asked = loss, extra
        return torch.tensor(FIRST)

    def in_each_norm(self, images, labels, loss=cross_entropy, extra=None):
        return torch.tensor(np.stack([FIRST, SECOND])), torch.tensor(WORST)

    def logits(self, images):
        return images


def loss(name, adversary=None, **options):
    objective = OBJECTIVES.get(name)[0]
    return float(objective(lambda x: x, torch.tensor(CLEAN), torch.tensor(LABELS), adversary or Scripted(), **options))


def right(logits):
    return softmax(logits, 1)[ROWS, LABELS]


def kl(first, second):
    return rel_entr(softmax(first, 1), softmax(second, 1)).sum(1)


def test_cross_entropy_with_label_smoothing():
    smoothed = -0.9 * np.log(right(FIRST)) - 0.1 * np.log(softmax(FIRST, 1)).mean(1)
    assert loss("cross-entropy", label_smoothing=0.1) == pytest.approx(smoothed.mean())


def test_trades_and_its_attack():
    adversary = Scripted()
    assert loss("trades", adversary) == pytest.approx((6 * kl(CLEAN, FIRST) - np.log(right(CLEAN))).mean())
    assert adversary.asked[0] is divergence and np.array_equal(adversary.asked[1], CLEAN)


def test_mart():
    wrong = np.where(np.eye(4)[LABELS], 0, softmax(FIRST, 1)).max(1)
    formula = -np.log(right(FIRST)) - np.log(1.0001 - wrong) + 5 * kl(CLEAN, FIRST) * (1 - right(CLEAN))
    assert loss("mart") == pytest.approx(formula.mean())


def test_ramps_pairing():
    worst, still_right = np.where(WORST[:, None], SECOND, FIRST), FIRST.argmax(1) == LABELS
    assert 0 < still_right.sum() < 12
    formula = -np.log(right(worst)).mean() + 5 * kl(FIRST, SECOND)[still_right].mean()
    assert loss("logit-pairing") == pytest.approx(formula)
