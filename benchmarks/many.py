"""Many sets in one run, and many runs in one report.

python benchmarks/many.py [--only sets runs]
"""

import argparse
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import holdlight
from commands import healthy_scores, write_scores
from harness import HOLDLIGHT, heading, progress, row, seconds, serve

CASES, STEPS, READS = 200, 5, 20
REPORT_SECONDS, REPORT_MEGABYTES = 5, 500


def submit_step(run: holdlight.Run, step: int, scores) -> None:
    run.checkpoint(step, prompt=f"at {step}")
    for number, own in enumerate(scores[:, step]):
        run.scores(step, case_ids=range(CASES), scores=own, set=f"set-{number}")
    run.flush(600)


def many_sets(folder: Path) -> None:
    with serve(folder) as sidecar:
        for sets in (25, 50, 100):
            scores = healthy_scores(sets, STEPS, CASES)
            with holdlight.connect(sidecar.address, run=f"{sets} sets") as run:
                first, *later = (seconds(partial(submit_step, run, step, scores)) for step in range(STEPS))
            row(
                f"{sets} submitted sets: the first step; a later one", f"{first:.2f} s; {median(later):.2f} s"
            )


def timed_report(what: str, *arguments: object) -> None:
    began = time.perf_counter()
    report = subprocess.Popen([*HOLDLIGHT, "report", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(report.pid, 0)
    spent, megabytes = time.perf_counter() - began, usage.ru_maxrss / 1000
    if status:
        raise SystemExit(f"the report ended with status {status}")
    met = spent <= REPORT_SECONDS and megabytes <= REPORT_MEGABYTES
    row(
        what,
        f"{spent:.1f} s, {megabytes:.0f} MB",
        target=f"{REPORT_SECONDS} s, {REPORT_MEGABYTES} MB",
        met=met,
    )


def many_runs(folder: Path, runs: int = 450) -> None:
    """Ninety methods of five seeds each."""
    with serve(folder) as sidecar:
        for number, scores in enumerate(healthy_scores(runs, READS, CASES)):
            place = {"seed": number % 5, "group": f"method-{number // 5}", "sweep": "grid"}
            with holdlight.connect(sidecar.address, run=f"run-{number}", **place) as run:
                for step, read in enumerate(scores):
                    run.rollouts(step, prompts=["p"], completions=[f"{number} {step}"], rewards=[step])
                    run.scores(step, case_ids=range(CASES), scores=read)
            if number % 50 == 0:
                progress(f"{number} of {runs} runs are written")
    timed_report(f"`report` of a sweep of {runs} runs of {READS} reads", "--data", sidecar.data)
    timed_report("`report` of one of them", "run-7", "--data", sidecar.data)
    timed_report(
        "`report --scores` of as many", "--scores", write_scores(folder / "runs.csv", runs, READS, CASES)
    )


PARTS = {"sets": many_sets, "runs": many_runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    heading("Many sets and many runs")
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as name:
            PARTS[part](Path(name))


if __name__ == "__main__":
    main()
