"""The bookkeeping that the 5% rests on."""

import numpy as np
import pytest
from scipy import stats

from holdlight_sidecar.stats.hold import Design, difference, level
from holdlight_sidecar.stats.hold.boundary import Screen, boundary, comparisons, group_shares, unspent
from holdlight_sidecar.stats.hold.history import History, Layout
from holdlight_sidecar.stats.hold.paired import compare, mean_interval


def history_of(scores):
    history = History.empty(Layout(Design(scores.shape[1])))
    for row in scores:
        history = history.with_read(row, np.ones(len(row), bool)).thinned(())
    return history


@pytest.mark.parametrize("planned", [None, 1, 2, 30])
def test_every_look_gets_a_share_and_the_shares_make_one(planned):
    left = np.array([unspent(looks, planned) for looks in range(20_000)])
    assert left[0] == 1
    assert (np.diff(left) < 0).all()
    assert 0 < left[-1] < 0.001


@pytest.mark.parametrize("reads", [2, 3, 7, 33, 100, 500])
def test_a_look_compares_earlier_reads_with_later_ones(reads):
    for start in {0, reads // 3, reads - 2}:
        found = comparisons(reads, start)
        assert found.weight.sum() == pytest.approx(1)
        assert (start <= found.first).all()
        assert (found.first < found.last).all()
        assert (found.last <= found.recent).all()
    assert group_shares(reads).sum() == pytest.approx(1)


@pytest.mark.parametrize("reads", [2, 8, 40])
@pytest.mark.parametrize(
    ("memory", "least", "most"), [(0, 0.04, 0.054), (0.9, 0.01, 0.054), (1, 0.01, 0.054), (-0.3, 0.04, 0.06)]
)
def test_gaussian_runs_cross_the_boundary_as_often_as_is_allowed(reads, memory, least, most):
    """`memory` is how much of its noise a read passes on to the next. Noise that alternates crosses most."""
    rng, read = np.random.default_rng(0), np.arange(reads)
    mixing = np.tril(memory ** np.abs(read[:, None] - read))
    shocks, crossed = rng.standard_normal((20_000, reads)), np.zeros(20_000, bool)
    for end in range(2, reads + 1):
        found = comparisons(end)
        earlier = (found.first[:, None] <= read) & (read < found.last[:, None])
        recent = (found.recent[:, None] <= read) & (read < end)
        contrasts = (earlier / earlier.sum(1)[:, None] - recent / recent.sum(1)[:, None]) @ mixing
        z = shocks @ (contrasts / np.linalg.norm(contrasts, axis=1)[:, None]).T
        crossed |= (z > boundary(end, 0, False, 0.05 / (reads - 1))).any(axis=1)
    assert least < crossed.mean() < most


def test_a_flat_runs_looks_cost_what_they_were_allowed_and_a_climbs_cost_little():
    rng = np.random.default_rng(0)
    flat = [Screen(history_of(rng.random((6, 100))), 0).charge()[0] for _ in range(400)]
    climb = history_of(rng.random((6, 100)) / 2 + np.arange(6)[:, None] / 10)
    assert np.mean(flat) == pytest.approx(1, abs=0.05)
    assert Screen(climb, 0).charge()[0] == 0


@pytest.mark.parametrize(("lost", "gained"), [(10, 0), (20, 4), (32, 4), (140, 100)])
def test_two_binary_reads_are_judged_as_by_the_exact_sign_test(lost, gained):
    before = np.array([1.0] * lost + [0.0] * gained + [1.0] * 300)
    after = np.array([0.0] * lost + [1.0] * gained + [1.0] * 300)
    tail = stats.norm.sf(compare(history_of(np.array([before, after])), (0, 1), (1, 2)).z(1))
    assert stats.binom.sf(lost, lost + gained, 0.5) < tail < stats.binom.sf(lost - 1, lost + gained, 0.5)


def test_a_level_and_a_difference_are_in_the_users_units():
    design, before = Design(100, low=0, high=10), np.linspace(0, 8, 100)
    mean, low, high = level(design, before)
    assert (mean, low < mean < high) == (pytest.approx(4), True)
    change = difference(design, np.append(before[:-1] + 2, np.nan), before)
    assert (change.delta, change.cases) == (pytest.approx(2), 99)
    assert level(design, before * np.nan) is difference(design, before, before * np.nan) is None


def test_a_long_run_keeps_few_totals_and_they_are_exact():
    scores = np.random.default_rng(0).random((2000, 5))
    history = history_of(scores)
    assert len(history.positions) < 60
    assert history.window((1024, 1536))[1] == pytest.approx(scores[1024:1536].sum(axis=0))


def test_a_comparison_is_the_paired_t_test_on_each_cases_means():
    scores = np.random.default_rng(0).random((6, 40))
    paired = compare(history_of(scores), (0, 4), (4, 6))
    expected = stats.ttest_rel(scores[:4].mean(axis=0), scores[4:].mean(axis=0))
    assert (paired.drop / paired.precision.error, paired.precision.units) == pytest.approx(
        (expected.statistic, 40)
    )


@pytest.mark.parametrize("right", [0, 3, 150, 300])
def test_a_binary_scores_interval_is_wilsons(right):
    expected = stats.binomtest(right, 300).proportion_ci(method="wilson")
    assert mean_interval((np.arange(300) < right).astype(float), None)[1:] == pytest.approx(
        expected, abs=1e-3
    )
