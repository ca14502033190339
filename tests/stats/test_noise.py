import numpy as np
import pytest

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.stats.noise import split_noise


def simulate(grader, sampling, cases, shape=(4000, 4, 3)):
    rng = np.random.default_rng(0)
    levels = [(grader, shape), (sampling, (*shape[:2], 1)), (cases, (shape[0], 1, 1))]
    return sum(rng.normal(0, variance**0.5, size) for variance, size in levels)


@pytest.mark.parametrize("missing", [0, 0.4])
@pytest.mark.parametrize(
    ("variances", "remedy"), [((3, 1, 1), "grader"), ((0, 2, 1), "sampling"), ((1, 1, 2), "cases")]
)
def test_known_components_are_recovered(variances, remedy, missing):
    scores = simulate(*variances)
    scores[np.random.default_rng(1).random(scores.shape) < missing] = np.nan
    noise = split_noise(scores)
    assert (noise.grader, noise.sampling, noise.cases) == pytest.approx(variances, rel=0.1)
    assert noise.remedy() == remedy


def test_errors_predict_what_repeated_reads_show():
    scores = simulate(1, 2, 1)
    noise = split_noise(scores)
    assert noise.standard_error(1, samples=4, gradings=3) == pytest.approx(
        scores.mean((1, 2)).std(), rel=0.01
    )
    assert noise.repeat_error(1) == pytest.approx((scores[:, 0, 0] - scores[:, 1, 0]).std(), rel=0.05)
    assert (noise.remedy(), noise.remedy(samples=4)) == ("sampling", "cases")


def test_a_source_without_repeats_is_unknown_and_not_zero():
    noise = split_noise(simulate(1, 1, 1, (4000, 4, 1)))
    assert noise.grader is None
    assert noise.sampling == pytest.approx(2, rel=0.1)


def test_no_spread_and_no_cases():
    assert split_noise(np.full((5, 3, 3), 0.1)).remedy() is None
    with pytest.raises(InputError):
        split_noise(np.full((5, 2, 2), np.nan))
