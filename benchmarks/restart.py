"""Restart, `status`, `log verify` and `log export` on long logs, and the time to import the client.

The logs are written through the client and a real sidecar: ten runs with 1.4 kB a rollout, and 500 scores
every 10,000 rollouts. Ten million rollouts take 5 GB and some minutes, so `--keep FOLDER` reuses them.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np

import holdlight
import rollout_text
from harness import HOLDLIGHT, command_seconds, heading, progress, row, serve

RUNS, CASES = 10, 500
ROLLOUTS_A_READ = 10_000
# Far more than DuckDB compresses together, so going round them saves no disk.
DISTINCT_ROLLOUTS = 50_000


def peak_megabytes(pid: int) -> float:
    [line] = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in line]
    return int(line.split()[1]) * 1024 / 1e6


def build(folder: Path, rollouts: int, batch: int) -> Path:
    if (folder / "whole").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    steps = cycle(list(rollout_text.steps(min(rollouts, DISTINCT_ROLLOUTS) // batch, batch)))
    chance = np.random.default_rng(0)
    with serve(folder) as sidecar:
        began = time.perf_counter()
        for seed in range(RUNS):
            progress(f"writing {rollouts:,} rollouts: run {seed + 1} of {RUNS}")
            with holdlight.connect(sidecar.address, run=f"seed-{seed}", seed=seed) as run:
                for step in range(-(-rollouts // RUNS // batch)):
                    run.rollouts(step, **next(steps))
                    if step % (ROLLOUTS_A_READ // batch) == 0:
                        run.scores(step, case_ids=range(CASES), scores=chance.random(CASES) < 0.6)
                    # No faster than the sidecar, or the client's spool would fill.
                    if step % (20 * ROLLOUTS_A_READ // batch) == 0:
                        run.flush(600)
                if not run.flush(600):
                    raise SystemExit("the sidecar did not take every rollout")
        rate, peak = rollouts / (time.perf_counter() - began), peak_megabytes(sidecar.process.pid)
    (folder / "whole").write_text(f"{rate:,.0f} a second; {peak:.0f} MB\n{peak}")
    return folder


def restart(folder: Path, rollouts: int) -> None:
    status = [*HOLDLIGHT, "status", "--json", "--data", folder / "data"]
    written, peak = (folder / "whole").read_text().splitlines()
    row(f"Writing {rollouts:,} rollouts; peak memory", written, target="500 MB", met=float(peak) < 500)
    times, peaks = [], []
    for _ in range(3):
        began = time.perf_counter()
        with serve(folder) as sidecar:
            subprocess.run(status, check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - began)
            peaks.append(peak_megabytes(sidecar.process.pid))
    row("Restart, then `status`", f"{median(times):.2f} s", target="3 s", met=median(times) < 3)
    row("The restarted sidecar's memory", f"{max(peaks):.0f} MB", target="500 MB", met=max(peaks) < 500)
    took = command_seconds(status)
    row("`status` with no sidecar", f"{took:.2f} s", target="3 s", met=took < 3)


def inspect(folder: Path, rollouts: int, scratch: Path) -> None:
    exports = {
        f"`log export` as {kind}": ["export", "rollouts", "--output", scratch / f"rollouts.{kind}"]
        for kind in ("parquet", "jsonl")
    }
    for name, arguments in ({"`log verify`": ["verify"]} | exports).items():
        progress(f"{name}, {rollouts:,} rollouts")
        took = command_seconds([*HOLDLIGHT, "log", *arguments, "--data", folder / "data"], repeats=1)
        row(f"{name}, {rollouts:,} rollouts", f"{took:.1f} s, {rollouts / took:,.0f} a second")
    for exported in scratch.glob("rollouts.*"):
        exported.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000_000, help="in the log that is restarted")
    parser.add_argument("--batch", type=int, default=512, help="rollouts a step, a multiple of 8")
    parser.add_argument("--inspect", type=int, nargs="*", default=[50_000, 500_000], help="sizes to verify")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the logs for the next run")
    args = parser.parse_args()
    heading(f"Long logs, {args.batch} rollouts a step")
    compileall.compile_dir(Path(holdlight.__file__).parent, quiet=1)  # as pip does
    took = command_seconds([sys.executable, "-c", "import holdlight"], repeats=9)
    row("`python -c 'import holdlight'`", f"{took:.3f} s", target="0.15 s", met=took < 0.15)
    with tempfile.TemporaryDirectory() as scratch:

        def log_of(rollouts: int) -> Path:
            logs = Path(os.path.abspath(args.keep or scratch))
            return build(logs / f"{rollouts}-by-{args.batch}", rollouts, args.batch)

        restart(log_of(args.rollouts), args.rollouts)
        for rollouts in args.inspect:
            inspect(log_of(rollouts), rollouts, Path(scratch))


if __name__ == "__main__":
    main()
