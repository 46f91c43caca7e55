"""Our statistics against SciPy's."""

from dataclasses import replace
from statistics import fmean, variance

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.ranking import behind_rate
from muonbench.formats.metrics import Metric
from muonbench.reporting.stats import Change, Gap, among, wilson
from tests.toys import first

counts = st.integers(0, 300)


def run(count):
    return Metric("union", "", "union", 1000, (first(count),))


@given(counts, st.integers(1, 300))
def test_wilson(count, more):
    interval = stats.binomtest(count, count + more).proportion_ci(method="wilson")
    assert wilson(count, count + more) == pytest.approx(interval, abs=1e-9)


@given(counts, st.integers(1, 300))
def test_the_paired_test(gained, lost):
    change = Change(lost, gained)
    assert change.p_drop == pytest.approx(stats.binomtest(lost, lost + gained, alternative="greater").pvalue)
    assert change.p_differ == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)


def test_the_samples_that_would_settle_a_drop_do():
    factor = Change(30, 20).samples_to_settle(1000, 0.05) / 1000
    assert Change(30, 20).p_drop > 0.05 > Change(round(30 * factor), round(20 * factor)).p_drop


@pytest.mark.parametrize(("rows", "z"), [(3, 2.0), (8, 3.0), (24, 4.0)])
def test_the_adjustment_for_many_rows_is_tukeys(rows, z):
    assert among(rows, 2 * stats.norm.sf(z)) == pytest.approx(stats.studentized_range.sf(z * 2**0.5, rows, 1e6), 1e-3)


def test_a_gap_between_methods_must_beat_both_seeds_and_images():
    gap = Gap.between([*map(run, (420, 380, 400))], [*map(run, (350, 390, 370))])
    welch = stats.ttest_ind([0.42, 0.38, 0.4], [0.35, 0.39, 0.37], equal_var=False).confidence_interval()
    assert gap.interval == pytest.approx(welch, abs=0.003) and not gap.is_settled
    assert not Gap.between([run(400)] * 3, [run(399)] * 3).is_settled
    assert Gap.between([run(400)] * 3, [run(399)] * 3).seeds_to_settle() is None
    assert Gap.between([run(400)] * 3, [run(300)] * 3).is_settled


def test_the_seeds_that_would_settle_a_gap_do():
    gap = Gap.between([*map(run, (420, 380, 400))], [*map(run, (350, 390, 370))], methods=5)
    assert not gap.is_settled and replace(gap, seeds=(gap.seeds_to_settle(),) * 2).is_settled


@pytest.mark.parametrize("seeds", [1, 5])
def test_the_tests_use_their_five_percent_and_no_more(seeds):
    assert 0.02 <= behind_rate(5, 400, seeds) <= 0.075


def test_a_worse_method_is_called_behind():
    assert behind_rate(5, 100, seeds=5, gap=0.04) >= 0.8


@pytest.mark.parametrize("first_runs", [[0.400, 0.407], [0.40, 0.43, 0.41], [0.400, 0.401, 0.399, 0.403, 0.402]])
def test_with_no_variance_from_the_images_a_gaps_interval_is_games_and_howells(first_runs):
    pytest.importorskip("scipy", minversion="1.16")
    runs = first_runs, [0.350, 0.356], [0.300, 0.306]
    gap = Gap(fmean(runs[0]) - fmean(runs[1]), 3, (len(runs[0]), 2), (variance(runs[0]), variance(runs[1])), 0.0)
    expected = [side[0, 1] for side in stats.tukey_hsd(*runs, equal_var=False).confidence_interval()]
    assert gap.interval == pytest.approx(expected, abs=0.002)
