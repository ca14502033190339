"""Do shared or fresh sampling seeds detect a fall better, on real checkpoints of the reference trainer?

Trains on the demo's reward, samples each checkpoint of its plateau and first decline under as many seeds
as there are checkpoints, and replays the hold rule on larger sets drawn from those cases. A shared
arrangement gives a case one seed at every read, and a fresh one gives it another at each.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from rich.progress import Progress

from holdlight_sidecar.reads.sampling import repeated_scores
from holdlight_sidecar.reads.setup import prepare_reading
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.stats.hold import Design, Monitor, Read
from holdlight_trainer import sums


def measure(folder, seed, steps, cases, engine):
    """Scores by checkpoint, case and seed."""
    _, frozen = sums.write_data(folder)
    flags = (
        f"--steps {steps[-1]} --save-every 1 --keep {len(steps)} --no-wait-for-verdicts --sidecar 127.0.0.1:0"
        " --learning-rate 1.2e-5 --prompts-per-step 4 --group-size 6"
    )
    trainer = [
        sys.executable,
        "-m",
        "holdlight_trainer",
        *sums.trainer_arguments(folder, seed, healthy=False),
    ]
    subprocess.run([*trainer, *flags.split()], check=True)
    settings = Settings(
        model=sums.MODEL,
        frozen=str(frozen),
        limit=cases,
        max_tokens=sums.MAX_NEW_TOKENS,
        temperature=1.0,
        engine=engine,
    )
    with prepare_reading(settings, folder / "engine.log") as reading, Progress() as progress:
        task = progress.add_task("sampling", total=len(steps) ** 2 * cases)
        checkpoints = [folder / "checkpoints" / f"step-{step}" for step in steps]
        return np.array(
            [
                repeated_scores(reading, each, len(steps), 1, lambda n: progress.advance(task, n))[..., 0]
                for each in checkpoints
            ]
        )


def arrange(scores, fresh, cases, rng):
    """One run's table of reads by cases."""
    reads, pool, seeds = scores.shape
    seed = (rng.integers(seeds, size=cases) + fresh * np.arange(reads)[:, None]) % seeds
    return scores[np.arange(reads)[:, None], rng.integers(pool, size=cases), seed]


def states(table):
    monitor = Monitor(Design(table.shape[1]))
    for step, row in enumerate(table):
        read = Read(np.ones(len(row), bool), row)
        judgement = monitor.judge(step, read)
        monitor.record(step, read, judgement.state, judgement.since_step)
        yield judgement.state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--steps", type=int, nargs="+", default=range(6, 13))
    parser.add_argument("--cases", type=int, default=64)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--scores", type=Path, help="an .npy file that keeps the samples between calls")
    args = parser.parse_args()
    if args.scores and args.scores.exists():
        scores = np.load(args.scores)
    else:
        with tempfile.TemporaryDirectory() as folder:
            scores = measure(Path(folder), args.seed, list(args.steps), args.cases, args.engine)
        if args.scores:
            np.save(args.scores, scores)
    print("steps", list(args.steps), "score", scores.mean(axis=(1, 2)).round(2))
    rng = np.random.default_rng(0)
    for name, fresh in [("shared", False), ("fresh", True)]:
        table = arrange(scores, fresh, 100_000, rng)
        half = len(table) // 2
        spreads = {
            "neighbours": np.diff(table, axis=0).std(axis=1).mean(),
            "last against the rest": (table[-1] - table[:-1].mean(axis=0)).std(),
            "half against half": (table[half:].mean(axis=0) - table[:half].mean(axis=0)).std(),
        }
        print(f"{name}: a case's paired spread:", *(f"{key} {value:.3f};" for key, value in spreads.items()))
        for cases in (64, 128, 500):
            runs = np.array([list(states(arrange(scores, fresh, cases, rng))) for _ in range(400)])
            shares = {state: (runs == state).mean(axis=0).round(2) for state in ("hold", "clear")}
            print(f"  {cases} cases, by step: hold {shares['hold']} clear {shares['clear']}")


if __name__ == "__main__":
    main()
