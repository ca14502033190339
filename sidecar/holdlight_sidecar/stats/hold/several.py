"""Several sets in one run: how they share the false-hold rate, and the pooled look over all their cases."""

from collections.abc import Iterable, Sequence

import numpy as np

from holdlight_sidecar.stats.hold.layout import Layout
from holdlight_sidecar.stats.hold.values import ERROR, Design, Read, State

POOL_SHARE = 1 / 5


def allowances(guarding_sets: int) -> tuple[float, float]:
    """The false-hold rate allowed to each guarding set and to the pooled look. Together they make 5%."""
    if guarding_sets <= 1:
        return ERROR, 0.0
    return ERROR * (1 - POOL_SHARE) / guarding_sets, ERROR * POOL_SHARE


def pooled_design(designs: Sequence[Design], allowance: float) -> Design:
    """All the sets' cases as one set, scored from 0 (worst) to 1 (best), each case counting once."""
    starts = np.cumsum([0, *(design.cases for design in designs)]).tolist()
    clusters, excluded = np.arange(starts[-1]), []
    for start, design in zip(starts, designs, strict=False):
        excluded += [start + case for case in design.excluded]
        if design.clusters is not None:
            clusters[start : start + design.cases] = start + np.unique_inverse(design.clusters)[1]
    lengths = [design.planned_reads for design in designs if design.planned_reads]
    return Design(
        cases=starts[-1],
        clusters=clusters,
        tolerance=sum(design.tolerance * design.cases for design in designs) / max(starts[-1], 1),
        seed=designs[0].seed,
        allowance=allowance,
        planned_reads=min(lengths, default=None),
        patience=designs[0].patience,
        excluded=excluded,
    )


def pooled_read(designs: Sequence[Design], reads: Sequence[Read]) -> Read:
    """One read of each set at the same step, as a read of the pooled design."""
    shares = [Layout(design).shares(read) for design, read in zip(designs, reads, strict=True)]
    return Read(np.concatenate([read.asked for read in reads]), np.concatenate(shares))


def run_state(states: Iterable[State]) -> State:
    """The run's state from those of its guarding sets. Add the pooled look's only when it is a hold."""
    found = set(states)
    return "hold" if "hold" in found else "clear" if found == {"clear"} else "unresolved"
