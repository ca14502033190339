"""What a frozen set can resolve, and what would settle a read that it cannot."""

from math import ceil, isfinite

from scipy.special import ndtri

from holdlight_sidecar.stats.hold.paired import Z_BOUND, Z_INTERVAL, Paired

POWER = 0.8
_Z_POWER = float(ndtri(POWER))


def resolvable(paired: Paired, tolerance: float) -> float:
    """The smallest drop that one read's interval tells from none, four times in five."""
    return min(paired.interval(tolerance) * (1 + _Z_POWER / Z_INTERVAL), 1.0)


def remedies(paired: Paired, noise: float, tolerance: float, error: float) -> tuple[int | None, int | None]:
    """The cases, or the multiple of the samples, that would settle such a read four times in five.

    More samples shrink only the noise between readings of a case, so they may not be enough.
    """
    have = paired.interval(tolerance) / Z_INTERVAL
    if not isfinite(have):
        return None, None
    want = tolerance / (Z_BOUND + _Z_POWER)
    if have <= want:  # the set would clear a steady run, so take this read's drop at its word
        to_clear = (tolerance - max(paired.drop, 0)) / (Z_BOUND + _Z_POWER)
        want = max(to_clear, paired.drop / (_Z_POWER - float(ndtri(error))))
    cases = max(ceil(paired.cases * (have / want) ** 2), paired.cases + 1)
    shrinks = min(noise / paired.information, paired.error**2)
    room = want**2 - (paired.error**2 - shrinks)
    if room <= 0 or paired.blind_error(tolerance) >= want:
        return cases, None
    return cases, max(ceil(shrinks / room), 2)
