"""A log of long rollouts: the sidecar's memory as it grows, and what verify, export and archive take."""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

import holdlight
import rollout_text
from harness import HOLDLIGHT, heading, progress, row, serve

STEP_BYTES = 2**25
PARTS = 5


# A process starts with its parent's peak memory, so a small one goes in between.
MEASURING = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured(*arguments: object) -> str:
    began = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURING, *HOLDLIGHT, "log", *map(str, arguments)])
    return f"{time.perf_counter() - began:.1f} s, {int(peak) * 1024 / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=10, help="of text")
    parser.add_argument("--kb", type=int, default=45, help="a rollout")
    args = parser.parse_args()
    batch = STEP_BYTES // (args.kb * 1000) // rollout_text.GROUP * rollout_text.GROUP
    count = round(args.gb * 1e9 / PARTS / (batch * args.kb * 1000))
    steps = enumerate(cycle(list(rollout_text.steps(2, batch, size=args.kb * 1000))))
    heading(f"{args.gb:g} GB of rollouts of {args.kb} kB")
    with tempfile.TemporaryDirectory() as name, serve(scratch := Path(name)) as sidecar:
        memory, log = [], sidecar.data / "log.duckdb"
        with holdlight.connect(sidecar.address, run="long") as run:
            for part in range(PARTS):
                progress(f"writing part {part + 1} of {PARTS}")
                taken = []
                for step, columns in islice(steps, count):
                    run.rollouts(step, **columns)
                    if not run.flush(600):
                        raise SystemExit("the sidecar did not take every rollout")
                    taken.append(psutil.Process(sidecar.process.pid).memory_info().rss)
                memory.append(f"{sum(taken) / len(taken) / 1e6:.0f}")
        row("The sidecar's mean memory in each fifth", f"{', '.join(memory)} MB")
        sidecar.process.terminate()
        sidecar.process.wait()
        data, before = ["--data", sidecar.data], log.stat().st_size
        row("`log verify`", measured("verify", *data))
        row("`log export` as Parquet", measured("export", "rollouts", "-o", scratch / "out.parquet", *data))
        (scratch / "out.parquet").unlink()
        row("`log archive`", measured("archive", "--to", scratch / "cold", "--keep-hours", 0, *data))
        row("The log before and after", f"{before / 1e6:,.0f} MB, {log.stat().st_size / 1e6:,.1f} MB")
        row("`log verify`, with the text archived", measured("verify", *data))


if __name__ == "__main__":
    main()
