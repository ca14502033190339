import numpy as np
import pytest
from scipy import stats

from holdlight_sidecar.stats.seeds import Cases, highest, pair_alpha, slower


def cases(count, cluster=1):
    return Cases(np.arange(count) // cluster, 1.0)


def test_where_seeds_dominate_the_interval_is_students_on_their_means():
    gains = np.array([[0.05], [0.10], [0.30]]) + np.random.default_rng(0).normal(0, 0.01, (3, 500))
    found = cases(500).mean_gain(gains)
    expected = stats.ttest_1samp(gains.mean(axis=1), 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=1e-3)


def test_more_seeds_do_not_average_away_the_baselines_noise():
    baseline = np.random.default_rng(0).normal(0, 0.2, 100)
    few, many = (cases(100).mean_gain(np.tile(0.03 - baseline, (seeds, 1))) for seeds in (3, 30))
    assert many.high - many.low == pytest.approx(few.high - few.low)
    assert many.high - many.low > 0.07


def test_three_seeds_are_covered():
    rng, design = np.random.default_rng(1), cases(60)
    draws = (
        rng.normal(0, 0.05, (300, 3, 1)) + rng.normal(0, 0.1, (300, 3, 60)) + rng.normal(0, 0.1, (300, 1, 60))
    )
    assert np.mean([design.mean_gain(gains).direction == 0 for gains in draws]) > 0.92


def test_copies_of_a_case_in_one_cluster_add_no_evidence():
    gains = np.random.default_rng(2).normal(0.02, 0.2, (4, 80))
    single, copied = cases(80).mean_gain(gains), cases(400, 5).mean_gain(gains.repeat(5, axis=1))
    assert (copied.low, copied.high) == pytest.approx((single.low, single.high), abs=1e-3)


def test_seed_variance_is_parted_from_noise_despite_gaps():
    rng = np.random.default_rng(3)
    scores = rng.normal(0, 0.05, (200, 1)) + rng.normal(0, 1, 400) + rng.normal(0, 0.8, (200, 400))
    scores[rng.random(scores.shape) < 0.2] = np.nan
    spread = cases(400).spread(scores)
    assert spread.noise == pytest.approx(0.8 / 320**0.5, rel=0.03)
    assert spread.seeds_low < 0.05 < spread.seeds_high


def test_skipping_hard_cases_does_not_make_the_highest():
    assert highest(np.array([[0.9, 0.9, np.nan], [1.0, 1.0, 0.0]])) == 1


def test_the_level_is_shared_among_all_pairs():
    assert [pair_alpha(count) for count in (1, 2, 5)] == [0.05, 0.05, 0.005]


def test_one_slow_request_is_not_a_slower_prompt():
    usual = np.random.default_rng(4).lognormal(0, 0.05, 20).tolist()
    assert not slower([*usual[1:], 30.0], usual, 0.05)
    assert slower([1.3 * each for each in usual], usual, 0.05)
    assert not slower([1.03] * 100, [1.0] * 100, 0.05)
