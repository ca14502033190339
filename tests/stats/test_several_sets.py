from itertools import combinations

import numpy as np
import pytest

from holdlight_sidecar.runs.cases import pass_at
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import (
    Design,
    Read,
    Recorded,
    allowances,
    backtest_sets,
    pooled_design,
    pooled_read,
    run_state,
)


def holds(levels_by_set, cases):
    """For each step, the sets that hold."""
    rng, sets = np.random.default_rng(0), {}
    for name, levels in enumerate(levels_by_set):
        scores = rng.random(cases) + rng.normal(0, 0.15, (len(levels), cases)) < np.array(levels)[:, None]
        sets[str(name)] = Recorded(Design(cases), range(len(levels)), scores.astype(float))
    return [
        {name for name, (_, verdict) in found.items() if verdict.state == "hold"}
        for _, found in backtest_sets(sets)
    ]


@pytest.mark.parametrize("sets", [1, 2, 18])
def test_the_sets_and_the_pool_share_five_percent(sets):
    each, pool = allowances(sets)
    assert (sets * each + pool, pool > 0) == (pytest.approx(0.05), sets > 1)


def test_a_small_fall_that_many_sets_share_holds_in_the_pool():
    assert holds([[0.6] * 4 + [0.53]] * 18, cases=50) == [set()] * 4 + [{POOLED}]


def test_a_sets_own_hold_is_not_repeated_by_the_pool():
    assert holds([[0.6] * 4, [0.6, 0.6, 0.1, 0.1]], cases=300) == [set(), set(), {"1"}, {"1"}]


def test_the_pool_keeps_each_sets_direction_clusters_and_leaks():
    designs = [Design(2, np.array([7, 7])), Design(3, high=10, higher_is_better=False, excluded=[1])]
    reads = [Read(np.ones(2, bool), np.array([1.0, 0])), Read(np.ones(3, bool), np.array([1.0, 2, 10]))]
    pool = pooled_design(designs, 0.01)
    assert (len(set(pool.clusters)), list(pool.excluded)) == (4, [3])
    assert pooled_read(designs, reads).scores == pytest.approx([1, 0, 0.9, np.nan, 0], nan_ok=True)


def test_a_run_holds_if_any_set_does_and_is_clear_if_all_are():
    found = map(run_state, (["clear", "hold", "unresolved"], ["clear", "unresolved"], ["clear"] * 2, []))
    assert list(found) == ["hold", "unresolved", "clear", "unresolved"]


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(k):
    expected = [np.mean([min(chosen) < right for chosen in combinations(range(5), k)]) for right in range(6)]
    assert pass_at(k, range(6), [5] * 6) == pytest.approx(expected)
    assert np.isnan(pass_at(k, [0], [k - 1])).all()
