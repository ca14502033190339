"""Whether one candidate's p95 latency is above another's by more than its own noise."""

from collections.abc import Sequence

import numpy as np

from holdlight_sidecar.stats.bootstrap import Floats

DRIFT = 0.05
"""Candidates are timed one after another, so this share of a latency may be the machine's."""
_SHUFFLES = 2000
_MOST_REQUESTS = 400


def p95(seconds: Sequence[float]) -> float:
    return float(np.quantile(seconds, 0.95))


def slower(a: Sequence[float], b: Sequence[float], alpha: float, drift: float = DRIFT) -> bool:
    """A two-sided permutation test, which holds its level however few the requests."""
    if p95(a) <= p95(b) * (1 + drift):
        return False
    first, second = _thinned(a), _thinned(b)
    orders = np.tile(np.concatenate([first, second]), (_SHUFFLES + 1, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    left, right = (np.quantile(side, 0.95, axis=1) for side in np.split(orders, [len(first)], axis=1))
    gaps = left - right
    return bool((gaps[1:] >= gaps[0]).mean() < alpha / 2)


def _thinned(seconds: Sequence[float]) -> Floats:
    return np.asarray(seconds, np.float64)[:: -(-len(seconds) // _MOST_REQUESTS)]
