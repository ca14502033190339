"""How much of a margin is there only because the best-looking candidate was picked."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr

# A difference of this many standard errors of one read is resolved, at 95%.
RESOLVED_ERRORS = 1.96 * sqrt(2)
# From here on, luck alone passes for a resolved gain in about one comparison in five.
WORN_OUT_ERRORS = 1.8


@dataclass(frozen=True)
class Pick:
    options: Sequence[str]
    """Keys of the policies in contention. One that recurs in several picks has its luck only once."""
    noise: float
    """The standard error of one option's score, on the set as it was then."""
    cases: int
    surviving: int
    """Of those cases, the ones that the set still has."""


@dataclass(frozen=True)
class Optimism:
    estimate: float
    """For the best of all the options, were they truly equal."""
    ceiling: float
    """If each pick also inherited all the luck of the one before."""
    limit: float
    """The estimate at which the set needs replacing."""


def optimism(picks: Sequence[Pick], cases: int) -> Optimism:
    """Luck lives in the cases, so an edited set keeps the share of it that its surviving cases make up."""
    luck: dict[str, float] = {}
    errors: dict[str, float] = {}
    summed = 0.0
    for pick in picks:
        carried = pick.noise * pick.surviving / cases
        summed += expected_best([carried] * len(pick.options))
        for option in pick.options if carried else ():
            luck[option] = max(luck.get(option, 0.0), carried)
            errors[option] = max(errors.get(option, 0.0), pick.noise * sqrt(pick.cases / cases))
    estimate = expected_best(list(luck.values()))
    error = sqrt(np.mean(np.square(list(errors.values())))) if errors else np.inf
    return Optimism(estimate, max(estimate, summed), WORN_OUT_ERRORS * error)


def expected_best(errors: Sequence[float]) -> float:
    """The mean of the largest of independent, centred normal errors."""
    sizes, counts = np.unique([error for error in errors if error > 0], return_counts=True)
    if counts.sum() < 2:
        return 0.0
    grid = np.linspace(-7, 7, 1401) * sizes[-1]
    below = np.exp(counts @ log_ndtr(grid / sizes[:, None]))
    return float(np.diff(below) @ (grid[:-1] + grid[1:]) / 2)


def noise_among(scores: NDArray[np.float64], clusters: NDArray[np.intp] | None = None) -> float:
    """For scores by candidate and case: one mean's standard error, less what the candidates share."""
    whole = ~np.isnan(scores).any(axis=0)
    groups = np.arange(whole.sum()) if clusters is None else clusters[whole]
    units = len(np.unique(groups))
    if len(scores) < 2 or units < 2:
        return 0.0
    own = scores[:, whole] - scores[:, whole].mean(axis=0)
    own -= own.mean(axis=1, keepdims=True)
    squares = sum(float(np.square(np.bincount(groups, row)).sum()) for row in own)
    return sqrt(squares * units / (units - 1) / (len(scores) - 1)) / int(whole.sum())


def in_contention(means: NDArray[np.float64], noise: float) -> NDArray[np.intp]:
    """The best two, and any that luck could have put first. Higher is better."""
    order = np.argsort(-means, kind="stable")
    return order[: max(2, int(np.count_nonzero(means >= means.max() - 2 * RESOLVED_ERRORS * noise)))]
