"""What one verdict costs (plan, judge and record, in CPU time), early and late in a long run."""

import resource
import time
from collections.abc import Iterator

import numpy as np

from holdlight_sidecar.stats.hold import Design, Monitor, Read

READS = 2000


def seconds_per_verdict(design: Design) -> Iterator[float]:
    rng, monitor = np.random.default_rng(0), Monitor(design)
    chance = rng.beta(0.5, 0.5, design.cases)
    for step in range(READS):
        read = Read(np.ones(design.cases, bool), (rng.random(design.cases) < chance).astype(float))
        began = time.process_time()
        monitor.plan()
        verdict = monitor.judge(step, read)
        monitor.record(step, read, verdict.state, verdict.since_step)
        yield time.process_time() - began


def main() -> None:
    print("cases  slices  ms at reads 50-100  ms at the last 50  process MB")
    for cases, slices in [(500, 0), (5000, 0), (5000, 50), (50_000, 0)]:
        design = Design(cases, slices=[str(case % slices) for case in range(cases)] if slices else None)
        milliseconds = 1000 * np.array(list(seconds_per_verdict(design)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB
        early, late = milliseconds[50:100].mean(), milliseconds[-50:].mean()
        print(f"{cases:5}  {slices:6}  {early:18.2f}  {late:17.2f}  {peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
