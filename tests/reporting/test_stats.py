"""Our statistics against SciPy's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.ranking import behind_rate
from muonbench.formats.metrics import Metric
from muonbench.reporting.stats import Change, holm, p_methods_differ, wilson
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


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_a_gap_between_methods_must_beat_both_seeds_and_images():
    ours, theirs = [420, 380, 400], [350, 390, 340]
    welch = stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    assert p_methods_differ(list(map(run, ours)), list(map(run, theirs))) == pytest.approx(welch)
    assert p_methods_differ([run(400)] * 3, [run(399)] * 3) > 0.05
    assert p_methods_differ([run(400)], [run(100)]) == 1


@pytest.mark.parametrize("rows", [4, 24])
@pytest.mark.parametrize("over_seeds", [False, True])
def test_equally_good_rows_are_seldom_called_behind(rows, over_seeds):
    assert behind_rate(rows, 400, over_seeds) <= 0.05


def test_a_worse_row_is_called_behind():
    assert behind_rate(8, 100, gap=0.05) >= 0.85
