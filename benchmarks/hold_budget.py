"""What it costs to catch a drop of five points as often as a peer does, on simulated runs of 60 reads.

    python benchmarks/hold_budget.py [--runs 200] [--seed 0] [--only cases tokens]

The drop comes at the 30th read and must be held within ten. A peer's cost is the size of set at which it
catches four in five, read in full. Tokens are counted in cases of the usual length.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from harness import heading, progress, row
from hold_simulations import World, bonferroni_holds, simulate
from holdlight_sidecar.stats.hold import Design, backtest

POWER, DROP, LONGER = 0.8, 0.05, 3
PLAIN = World(drop=DROP)
# The other cases fall further, so that the whole set falls by five points.
HARD = World(drop=DROP * 3 / 2, never_solved=1 / 3)
Outcome = tuple[float, float]
"""The share of the drops that were caught, and the mean cost of a read in cases of the usual length."""


def lengths(world: World) -> np.ndarray:
    return np.where(np.arange(world.cases) < round(world.never_solved * world.cases), LONGER, 1.0)


def caught(world: World, first_holds: list[int]) -> float:
    in_time = [first < world.onset + world.within for first in first_holds if first >= world.onset]
    return float(np.mean(in_time))


def bonferroni(world: World, runs: int, rng: np.random.Generator) -> Outcome:
    firsts = [np.append(bonferroni_holds(simulate(world, rng)), True).argmax() for _ in range(5 * runs)]
    return caught(world, firsts), lengths(world).sum()


def holdlight(world: World, runs: int, rng: np.random.Generator) -> Outcome:
    """The cost is that of the reads up to the hold, the baseline among them."""
    tokens, end = np.tile(100 * lengths(world), (world.reads, 1)), world.onset + world.within
    firsts, spent = [], []
    for seed in range(runs):
        design = Design(world.cases, budget=world.budget, planned_reads=world.reads, seed=seed)
        first = end
        for step, (read, verdict) in enumerate(
            backtest(design, range(end), simulate(world, rng)[:end], tokens=tokens)
        ):
            spent.append(lengths(world) @ read.sampled)
            if verdict.state == "hold":
                first = step
                break
        firsts.append(first)
    return caught(world, firsts), float(np.mean(spent))


def cost_at_power(measure: Callable[[float], Outcome], sizes: list[float]) -> float:
    """The cost at which the catch rate reaches POWER, from a line through these sizes' normal scores."""
    rates, costs = np.array([measure(size) for size in sizes]).T
    progress(", ".join(f"{rate:.0%} at {cost:,.0f}" for rate, cost in zip(rates, costs, strict=True)))
    slope, start = np.polyfit(np.sqrt(costs), ndtri(rates.clip(0.01, 0.99)), 1)
    return float(((ndtri(POWER) - start) / slope) ** 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=["cases", "tokens"], default=["cases", "tokens"])
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    def in_full(rule: Callable[..., Outcome], world: World, sizes: list[float]) -> float:
        return cost_at_power(lambda cases: rule(replace(world, cases=int(cases)), args.runs, rng), sizes)

    def show(what: str, ours: float, peer: str, theirs: float, target: float) -> None:
        ratio = theirs / ours
        row(what, f"{ours:,.0f}", f"{peer} {theirs:,.0f}", f"{ratio:.1f}×", f"{target}×", ratio >= target)

    heading("What it takes to catch four of five drops of 0.05")
    if "cases" in args.only:
        ours, theirs = in_full(holdlight, PLAIN, [170, 210, 250]), in_full(bonferroni, PLAIN, [320, 400, 480])
        show("Cases, read in full", ours, "Bonferroni", theirs, 2.5)
    if "tokens" in args.only:
        whole, theirs = in_full(holdlight, HARD, [111, 141, 171]), in_full(bonferroni, HARD, [240, 300, 360])
        # The budget is spent on the very set that Bonferroni needs.
        world = replace(HARD, cases=round(theirs / lengths(HARD).mean()))
        ours = cost_at_power(
            lambda budget: holdlight(replace(world, budget=budget), args.runs, rng), [0.13, 0.16, 0.19]
        )
        what = (
            f"Tokens a read, on {world.cases} cases of which a third are never solved and three times as long"
        )
        show(what, ours, "full reads of a smaller set", whole, 2)
        show("The same", ours, "Bonferroni", theirs, 6)
        small = replace(HARD, cases=round(whole / lengths(HARD).mean()))
        half, full = (holdlight(replace(small, budget=each), 2 * args.runs, rng) for each in (0.5, 1))
        what = f"Caught on that smaller set of {small.cases} cases, at `--budget 0.5`"
        row(what, f"{half[0]:.0%} for {half[1]:,.0f}", f"in full {full[0]:.0%} for {full[1]:,.0f}")


if __name__ == "__main__":
    main()
