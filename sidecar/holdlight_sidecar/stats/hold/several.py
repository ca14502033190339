"""Several sets in one run: how they share the false-hold rate, and the pooled look over all their cases."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold.history import Layout
from holdlight_sidecar.stats.hold.monitor import Monitor, backtest
from holdlight_sidecar.stats.hold.values import ERROR, Design, Floats, Judgement, Mask, Read, State

POOL_SHARE = 1 / 5


class Recorded(NamedTuple):
    """One set's recorded scores, as `backtest` takes them."""

    design: Design
    steps: Sequence[int]
    scores: Floats
    present: Mask | None = None
    tokens: Floats | None = None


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
        pooled_sets=len(designs),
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


def backtest_sets(sets: Mapping[str, Recorded]) -> Iterator[tuple[int, dict[str, tuple[Read, Judgement]]]]:
    """Each step of a run, with the verdict on each set read there, and the pool's during its holds."""
    each, shared = allowances(len(sets))
    designs = [replace(one.design, allowance=each) for one in sets.values()]
    runs = {name: backtest(design, *sets[name][1:]) for name, design in zip(sets, designs, strict=True)}
    steps = {name: set(one.steps) for name, one in sets.items()}
    pool = Monitor(pooled_design(designs, shared)) if shared else None
    for step in sorted(set().union(*steps.values())):
        found = {name: next(runs[name]) for name in sets if step in steps[name]}
        if pool and len(found) == len(sets):
            reads, verdicts = zip(*found.values(), strict=True)
            read = pooled_read(designs, reads)
            verdict = pool.judge(step, read)
            if not pool.holding and any(each.state == "hold" for each in verdicts):
                pool.looks += 1  # a set's own hold already names this fall
            else:
                if pool.holding or verdict.state == "hold":
                    found[POOLED] = read, verdict
                pool.record(step, read, verdict.state, verdict.since_step)
        yield step, found
