"""How often the hold rule catches a fall in time, against Bonferroni, over sets, lengths and shapes.

    python benchmarks/hold_power.py [--runs 200] [--seed 0] [--unknown-length]

Each fall is three standard errors of the difference between neighbouring reads, which both rules catch
often but not always. Both judge the same runs, and a run that either holds before the fall is left out.
"""

import argparse
from dataclasses import replace

import numpy as np

from hold_simulations import STICKY, World, bonferroni_holds, simulate
from holdlight_sidecar.stats.hold import Design, Monitor, Read

SETS = {
    "30x8": World(cases=30, samples=8),
    "30x32": World(cases=30, samples=32),
    "100": World(cases=100),
    "150 greedy": replace(STICKY, cases=150),
    "500": World(cases=500),
}
LENGTHS = 6, 12, 25, 50


def shapes(reads: int, drop: float) -> dict[str, tuple[np.ndarray, int, int]]:
    """Each shape's true curve, its first fallen read, and the reads allowed from there."""
    read, late = np.arange(reads), reads * 2 // 3
    steep, steady = 0.7 - 0.4 * np.exp(-read / 2.5), 0.3 + 0.4 * read / late

    def falls(curve: np.ndarray, onset: int, within: int, over: int = 1) -> tuple[np.ndarray, int, int]:
        fallen = curve[onset - 1] - drop * np.minimum((read - onset + 1) / over, 1)
        return np.where(read < onset, curve, fallen), onset, within

    return {
        "at once": falls(steep[::-1], 1, 5),
        "from a peak": falls(steep, 3, 5),
        "still climbing": falls(steady, late, 3),
        "late, first read": falls(steep, late, 1),
        "late": falls(steep, late, 5),
        "slide": falls(steep, late, reads, over=reads - late),
    }


def first_hold(scores: np.ndarray, planned: int | None) -> int:
    monitor = Monitor(Design(scores.shape[1], planned_reads=planned))
    for step, row in enumerate(scores):
        read = Read(np.ones(len(row), bool), row)
        if (state := monitor.judge(step, read).state) == "hold":
            return step
        monitor.record(step, read, state)
    return len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unknown-length", action="store_true")
    args = parser.parse_args()
    rng, cells = np.random.default_rng(args.seed), []
    print("caught % (Bonferroni):", ", ".join(shapes(LENGTHS[0], 0)))
    for name, kind in SETS.items():
        changes = np.diff(simulate(replace(kind, reads=200), rng), axis=0)
        drop = 3 * changes.std() / np.sqrt(kind.cases)
        for reads in LENGTHS:
            world, row = replace(kind, reads=reads), []
            for shape, (truth, onset, within) in shapes(reads, drop).items():
                end, firsts = min(onset + within, reads), np.zeros((args.runs, 2))
                for run in range(args.runs):
                    scores = simulate(world, rng, truth)
                    firsts[run, 0] = first_hold(scores[:end], None if args.unknown_length else reads)
                    firsts[run, 1] = np.append(bonferroni_holds(scores), True).argmax()
                ours, theirs = (firsts[firsts.min(axis=1) >= onset] < end).mean(axis=0)
                row.append(f"{100 * ours:3.0f} ({100 * theirs:3.0f})")
                cells.append((ours - theirs, f"{name}, {reads} reads, {shape}: {ours:.0%} ({theirs:.0%})"))
            print(f"{name:10} fall {drop:.3f} {reads:3} reads ", "  ".join(row), flush=True)
    leads = np.array([lead for lead, _ in cells])
    print(f"mean lead {100 * leads.mean():+.0f} points; behind in {(leads < 0).sum()} of {len(leads)} cells")
    print("worst:", min(cells)[1], "\nbest:", max(cells)[1])


if __name__ == "__main__":
    main()
