"""How many cases a difference needs. `sd` is always that of the per-case differences."""

import math
from statistics import NormalDist

from holdlight_sidecar.errors import InputError

ALPHA = 0.05
POWER = 0.8
MINUTES_PER_CASE = 10.0


def cases_needed(sd: float, delta: float, *, alpha: float = ALPHA, power: float = POWER) -> int:
    """(z for α/2 + z for power)² σ² / δ², rounded up, and at least the two that a spread takes."""
    if not 0 < abs(delta) < math.inf:
        raise InputError(f"a difference of {delta:g} cannot be resolved; give one other than zero")
    ratio = _multiplier(alpha, power) * _checked(sd) / abs(delta)
    if ratio > 1e100:
        raise InputError(f"no number of cases resolves a difference of {delta:g}; give a larger one")
    return max(2, math.ceil(round(ratio**2, 9)))


def smallest_difference(sd: float, cases: int, *, alpha: float = ALPHA, power: float = POWER) -> float:
    """The smallest true difference that `cases` resolve with this power."""
    return _multiplier(alpha, power) * _standard_error(sd, cases)


def margin(sd: float, cases: int, *, alpha: float = ALPHA) -> float:
    """Half the width of the interval."""
    return critical_value(alpha) * _standard_error(sd, cases)


def labelling_hours(cases: int, minutes_per_case: float = MINUTES_PER_CASE) -> float:
    if not 0 <= minutes_per_case < 1e9:
        raise InputError(f"labelling cannot take {minutes_per_case:g} minutes a case; give zero or more")
    return cases * minutes_per_case / 60


def critical_value(alpha: float = ALPHA) -> float:
    if not 0 < alpha < 1:
        raise InputError(f"alpha is {alpha:g}; give a share between 0 and 1, such as 0.05")
    return -NormalDist().inv_cdf(alpha / 2)


def _multiplier(alpha: float, power: float) -> float:
    critical = critical_value(alpha)
    if not alpha < power < 1:
        raise InputError(f"power is {power:g}; give a share between alpha and 1, such as 0.8")
    return critical + NormalDist().inv_cdf(power)


def _standard_error(sd: float, cases: int) -> float:
    if not 2 <= cases < 1e100:
        raise InputError(f"{cases} cases cannot resolve a difference; give two or more")
    return _checked(sd) / math.sqrt(cases)


def _checked(sd: float) -> float:
    if not 0 <= sd < 1e100:
        raise InputError(f"the standard deviation is {sd:g}; give a finite one from 0 up")
    return sd
