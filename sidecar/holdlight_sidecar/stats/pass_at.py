"""pass@k: the chance that at least one of k samples solves a case."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def pass_at(k: int, right: ArrayLike, samples: ArrayLike) -> NDArray[np.float64]:
    """Each case's unbiased estimate, 1 − C(wrong, k) / C(samples, k); NaN where it has under k samples."""
    drawn = np.asarray(samples, float)
    wrong = drawn - np.asarray(right, float)
    all_wrong = np.ones_like(drawn)
    for taken in range(min(k, int(drawn.max(initial=0)))):
        all_wrong *= np.maximum(wrong - taken, 0) / np.maximum(drawn - taken, 1)
    return np.where(drawn >= k, 1 - all_wrong, np.nan)
