"""The bookkeeping that the 5% rests on."""

import numpy as np
import pytest
from scipy import stats

from holdlight_sidecar.stats.hold import Design
from holdlight_sidecar.stats.hold.history import History
from holdlight_sidecar.stats.hold.layout import Layout
from holdlight_sidecar.stats.hold.paired import compare, mean_interval
from holdlight_sidecar.stats.hold.windows import family, group_shares, spend


def history_of(scores):
    history = History.empty(Layout(Design(scores.shape[1])))
    for row in scores:
        history = history.with_read(row, np.ones(len(row), bool)).thinned(())
    return history


def test_all_looks_together_spend_five_percent():
    assert 0.0499 < sum(map(spend, range(1, 100_000))) <= 0.05


@pytest.mark.parametrize("reads", [2, 3, 7, 33, 100, 500])
def test_one_looks_comparisons_share_at_most_its_error(reads):
    for start in {0, reads // 3, reads - 2}:
        comparisons = family(tuple(range(reads + 1)), start, start)
        assert 0.95 < comparisons.share.sum() < 1 + 1e-9
        assert (start <= comparisons.first).all()
        assert (comparisons.first < comparisons.last).all()
        assert (comparisons.last <= comparisons.recent).all()
    assert group_shares(reads).sum() == pytest.approx(1)


def test_a_long_run_keeps_few_totals_and_they_are_exact():
    scores = np.random.default_rng(0).random((2000, 5))
    history = history_of(scores)
    assert len(history.positions) < 60
    assert history.window((1024, 1536))[1] == pytest.approx(scores[1024:1536].sum(axis=0))


def test_a_comparison_is_the_paired_t_test_on_each_cases_means():
    scores = np.random.default_rng(0).random((6, 40))
    paired = compare(history_of(scores), (0, 4), (4, 6))
    expected = stats.ttest_rel(scores[:4].mean(axis=0), scores[4:].mean(axis=0))
    assert (paired.drop / paired.error, paired.units) == pytest.approx((expected.statistic, 40))


@pytest.mark.parametrize("right", [0, 3, 150, 300])
def test_a_binary_scores_interval_is_wilsons(right):
    expected = stats.binomtest(right, 300).proportion_ci(method="wilson")
    assert mean_interval((np.arange(300) < right).astype(float), None)[1:] == pytest.approx(
        expected, abs=1e-3
    )
