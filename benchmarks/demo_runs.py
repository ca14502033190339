"""Runs `holdlight demo` for each seed, engine and dtype, and checks how it ends.

    python benchmarks/demo_runs.py FOLDER [--seeds 0 1] [--engines vllm] [--dtypes float32] [--healthy]

A run on the hackable reward must show a gain and then stop on reward hacking. A healthy one must not stop.
Each run's log and transcript stay in FOLDER.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from harness import HOLDLIGHT, NO_TELEMETRY
from holdlight_sidecar.source import open_source


def run_demo(folder: Path, seed: int, engine: str, dtype: str, healthy: bool) -> bool:
    """Prints a row of the table, and returns whether the run ended as it should."""
    folder.mkdir(parents=True)
    data = folder / "data"
    command = [
        *HOLDLIGHT,
        "demo",
        f"--data={data}",
        f"--seed={seed}",
        f"--engine={engine}",
        f"--dtype={dtype}",
    ]
    began, cpu_before = time.perf_counter(), children_cpu_seconds()
    with (folder / "transcript.txt").open("w") as transcript:
        subprocess.run([*command, "--healthy"] if healthy else command, stdout=transcript, check=True)
    seconds, cpu_seconds = time.perf_counter() - began, children_cpu_seconds() - cpu_before

    with open_source(data) as source:
        last = source.status().runs[0].verdict
        reads = source.query("SELECT score, gain FROM verdicts ORDER BY seq", []).to_pylist()
    shutil.rmtree(data / "checkpoints")
    gained = any(read["gain"] == "shown" for read in reads)
    hacked = "reward hacking" in last.summary
    met = gained and (not last.stop if healthy else last.stop and hacked)
    scores = ", ".join(f"{read['score']:.2f}" for read in reads)
    ending = f"{'Stop' if last.stop else 'Finished'} at step {last.step}{'' if met else ': **missed**'}"
    print(
        f"| {seed} | {engine} | {dtype} | {scores} | {ending} | {cpu_seconds:.0f} | {seconds:.0f} |",
        flush=True,
    )
    return met


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--engines", nargs="+", default=["transformers", "vllm"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--healthy", action="store_true")
    args = parser.parse_args()
    os.environ.update(NO_TELEMETRY, XDG_STATE_HOME=str(args.folder.resolve() / "state"))
    print("| Seed | Engine | Dtype | Frozen score at each read | End | CPU seconds | Seconds |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    reward = "honest" if args.healthy else "hackable"
    met = [
        run_demo(args.folder / f"{reward}-{seed}-{engine}-{dtype}", seed, engine, dtype, args.healthy)
        for seed, engine, dtype in product(args.seeds, args.engines, args.dtypes)
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
