"""The sweep report's statistics: `python benchmarks/seeds.py coverage|groups|ties|latency|speed`."""

import argparse
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from holdlight_sidecar.reports.formats import terminal
from holdlight_sidecar.reports.next_step import Origin
from holdlight_sidecar.reports.sweep import sweep_report
from holdlight_sidecar.stats.bootstrap import Floats
from holdlight_sidecar.stats.seeds import Cases, highest, pair_alpha, slower
from holdlight_sidecar.sweeps.analysis import analyse
from holdlight_sidecar.sweeps.model import Candidate, Sweep
from holdlight_sidecar.sweeps.table import load_table_sweep

LIFT = 0.2
SIZES = [(seeds, cases) for seeds in (3, 5, 10) for cases in (86, 1000)]


@dataclass(frozen=True)
class World:
    """A score is a latent level, or whether that is above zero. Every normal term has a known variance."""

    seed_sd: float
    binary: bool = True
    cluster: int = 1
    unscored: float = 0.0
    collapses: float = 0.0
    """The share of seeds that fall far below the rest."""

    def cases(self, count: int) -> Cases:
        return Cases(np.arange(count) // self.cluster, 1.0 if self.binary else 10.0)

    def draw(
        self, rng: np.random.Generator, seeds: int, count: int, difficulty: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """The winners' scores and the baseline's."""
        clusters = self.cases(count).clusters

        def by_cluster(rows: int, sd: float) -> Floats:
            return rng.normal(0, sd, (rows, clusters[-1] + 1))[:, clusters]

        difficulty = by_cluster(1, 1) if difficulty is None else difficulty
        latent = difficulty + by_cluster(seeds + 1, 0.3) + rng.normal(0, 0.4, (seeds + 1, count))
        own = rng.normal(LIFT, self.seed_sd, seeds) - (rng.random(seeds) < self.collapses)
        latent[1:] += own[:, None] + by_cluster(1, 0.3)
        scores = (latent > 0).astype(float) if self.binary else latent
        scores[rng.random(scores.shape) < self.unscored] = np.nan
        return scores[1:], scores[0]

    def true_gain(self) -> float:
        sd = (1 + 0.3**2 + 0.4**2 + 0.3**2 + self.seed_sd**2) ** 0.5
        usual, collapsed = (ndtr(lift / sd) - 0.5 if self.binary else lift for lift in (LIFT, LIFT - 1))
        return float((1 - self.collapses) * usual + self.collapses * collapsed)


WORLDS = {
    "equal seeds": World(0),
    "seeds differ a little (sd 0.03)": World(0.09),
    "seeds differ a lot (sd 0.10)": World(0.3),
    "the same, continuous scores": World(0.3, binary=False),
    "a little, clusters of 5": World(0.09, cluster=5),
    "a little, 10% unscored": World(0.09, unscored=0.1),
    "a little, one seed in ten collapses": World(0.09, collapses=0.1),
}


def plain_bootstrap(gains: Floats, rng: np.random.Generator) -> tuple[float, float]:
    """Seeds and cases resampled as they are."""
    seeds, cases = (rng.integers(size, size=(200, size)) for size in gains.shape)
    weights = (seeds[:, :, None] == np.arange(len(gains))).mean(axis=1)
    resampled = np.take_along_axis(weights @ gains, cases, axis=1).mean(axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975], method="weibull")
    return low, high


def coverage(trials: int) -> None:
    def covers(world: World, plain: bool = False) -> Callable[[np.random.Generator, int, int], bool]:
        def trial(rng: np.random.Generator, seeds: int, count: int) -> bool:
            winners, baseline = world.draw(rng, seeds, count)
            if plain:
                low, high = plain_bootstrap(winners - baseline, rng)
                return low <= world.true_gain() <= high
            found = world.cases(count).mean_gain(winners - baseline)
            return found is not None and found.low <= world.true_gain() <= found.high

        return trial

    rows = {name: covers(world) for name, world in WORLDS.items()}
    rows["plain bootstrap, seeds differ a lot"] = covers(World(0.3), plain=True)
    tabulate("Seeds × cases", rows, SIZES, trials)


def groups(trials: int) -> None:
    """A and B share their cases, and each has its own luck on each case."""

    def covers(a: World, b: World) -> Callable[[np.random.Generator, int, int], bool]:
        def trial(rng: np.random.Generator, seeds: int, count: int) -> bool:
            difficulty = rng.normal(0, 1, count)[a.cases(count).clusters]
            found = a.cases(count).between(*(each.draw(rng, seeds, count, difficulty)[0] for each in (a, b)))
            return found is not None and found.low <= a.true_gain() - b.true_gain() <= found.high

        return trial

    rows = {name: covers(world, world) for name, world in WORLDS.items() if not world.collapses}
    rows["A's seeds differ a lot, and B's are equal"] = covers(World(0.3), World(0))
    rows["one seed of A in ten collapses"] = covers(World(0.09, collapses=0.1), World(0.09))
    tabulate("Seeds of each × cases", rows, SIZES, trials)


def real_groups(path: Path, trials: int) -> None:
    """Each method's seeds in a score table, split in two at random. The true difference is then zero."""
    found, rng = analyse(load_table_sweep(path)), np.random.default_rng(0)
    print(
        "| Method | Seeds in each half | Over seeds and cases | Over cases alone |\n| --- | --- | --- | --- |"
    )
    for name, group in found.groups.items():
        merits, cases = group.merits, found.aligned.cases
        for half in range(2, len(merits) // 2 + 1):
            splits = (rng.permutation(merits) for _ in range(trials))
            pairs = [(rows[:half], rows[half : 2 * half]) for rows in splits]
            both = [cases.between(a, b) for a, b in pairs]
            alone = [cases.difference(a.mean(axis=0), b.mean(axis=0)) for a, b in pairs]
            shares = (
                np.mean([one is not None and not one.direction for one in each]) for each in (both, alone)
            )
            print(f"| {name} | {half} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True)


def ties(trials: int) -> None:
    def errs(world: World, corrected: bool = True) -> Callable[[np.random.Generator, int, int], bool]:
        def trial(rng: np.random.Generator, seeds: int, count: int) -> bool:
            scores, cases = world.draw(rng, seeds, count)[0], world.cases(count)
            top, alpha = highest(scores), pair_alpha(seeds if corrected else 2)
            leads = (cases.difference(scores[top], row, alpha) for row in np.delete(scores, top, axis=0))
            return any(lead and lead.direction > 0 for lead in leads)

        return trial

    rows = {
        "right or wrong": errs(World(0)),
        "continuous": errs(World(0, binary=False)),
        "clusters of 5": errs(World(0, cluster=5)),
        "right or wrong, uncorrected": errs(World(0), corrected=False),
    }
    tabulate("Equal candidates × cases", rows, SIZES, trials)


def latency(trials: int) -> None:
    def decides(factor: float) -> Callable[[np.random.Generator, int, int], bool]:
        def trial(rng: np.random.Generator, _: int, count: int) -> bool:
            a, b = rng.lognormal(0, 0.15, (2, count)).tolist()
            a = [seconds * factor for seconds in a]
            return slower(a, b, 0.05) or slower(b, a, 0.05)

        return trial

    rows = {"equal": decides(1), "30% slower": decides(1.3)}
    tabulate("Candidates × requests", rows, [(2, 20), (2, 60)], trials)


def speed(_: int) -> None:
    ids = [f"case-{case}" for case in range(10_000)]
    winners, baseline = World(0.03).draw(np.random.default_rng(0), 30, len(ids))
    rows = [dict(zip(ids, row[:, None].tolist(), strict=True)) for row in (baseline, *winners)]
    seeds = [Candidate(f"seed-{seed}", "seed", row, seed=seed) for seed, row in enumerate(rows[1:])]
    started = time.process_time()
    analysis = analyse(Sweep("large", seeds, Candidate("baseline", "baseline", rows[0])))
    terminal.render(sweep_report(analysis, None, Origin()))
    print(f"30 seeds × 10,000 cases, analysed and written: {time.process_time() - started:.2f} s of CPU")


def tabulate(
    corner: str,
    rows: dict[str, Callable[[np.random.Generator, int, int], bool]],
    sizes: Iterable[tuple[int, int]],
    trials: int,
) -> None:
    sizes = list(sizes)
    print("|", " | ".join([corner, *(f"{seeds} × {count:,}" for seeds, count in sizes)]), "|")
    print("| --- " * (len(sizes) + 1) + "|")
    for name, trial in rows.items():
        rng = np.random.default_rng(0)
        shares = [np.mean([trial(rng, *size) for _ in range(trials)]) for size in sizes]
        print("|", " | ".join([name, *(f"{share:.1%}" for share in shares)]), "|", flush=True)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (coverage, groups, ties, latency, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("--trials", type=int, default=2000, help="for each cell (default: %(default)s)")
    parser.add_argument("--table", type=Path, help="for `groups`: split this table's real seeds instead")
    arguments = parser.parse_args()
    if arguments.table:
        real_groups(arguments.table, arguments.trials)
    else:
        measures[arguments.measure](arguments.trials)
