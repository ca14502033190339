"""The hold rule on simulated runs of many kinds, whose true score is known.

    python benchmarks/hold_simulations.py [--runs 200] [--seed 0] [--unknown-length] [NAME ...]

A score is a latent Gaussian pushed through a link, so the true mean is exact. The latent is the sum
of a case's difficulty, a slow drift and fresh noise, each partly shared within a cluster.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri

from holdlight_sidecar.stats.hold import Design, Recorded, backtest, backtest_sets

TOLERANCE = Design.tolerance


@dataclass(frozen=True)
class World:
    cases: int = 300
    reads: int = 60
    level: float = 0.6
    climb: float = 0.0  # gained steadily before the onset
    bend: float = 1.0  # the climb's power of time: above 1 it speeds up, and below 1 it flattens
    drop: float = 0.0
    onset: int = 30
    over: int = 1  # reads that the drop takes
    within: int = 10  # reads allowed from the onset to the hold
    recovers: int | None = None  # the read from which the level is back
    difficulty: float = 0.7  # shares of the latent variance; the rest is fresh noise
    drift: float = 0.07
    memory: float = 0.9  # the drift's correlation from read to read
    samples: int = 1
    continuous: bool = False
    cluster: int = 1  # cases in each cluster
    shared: float = 0.8  # of each latent part, within a cluster
    slices: int = 0  # with slices, only the first falls
    unscorable: float = 0.0
    never_solved: float = 0.0  # the share of cases that always fail; the true curve is that of the others
    budget: float = 1.0
    sets: int = 1  # each of `cases` cases, and all with the same true curve


STICKY = World(difficulty=0.6, drift=0.4, memory=0.95)  # greedy decoding: no fresh noise at all
WORLDS = {
    "healthy": World(),
    "short": World(reads=8),
    "20-cases": World(cases=20),
    "5000-cases": World(cases=5000, reads=30),
    "2000-reads": World(cases=100, reads=2000),
    "rare-successes": World(cases=50, level=0.1, difficulty=0.2),
    "rare-failures": World(cases=50, level=0.93, difficulty=0.2),
    "greedy": STICKY,
    "greedy-rare": replace(STICKY, cases=50, level=0.12, difficulty=0.1, drift=0.9, memory=0.8),
    "four-samples": World(samples=4),
    "30x32": World(cases=30, reads=20, level=0.3, samples=32),
    "30x8-rare": World(cases=30, reads=20, level=0.05, samples=8),
    "staircase": World(reads=20, climb=0.3, onset=10),
    **{f"{sets}-sets": World(cases=100, reads=12, sets=sets) for sets in (1, 4, 18)},
    "continuous": World(cases=60, continuous=True),
    "12-clusters": World(cases=240, cluster=20),
    "rare-clusters": World(cases=200, cluster=10, shared=1.0, level=0.12, difficulty=0.2),
    "10-slices": World(slices=10),
    "60-slices": World(slices=60, level=0.85),
    "unscorable": World(cases=500, unscorable=0.1),
    "tenth": World(cases=1000, budget=0.1),
    "never-solved": World(cases=600, never_solved=1 / 3, budget=0.4),
    "seldom-solved": World(cases=400, level=0.15, difficulty=0.85, drift=0.05, budget=0.4),
    "seldom-solved-greedy": replace(STICKY, cases=400, level=0.2, budget=0.5),
    "quarter-short": World(cases=200, reads=20, budget=0.25),
    **{f"drop-{cases}": World(cases=cases, drop=0.05) for cases in (200, 300, 400, 500, 750)},
    "drop-climbing": World(cases=500, climb=0.12, drop=0.05),
    **{
        f"top-{name}-{cases}-{round(100 * climb)}": World(
            cases=cases, reads=11, onset=10, within=1, climb=climb, bend=bend, drop=0.05
        )
        for name, bend in (("flattening", 0.5), ("steady", 1), ("quickening", 3))
        for cases in (500, 2000)
        for climb in (0.1, 0.3)
    },
    "drop-5000": World(cases=5000, reads=20, onset=10, drop=0.05, within=1),
    "drop-greedy": replace(STICKY, cases=500, drop=0.05),
    "drop-steady-greedy": World(cases=500, drop=0.05, difficulty=0.98, drift=0.02),
    "drop-at-once": World(cases=500, reads=12, onset=1, drop=0.05, difficulty=0.97, drift=0.0),
    "drop-four-samples": World(cases=250, drop=0.05, samples=4),
    "drop-continuous": World(cases=150, drop=0.05, continuous=True),
    "drop-clusters": World(cases=1000, drop=0.05, cluster=4),
    "drop-unscorable": World(cases=500, drop=0.05, unscorable=0.1),
    "drop-in-a-slice": World(cases=500, drop=0.15, slices=10),
    "drop-quarter": World(cases=750, drop=0.05, budget=1 / 4),
    "drop-sixth": World(cases=750, drop=0.05, budget=1 / 6),
    **{
        f"drop-{n}-sets": World(cases=100, reads=12, onset=8, within=2, drop=0.05, sets=n) for n in (1, 4, 18)
    },
    "collapse-20": World(cases=20, reads=20, level=0.75, drop=0.7, onset=10, within=1),
    "collapse-128": World(cases=128, reads=10, level=0.75, climb=0.37, drop=0.5, onset=4, within=1),
    "collapse-quarter": World(cases=128, reads=20, level=0.75, drop=0.6, onset=10, within=1, budget=0.25),
    "slide": World(reads=200, drop=0.1, over=150, within=120),
    "half-tolerance": World(cases=500, reads=200, drop=0.025),
    "recovery": World(cases=200, drop=0.2, onset=15, recovers=25),
}


def true_curve(world: World) -> np.ndarray:
    read = np.arange(world.reads)
    curve = world.level - world.climb * (1 - np.minimum(read / max(world.onset - 1, 1), 1) ** world.bend)
    fallen = np.clip((read - world.onset + 1) / world.over, 0, 1) * (read < (world.recovers or world.reads))
    return curve - world.drop * fallen


def simulate(world: World, rng: np.random.Generator, truth: np.ndarray | None = None) -> np.ndarray:
    def normal(*shape: int) -> np.ndarray:
        common = rng.standard_normal((*shape, world.cases // world.cluster)).repeat(world.cluster, -1)
        own = rng.standard_normal((*shape, world.cases))
        return np.sqrt(world.shared) * common + np.sqrt(1 - world.shared) * own

    shocks = normal(world.reads)
    shocks[1:] *= np.sqrt(1 - world.memory**2)
    latent = np.sqrt(world.drift) * lfilter([1], [1, -world.memory], shocks, axis=0)
    latent += np.sqrt(world.difficulty) * normal()
    fresh = np.sqrt(max(1 - world.difficulty - world.drift, 0))
    latent = latent + fresh * normal(world.samples, world.reads)
    falls = np.arange(world.cases) % (world.slices or 1) == 0
    truth = true_curve(world) if truth is None else truth
    skill = ndtri(np.where(falls, truth[:, None], true_curve(replace(world, drop=0))[:, None]))
    scores = (ndtr(np.sqrt(2) * skill + latent) if world.continuous else skill + latent > 0).mean(axis=0)
    scores[:, : round(world.never_solved * world.cases)] = 0
    return np.where(rng.random(scores.shape) < world.unscorable, np.nan, scores)


def bonferroni_holds(scores: np.ndarray) -> np.ndarray:
    """The usual safe rule: each read against the best before it, corrected for every pair of reads."""
    reads, cases = scores.shape
    best = [0, *(scores[:read].sum(axis=1).argmax() for read in range(1, reads))]
    drops = scores[best] - scores
    boundary = -ndtri(0.05 / (reads * (reads - 1) / 2))
    return drops.mean(axis=1) > boundary * drops.std(axis=1, ddof=1) / np.sqrt(cases)


def several_sets(world: World, rng: np.random.Generator, planned: int | None) -> dict[str, float]:
    design, steps = Design(world.cases, planned_reads=planned), range(world.reads)
    sets = {str(name): Recorded(design, steps, simulate(world, rng)) for name in range(world.sets)}
    held = [{name for name, (_, v) in found.items() if v.state == "hold"} for _, found in backtest_sets(sets)]
    if not world.drop:
        return {"false hold": any(held)}
    in_time = set().union(*held[world.onset : world.onset + world.within])
    caught = {"caught": bool(in_time), "by a set alone": bool(in_time & set(sets))}
    return {} if any(held[: world.onset]) else dict(caught)


def one_run(world: World, rng: np.random.Generator, planned: int | None) -> dict[str, float]:
    if world.sets > 1:
        return several_sets(world, rng, planned)
    case = np.arange(world.cases)
    slices = [str(number) for number in case % world.slices] if world.slices else None
    design = Design(world.cases, case // world.cluster, slices, budget=world.budget, planned_reads=planned)
    scores = simulate(world, rng)
    reads, verdicts = zip(*backtest(design, range(world.reads), scores), strict=True)
    states = np.array([verdict.state for verdict in verdicts])
    held = states == "hold"
    figures = {"read": np.mean([read.sampled.mean() for read in reads])} if world.budget < 1 else {}
    if not world.drop:
        if not world.climb:
            figures["false gain"] = any(verdict.gain == "shown" for verdict in verdicts)
        return {"false hold": held.any(), "clear": np.mean(states[1:] == "clear"), **figures}
    truth = true_curve(world)
    below = np.maximum.accumulate(truth) - truth
    rules = {"caught": held}
    if world.cluster == 1 and not world.unscorable:
        rules["Bonferroni on full reads"] = bonferroni_holds(scores)
    for rule, holds in rules.items():
        if not holds[: world.onset].any():
            figures[rule] = holds[world.onset : world.onset + world.within].any()
    if not world.slices and (fallen := below >= TOLERANCE - 1e-9).any():
        figures["first fallen read clear"] = states[fallen.argmax()] == "clear"
    if held.any():
        named = verdicts[held.argmax()].good_steps[0]
        figures["named a fallen checkpoint"] = below[named] > TOLERANCE / 5
        figures["lifted"] = not held[held.argmax() :].all()
        figures["held twice"] = np.count_nonzero(held[1:] & ~held[:-1]) > 1
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORLDS))
    parser.add_argument("--runs", type=int, default=200, help="of 60 reads; longer runs are fewer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unknown-length", action="store_true")
    args = parser.parse_args()
    for name in args.names or WORLDS:
        world, rng = WORLDS[name], np.random.default_rng([args.seed, *name.encode()])
        count = int(args.runs * min(60 / world.reads, 1) ** 0.5)
        runs = [one_run(world, rng, None if args.unknown_length else world.reads) for _ in range(count)]
        keys = dict.fromkeys(key for run in runs for key in run)
        figures = (f"{key} {np.mean([run[key] for run in runs if key in run]):.1%}" for key in keys)
        print(f"{name:20}{count:5} runs:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
