from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.stats.bootstrap import percentile_interval, seeded_tail
from holdlight_sidecar.stats.compare import compare
from holdlight_sidecar.stats.interval import ADJUSTED, BOOTSTRAP, Design


def reads(gains, losses, cases):
    counts = [gains, losses, cases - gains - losses]
    return np.repeat([1.0, 0.0, 1.0], counts), np.repeat([0.0, 1.0, 1.0], counts)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(0, 2, 300),
        lambda rng: (rng.integers(0, 4, 300) / 3).astype(np.float32),
        lambda rng: rng.choice([0, 0.3137, 1], 300),
        lambda rng: rng.lognormal(3, 1, 300),
    ],
)
def test_the_bootstrap_agrees_with_scipys(draw):
    rng = np.random.default_rng(1)
    a, b = draw(rng), draw(rng)
    result = compare(a, b)
    low, high = stats.bootstrap(
        (a - b,), np.mean, n_resamples=20_000, method="percentile", rng=0
    ).confidence_interval
    assert result.method == BOOTSTRAP
    assert (result.ci_low, result.ci_high) == pytest.approx((low, high), abs=0.025 * float(high - low))
    assert (result.delta, result.sd) == pytest.approx(((a - b).mean(), (a - b).std(ddof=1)))


def test_the_bootstrap_is_exact_where_the_answer_is_known():
    ends = percentile_interval(np.repeat([1.0, 0.0], [3000, 47_000]), np.ones(50_000), 0.025)
    assert ends == pytest.approx(stats.binom.ppf([0.025, 0.975], 50_000, 0.06) / 50_000)


def test_uneven_clusters_are_resampled_whole():
    rng = np.random.default_rng(2)
    sizes = rng.geometric(0.2, 150)
    effects = rng.normal(0.1, 1, 150)
    result = compare(np.repeat(effects, sizes), np.zeros(sizes.sum()), clusters=np.repeat(range(150), sizes))
    picks = rng.integers(0, 150, (20_000, 150))
    low, high = np.quantile((effects * sizes)[picks].sum(1) / sizes[picks].sum(1), [0.025, 0.975])
    assert (result.method, result.clusters) == (BOOTSTRAP, 150)
    assert (result.ci_low, result.ci_high) == pytest.approx((low, high), abs=0.02 * (high - low))


def test_copies_in_one_cluster_add_no_evidence():
    a, b = (np.repeat(scores, 10) for scores in reads(8, 4, 40))
    clustered, once = compare(a, b, clusters=np.repeat(range(40), 10)), compare(*reads(8, 4, 40))
    assert compare(a, b).resolved
    assert (clustered.ci_low, clustered.ci_high) == pytest.approx((once.ci_low, once.ci_high))
    assert clustered.cases_needed == pytest.approx(10 * once.cases_needed, abs=10)


def test_a_few_differing_cases_are_not_trusted_to_the_bootstrap():
    few, none = compare(*reads(4, 0, 86)), compare(*reads(0, 0, 86))
    assert (few.method, few.resolved) == (ADJUSTED, False)
    assert few.cases_needed > 86
    assert none.ci_low < -0.03 < 0.03 < none.ci_high
    assert none.cases_needed is None
    assert compare(*reads(50, 0, 50)).ci_low < 0.95


@pytest.mark.parametrize("cases", [20, 45])
def test_exact_coverage_on_right_or_wrong_scores(cases):
    design = Design(np.arange(cases), 1.0, 0.95, seeded_tail(0.95, 20_000, 0))
    outcomes = [(g, k - g, cases - k) for k in range(cases + 1) for g in range(k + 1)]
    intervals = [design.interval(np.repeat([1.0, -1.0, 0.0], counts)) for counts in outcomes]
    for gain, loss in product([0.01, 0.05, 0.1, 0.2, 0.4, 0.7], [0, 0.02, 0.1, 0.25]):
        covered = [one.low <= gain - loss <= one.high for one in intervals]
        assert stats.multinomial.pmf(outcomes, cases, [gain, loss, 1 - gain - loss])[covered].sum() >= 0.93


@pytest.mark.parametrize(
    "counts", [(9, 1, 30), (3, 2, 30), (0, 0, 25), (2, 14, 40), (40, 20, 200), (25, 20, 200)]
)
def test_fragility_is_the_fewest_of_all_relabellings(counts):
    gains, losses, cases = counts
    result = compare(*reads(*counts))
    design = Design(np.arange(cases), 1.0, 0.95, seeded_tail(0.95, 20_000, 0))

    def direction(g, lo):
        return design.interval(np.repeat([1.0, -1.0, 0.0], [g, lo, cases - g - lo])).direction

    reach = range(-result.fragility, result.fragility + 1)
    relabellings = [
        (abs(up) + abs(down) + abs(up + down)) // 2
        for up, down in product(reach, reach)
        if min(gains + up, losses + down) >= 0
        and direction(gains + up, losses + down) != direction(gains, losses)
    ]
    assert min(relabellings) == result.fragility


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.1, 0.5, 1, 7.25])] * 2), min_size=2, max_size=150))
def test_swapping_the_sides_mirrors_the_result(pairs):
    a, b = np.array(pairs, float).T
    forward, backward = compare(a, b), compare(b, a)
    assert forward.ci_low <= forward.delta <= forward.ci_high
    assert (forward.ci_low, forward.ci_high) == pytest.approx((-backward.ci_high, -backward.ci_low), abs=0.01)
    assert forward == compare(a, b)


def test_unscorable_cases_are_left_out_and_too_few_are_refused():
    assert compare([1, np.nan, 0, 1], [0, 1, np.nan, 1]).n == 2
    for a, b in [([1], [0]), ([1, 0], [0]), ([np.inf, 0], [0, 0]), ([np.nan] * 3, [0] * 3)]:
        with pytest.raises(InputError):
            compare(a, b)
