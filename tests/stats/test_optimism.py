import numpy as np
import pytest

from holdlight_sidecar.stats.optimism import Pick, expected_best, in_contention, noise_among, optimism


def picks_of_four(count, noise=0.02, surviving=86):
    return [Pick([f"{pick} {n}" for n in range(4)], noise, 86, surviving) for pick in range(count)]


def test_the_expected_best_matches_closed_forms():
    assert expected_best([1, 1]) == pytest.approx(np.pi**-0.5, rel=1e-3)
    assert expected_best([1, 1, 1]) == pytest.approx(1.5 * np.pi**-0.5, rel=1e-3)
    assert expected_best([3, 4]) == pytest.approx(5 / np.sqrt(2 * np.pi), rel=1e-3)
    assert expected_best([]) == expected_best([1]) == expected_best([0, 0]) == 0


@pytest.mark.parametrize("picks", [1, 12])
def test_the_estimate_matches_simulated_picks_of_the_best_of_four_equals(picks):
    rng = np.random.default_rng(0)
    chance = rng.beta(0.8, 0.2, (500, 1, 86))
    scores = (rng.random((500, 4 * picks, 86)) < chance).astype(float)
    simulated = (scores - chance).mean(axis=2).max(axis=1).mean()
    noise = np.mean([noise_among(each[:4]) for each in scores[:100]])
    assert optimism(picks_of_four(picks, noise), 86).estimate == pytest.approx(simulated, rel=0.1)


def test_twelve_picks_wear_a_set_out_and_fresh_cases_restore_it():
    one, twelve, halved = (
        optimism(picks_of_four(n, surviving=s), 86) for n, s in [(1, 86), (12, 86), (12, 43)]
    )
    assert one.estimate == one.ceiling < one.limit < twelve.estimate < twelve.ceiling
    assert halved.estimate == pytest.approx(twelve.estimate / 2)
    assert halved.estimate < halved.limit


def test_the_same_candidates_have_their_luck_once():
    assert optimism(picks_of_four(1) * 5, 86).estimate == optimism(picks_of_four(1), 86).estimate


def test_noise_leaves_out_real_differences_and_counts_a_cluster_once():
    scores = np.random.default_rng(0).normal(size=(3, 200))
    noise = noise_among(scores)
    assert noise == pytest.approx(200**-0.5, rel=0.1)
    assert noise_among(scores + np.arange(3)[:, None] + np.arange(200)) == pytest.approx(noise)
    assert noise_among(np.repeat(scores, 4, axis=1), np.arange(800) // 4) == pytest.approx(noise)
    assert noise_among(np.full((2, 5), np.nan)) == 0


def test_a_hopeless_candidate_is_not_in_contention():
    assert in_contention(np.array([0.1, 0.8, 0.79, 0.81]), 0.01).tolist() == [3, 1, 2]
    assert in_contention(np.array([0.1, 0.8, 0.3]), 0.01).tolist() == [1, 2]
