"""`compare` beside scipy.stats.bootstrap, and the coverage of its interval.

python benchmarks/compare.py speed [--cases 86 1000 10000 100000]
python benchmarks/compare.py coverage [--trials 4000]
"""

import argparse
import sys
import time
import tracemalloc
from functools import partial

import numpy as np
from scipy import special, stats

from harness import heading, row
from holdlight_sidecar.stats.bootstrap import seeded_tail
from holdlight_sidecar.stats.compare import RESAMPLES, compare
from holdlight_sidecar.stats.interval import Design

CONFIDENCE = 0.95
TARGET = 0.93
TAIL = seeded_tail(CONFIDENCE, RESAMPLES, seed=0)


def sampled(rng, cases, samples=1, gain=0.3):
    ease = rng.normal(0, 2.5, cases)
    return [rng.binomial(samples, special.expit(ease + skill)) / samples for skill in (gain, 0)]


def judged(rng, cases):
    ease = rng.normal(0, 1, cases)
    return [special.expit(ease + skill + rng.normal(0, 0.7, cases)) for skill in (0.2, 0)]


def skewed(rng, cases):
    return [rng.beta(0.5, 4, cases), np.zeros(cases)]


def rare_partial(rng, cases):
    return [(rng.random(cases) < 0.05) * rng.random(cases), (rng.random(cases) < 0.01) * rng.random(cases)]


def unclustered(scores):
    def draw(rng, cases):
        a, b = scores(rng, cases)
        return a - b, np.arange(cases)

    return draw


def clustered(rng, units, uneven=False):
    sizes = rng.geometric(1 / 5, units) if uneven else np.full(units, 5)
    clusters = np.repeat(np.arange(units), sizes)
    a, b = sampled(rng, len(clusters), gain=rng.normal(0.3, 1.5, units)[clusters])
    return a - b, clusters


def fastest(work, seconds=1.0):
    """The least CPU time of as many calls as fit in `seconds`, and the result."""
    times = []
    while sum(times) < seconds:
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def speed(sizes):
    heading("`compare`, 20,000 resamples")
    kinds = {
        "right or wrong": sampled,
        "mean of 8 samples": partial(sampled, samples=8),
        "continuous": judged,
    }
    for name, scores in kinds.items():
        for cases in sizes:
            a, b = scores(np.random.default_rng(cases), cases)
            ours, result = fastest(partial(compare, a, b))
            # scipy at its best: one array of differences, in batches that stay in the cache.
            settings = {"n_resamples": RESAMPLES, "method": "percentile", "batch": max(1, 250_000 // cases)}
            theirs, peer = fastest(partial(stats.bootstrap, (a - b,), np.mean, rng=0, **settings))
            tracemalloc.start()
            compare(a, b)
            peak = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            low, high = peer.confidence_interval
            gap = max(abs(result.ci_low - low), abs(result.ci_high - high)) / (high - low)
            target = 20 if cases >= 1000 and scores is not judged else 1
            row(
                f"{name}, {cases:,} cases",
                f"{ours * 1e3:.1f} ms, {peak:.0f} MB",
                f"scipy {theirs * 1e3:,.0f} ms; ends within {gap:.0%} of the width",
                f"{theirs / ours:.0f}× faster",
                f"{target}×, 300 MB",
                theirs / ours >= target and peak < 300,
            )


def exact_coverage(cases):
    """The lowest coverage over chances of a gain and a loss, summed over every outcome that is not remote."""
    design = Design(np.arange(cases), 1.0, CONFIDENCE, TAIL)
    most = min(cases, 110)
    outcomes = np.array([(g, k - g, cases - k) for k in range(most + 1) for g in range(k + 1)])
    intervals = [design.interval(np.repeat([1.0, -1.0, 0.0], counts)) for counts in outcomes]
    low, high = np.array([(one.low, one.high) for one in intervals]).T
    worst = 1.0
    for differing in np.linspace(0.002, 0.998 if most == cases else 0.6 * most / cases, 100):
        for gains in np.linspace(0.5, 1, 11) * differing:
            losses = max(differing - gains, 0)
            chance = stats.multinomial.pmf(outcomes, cases, [gains, losses, 1 - differing])
            worst = min(worst, chance[(low <= gains - losses) & (gains - losses <= high)].sum())
    return worst


def simulated_coverage(draw, units, trials):
    rng = np.random.default_rng(units)
    truth = draw(rng, 2_000_000)[0].mean()
    covered = 0
    for _ in range(trials):
        differences, clusters = draw(rng, units)
        interval = Design(clusters, 1.0, CONFIDENCE, TAIL).interval(differences)
        covered += interval.low <= truth <= interval.high
    return covered / trials


def coverage(trials):
    sizes = [20, 30, 50, 86, 200, 1000]
    draws = {
        "mean of 4 samples": unclustered(partial(sampled, samples=4)),
        "continuous": unclustered(judged),
        "continuous, skewed": unclustered(skewed),
        "rare partial credit": unclustered(rare_partial),
        "clusters of 5": clustered,
        "uneven clusters": partial(clustered, uneven=True),
    }
    rows = {"right or wrong, worst of 1,100 settings (exact)": exact_coverage}
    rows |= {name: partial(simulated_coverage, draw, trials=trials) for name, draw in draws.items()}
    print("| Cases or clusters |", " | ".join(f"{size:,}" for size in sizes), "|")
    print("| --- " * (len(sizes) + 1) + "|")
    lowest = 1.0
    for name, measure in rows.items():
        shares = [measure(size) for size in sizes]
        lowest = min(lowest, *shares)
        print(f"| {name} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True)
    return lowest >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["speed", "coverage"], default="speed")
    parser.add_argument("--cases", type=int, nargs="+", default=[86, 1000, 10_000, 100_000])
    parser.add_argument("--trials", type=int, default=4000)
    args = parser.parse_args()
    if args.what == "speed":
        speed(args.cases)
    else:
        sys.exit(not coverage(args.trials))
