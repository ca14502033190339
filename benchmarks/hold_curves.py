"""Holds, stops and trends on runs whose true score wobbles, dips and climbs back, or falls for good.

    python benchmarks/hold_curves.py [--runs 300] [--seed 0] [NAME ...]

Each set and each slice wobbles by itself. The scores come from the generator of `hold_simulations.py`.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from hold_simulations import World, simulate
from holdlight_sidecar.stats.hold import Design, Recorded, backtest_sets


@dataclass(frozen=True)
class Shape:
    curve: Sequence[float]
    cases: int  # of each slice of each set
    wobble: float = 0.007
    persistence: float = 0.5
    sets: int = 1
    slices: int = 1


FLAT, CLIMB = [0.55] * 30, [0.2, 0.4, 0.55, 0.65, 0.7, 0.72]
SHAPES = {
    **{f"usual-{cases}": Shape(FLAT, cases) for cases in (200, 500, 2000)},
    **{f"large-{cases}": Shape(FLAT, cases, 0.015) for cases in (200, 500, 2000)},
    "large-short": Shape(FLAT[:10], 1000, 0.015),
    "large-fresh": Shape(FLAT, 1000, 0.015, persistence=0),
    "larger-3000": Shape(FLAT, 3000, 0.025),
    "large-4-sets": Shape(FLAT[:20], 500, 0.015, sets=4),
    "large-57-slices": Shape(FLAT[:20], 100, 0.015, slices=57),
    "half-the-tolerance": Shape([0.55] * 8 + [0.525] * 22, 500),
    "one-bad-read": Shape([*CLIMB, 0.48, 0.71, 0.72], 300),
    "three-bad-reads": Shape([*CLIMB, 0.6, 0.58, 0.61, 0.7, 0.73], 300),
    "slow-recovery": Shape([*CLIMB, *np.arange(0.58, 0.73, 0.015)], 800),
    "new-format": Shape([0.6, 0.33, 0.39, 0.5, 0.6, 0.66], 300),
    "low-start": Shape([0.1, 0.02, 0.03, 0.12, 0.3], 400),
    "collapse": Shape([*CLIMB, 0.2], 100),
    "low-collapse": Shape([0.05, 0.15, 0.22, 0.24, 0.0], 200),
    "two-low-reads": Shape([*CLIMB, 0.42, 0.42], 150),
    "lasting-7": Shape([0.55] * 12 + [0.48] * 12, 1000),
    "lasting-12": Shape([*CLIMB, 0.72, 0.72] + [0.6] * 8, 200),
    "slide": Shape([*CLIMB, *np.arange(0.71, 0.55, -0.01)], 400),
}


def one_run(shape: Shape, rng: np.random.Generator) -> dict[str, float]:
    reads, world = len(shape.curve), World(cases=shape.cases, reads=len(shape.curve))

    def part() -> np.ndarray:
        shocks = rng.normal(0, shape.wobble, reads)
        shocks[1:] *= np.sqrt(1 - shape.persistence**2)
        truth = shape.curve + lfilter([1], [1, -shape.persistence], shocks)
        return simulate(world, rng, truth.clip(1e-6, 1))

    slices = [str(case // shape.cases) for case in range(shape.cases * shape.slices)]
    design = Design(len(slices), slices=slices, planned_reads=reads)
    scores = (np.hstack([part() for _ in range(shape.slices)]) for _ in range(shape.sets))
    sets = {str(name): Recorded(design, range(reads), table) for name, table in enumerate(scores)}
    steps = [{name: verdict for name, (_, verdict) in found.items()} for _, found in backtest_sets(sets)]
    verdicts = [verdict for step in steps for verdict in step.values()]
    trends = np.array([step["0"].trend for step in steps])
    return {
        "held": any(verdict.state == "hold" for verdict in verdicts),
        "stopped": any(verdict.stop for verdict in verdicts),
        "trend changes": np.mean(trends[1:] != trends[:-1]),
        "ends level": trends[-1] == "level",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SHAPES))
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.names or SHAPES:
        rng = np.random.default_rng([args.seed, *name.encode()])
        runs = [one_run(SHAPES[name], rng) for _ in range(args.runs)]
        figures = (f"{key} {np.mean([run[key] for run in runs]):.1%}" for key in runs[0])
        print(f"{name:20}", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
