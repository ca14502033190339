"""The live loop, run over scores that were recorded in full."""

from collections.abc import Iterable, Iterator

import numpy as np

from holdlight_sidecar.stats.hold.monitor import Monitor
from holdlight_sidecar.stats.hold.values import Design, Floats, Judgement, Read


def backtest(design: Design, steps: Iterable[int], scores: Floats) -> Iterator[tuple[Read, Judgement]]:
    """Each row of `scores` is a checkpoint. The rule sees only the cells that its planner asks for."""
    monitor = Monitor(design)
    for step, row in zip(steps, scores, strict=True):
        read = Read(np.zeros(design.cases, bool), np.full(design.cases, np.nan))
        while len(cases := monitor.plan(read)):
            read.asked[cases], read.scores[cases] = True, row[cases]
        judgement = monitor.judge(step, read)
        monitor.record(step, read, judgement.state, judgement.since_step)
        yield read, judgement
