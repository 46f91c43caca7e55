"""The search for an optimizer's options, on scores whose best is known."""

from itertools import product

import pytest

from muonbench.formats.tuning import Trial, best_options
from muonbench.study.search import next_trial

AXES = {"lr": list(range(7)), "weight_decay": list(range(7))}


def search(score, budget, axes=AXES):
    trials = []
    for _ in range(budget):
        options = next_trial(axes, trials)
        trials.append(Trial(options=options, score=score(**options)))
    return trials


@pytest.mark.parametrize("peak", list(product(range(1, 6), repeat=2)))
def test_a_single_peak_is_found_and_tried_from_both_sides_in_five_trials_and_one_for_each_step_to_it(peak):
    steps = sum(abs(index - 3) for index in peak)
    trials = search(lambda lr, weight_decay: 100 - (lr - peak[0]) ** 2 - (weight_decay - peak[1]) ** 2, 5 + steps)
    assert tuple(best_options(trials).values()) == peak
    for option, value in zip(AXES, peak, strict=True):
        assert {value - 1, value + 1} <= {trial.options[option] for trial in trials}


def test_a_whole_budget_tries_every_combination_once():
    trials = search(lambda lr, weight_decay: (5 * lr + 3 * weight_decay) % 11, 49)
    assert sorted(tuple(trial.options.values()) for trial in trials) == list(product(range(7), repeat=2))


def test_while_every_trial_diverges_the_search_spreads_out():
    trials = search(lambda lr: 0.5 if lr == 0 else None, 6, {"lr": list(range(7))})
    assert best_options(trials) == {"lr": 0}
