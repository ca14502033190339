"""The percentile bootstrap of a mean, without building the resamples.

A resample's total is a sum of independent draws, so its distribution is a power of one Fourier transform.
A resample is then one seeded uniform number put through that distribution's inverse, and only the two
resamples at the percentiles need to be worked out.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_GRID_PER_SD = 16  # Widens an interval on continuous scores by 0.05% at the most.
_REACH = 6  # Standard deviations of the total, plus as many extreme draws, that the grid covers.
_ROUNDING = 1e-5  # Scores that were stored as float32 still count as lying on a lattice.
_MAX_STEPS = 20


def seeded_tail(confidence: float, resamples: int, seed: int) -> float:
    """The level at which the percentile resample fell. Both ends use it, so B − A mirrors A − B."""
    draws = np.random.default_rng(seed).random(resamples)
    return float(np.quantile(np.minimum(draws, 1 - draws), 1 - confidence))


def percentile_interval(totals: Floats, sizes: Floats, tail: float) -> tuple[float, float]:
    """For sum(totals) / sum(sizes), resampling units: cases of size 1, or whole clusters."""
    cases = float(sizes.sum())
    if sizes.min() == sizes.max():
        low, high = _total_quantiles(totals, tail)
        return low / cases, high / cases
    # The ratio is below t just when the total of (totals − t × sizes) is below 0, so solve for that t.
    ends = []
    for side in (0, 1):
        end = float(totals.sum()) / cases
        steps: list[float] = []
        while len(steps) < _MAX_STEPS and (not steps or abs(steps[-1]) > abs(steps[0]) / 500):
            steps.append(_total_quantiles(totals - end * sizes, tail)[side] / cases)
            end += steps[-1]
        ends.append(end)
    return ends[0], ends[1]


def _total_quantiles(values: Floats, tail: float) -> tuple[float, float]:
    count, lowest = len(values), float(values.min())
    if values.max() - lowest <= 1e-9 * abs(lowest):
        return float(values.sum()), float(values.sum())
    step, positions = _grid(values - lowest)
    reach = _REACH * (positions.std() * count**0.5 + positions.max())
    size = 1 << int(2 * reach).bit_length()
    # Sharing a value between its two neighbours on the grid keeps the mean exact.
    below = positions.astype(np.int64)
    share = positions - below
    spectrum = np.fft.rfft(np.bincount(below, 1 - share, size) + np.bincount(below + 1, share, size)) / count
    matters = np.abs(spectrum) > np.exp(-40 / count)
    powered = np.zeros_like(spectrum)
    powered[matters] = spectrum[matters] ** count
    first = round(positions.sum()) - size // 2  # The transform wraps around; unwrap it about the mean.
    cumulative = np.cumsum(np.roll(np.fft.irfft(powered, size), -first))
    low, high = (first + np.searchsorted(cumulative, [tail, 1 - tail])) * step + count * lowest
    # An end that is zero but for rounding must not count as a measured difference.
    low, high = (0.0 if abs(end) < step / 20 else float(end) for end in (low, high))
    return low, high


def _grid(offsets: Floats) -> tuple[float, Floats]:
    """The grid's step and each value's position: the scores' own lattice if they have one."""
    fine = float(offsets.std()) / _GRID_PER_SD
    span, gaps = float(offsets.max()), np.diff(np.sort(offsets))
    gaps = gaps[gaps > _ROUNDING * span]
    if len(gaps) and gaps.min() >= fine:
        step = span / round(span / gaps.min())
        positions = np.rint(offsets / step)
        if np.abs(positions * step - offsets).max() <= _ROUNDING * span:
            return step, positions
    return fine, offsets / fine
