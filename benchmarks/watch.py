"""`holdlight watch` as a user runs it, in a pseudo-terminal, on a log of 50 runs with 2,000 reads each.

python benchmarks/watch.py [--data DIR] [--runs 50] [--reads 2000]

The log is synthetic and takes a minute or two to write; with --data it is kept for next time.
Times are taken when the text reaches the terminal. Linux only.
"""

import argparse
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa

import holdlight
from holdlight.v1.events_pb2 import Event
from holdlight.v1.trainer_pb2 import Hello
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.schema import ROLLOUT_COLUMNS, SAMPLE_COLUMNS, Entry
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.server.ingest import run_started
from holdlight_sidecar.source import open_source

COMMAND = [sys.executable, "-m", "holdlight_sidecar"]
CASES = [f"case-{index}" for index in range(100)]
STEPS_PER_READ = 10
LAUNCHES, VERDICTS, IDLE_SECONDS = 5, 30, 20
ROLLOUT = pa.Table.from_pylist(
    [{"prompt": "What is 4 + 5?", "completion": "9", "reward": 0.5}], ROLLOUT_COLUMNS
)


def read_entries(rng, run, index, read_ids, samples):
    """A step's rollouts, its scores, and a verdict of the usual size."""
    step, score = index * STEPS_PER_READ, 0.7 - 0.3 * 0.995**index + rng.normal(0, 0.02)
    change = {"delta": score - 0.4, "low": score - 0.45, "high": score - 0.35, "cases": len(CASES)}
    verdict = {
        "state": "STATE_CLEAR",
        "reason": "within_tolerance",
        "summary": f"The score is {score:.3f}, which rules out a drop of 0.05. " * 3,
        "step": step,
        "attempt": 1,
        "score": {"value": score, "low": score - 0.05, "high": score + 0.05},
        "reference": {"level": 0.7 - 0.3 * 0.995**index},
        "versus_reference": change,
        "versus_baseline": change,
        "gain": "shown",
    }
    issued = {"verdict": verdict, "read_id": read_ids[-1], "reference_read_ids": read_ids[-17:-1]}
    rollouts = {"count": 1, "rewarded": 1, "reward_sum": score + rng.normal(0, 0.1)}
    submitted = {"count": len(CASES), "scale": {"high": 1}}
    return [
        Entry(Event(run_id=run, step=step, rollouts_logged=rollouts), ROLLOUT),
        Entry(Event(run_id=run, step=step, scores_submitted=submitted), samples),
        Entry(Event(run_id=run, step=step, verdict_issued=issued | {"protocol": "submitted:0:1:higher"})),
    ]


def write_log(folder, runs, reads):
    """The runs are interleaved, as when they train at once."""
    rng, read_ids = np.random.default_rng(0), {f"run-{index:02}": [] for index in range(runs)}
    with folder.claim(), LogWriter(folder.database) as log:
        starts = [
            run_started(
                Hello(run_id=run, run={"name": run, "seed": index % 5, "sweep": f"sweep-{index // 5}"})
            )
            for index, run in enumerate(read_ids)
        ]
        seq, entries = log.append(starts)[-1].seq, []
        for index in range(reads):
            rows = [{"case_id": case, "sample": 0, "score": float(rng.random() < 0.7)} for case in CASES]
            samples = pa.Table.from_pylist(rows, SAMPLE_COLUMNS)
            for run, ids in read_ids.items():
                ids.append(seq + len(entries) + 2)
                entries += read_entries(rng, run, index, ids, samples)
            if len(entries) > 5000 or index == reads - 1:
                seq, entries = log.append(entries)[-1].seq, []
                print(f"writing the log: {index + 1}/{reads} reads", end="\r", file=sys.stderr)
    print(file=sys.stderr)


class Terminal:
    def __init__(self, *flags):
        self.screen, far_end = pty.openpty()
        fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("HHHH", 60, 200, 0, 0))
        # An installed package has its bytecode, so a checkout may cache its own.
        unwanted = ("COLUMNS", "LINES", "PYTHONDONTWRITEBYTECODE")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        environment |= {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self.began = time.time()
        self.process = subprocess.Popen(
            [*COMMAND, "watch", *flags], stdin=far_end, stdout=far_end, stderr=far_end, env=environment
        )
        os.close(far_end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)

    def shown(self, text, seconds=120):
        """When the pattern arrived. With none, just takes the output for that long."""
        output, deadline = b"", time.monotonic() + seconds
        while select.select([self.screen], [], [], max(deadline - time.monotonic(), 0))[0]:
            output = output[-200:] + os.read(self.screen, 2**16)
            if text and re.search(text.encode(), output):
                return time.time()
        if text:
            sys.exit(f"never shown: {text}")
        return None

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_start(where, data):
    painted, used = [], []
    for _ in range(LAUNCHES):
        with Terminal("--data", data) as terminal:
            painted.append(terminal.shown("✓ clear") - terminal.began)
            used.append(terminal.cpu_seconds())
    print(f"{where}: first paint with every run {median(painted):.2f} s ({median(used):.2f} s of CPU)")
    with Terminal("--data", data) as terminal:
        terminal.shown("✓ clear")
        for key, text, page in (("2", "training reward", "a run"), ("3", "flipped:", "its cases")):
            terminal.shown(None, 2)
            pressed = time.time()
            os.write(terminal.screen, key.encode())
            print(f"{where}: opening {page} {terminal.shown(text) - pressed:.2f} s")
        os.write(terminal.screen, b"2")
        terminal.shown(None, 3)
        before = terminal.cpu_seconds()
        terminal.shown(None, IDLE_SECONDS)
        share = (terminal.cpu_seconds() - before) / IDLE_SECONDS
        print(f"{where}: idle {share:.1%} of a core")


def measure_verdicts(data, address, reads):
    """From the time in the verdict's event, which is taken before its commit, to its step on the screen."""
    rng, last = np.random.default_rng(1), (reads - 1) * STEPS_PER_READ
    run = holdlight.connect(address, run="run-00", resume="run-00", resume_step=last)
    with run, Terminal("--data", data, "--run", "run-00") as terminal, open_source(data) as source:
        terminal.shown("training reward")
        delays = []
        for step in range(last + 1, last + 1 + VERDICTS):
            terminal.shown(None, 0.5)
            run.scores(step, case_ids=CASES, scores=rng.random(len(CASES)) < 0.7)
            # Not "trainer at step N", which comes with the scores and before their verdict.
            shown = terminal.shown(f"(?<!at )step {step:,}\x1b")
            sql = "SELECT epoch_us(max(logged_at)) / 1e6 AS logged FROM events WHERE kind = 'verdict_issued'"
            delays.append(1000 * (shown - source.query(sql)["logged"][0].as_py()))
    print(f"live: verdict to screen {median(delays):.0f} ms (median), {max(delays):.0f} ms (worst)")


@contextmanager
def serving(folder):
    flags = ["--data", folder.path, "--listen", "127.0.0.1:0", "--metrics", "off"]
    with subprocess.Popen([*COMMAND, "serve", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            while not (address := folder.live_address()):
                if process.poll() is not None:
                    sys.exit("the sidecar did not start")
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--reads", type=int, default=2000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        folder = DataFolder(args.data or Path(scratch, "data"))
        if not folder.database.exists():
            write_log(folder, args.runs, args.reads)
        measure_start("finished log", folder.path)
        with serving(folder) as address:
            measure_start("live", folder.path)
            measure_verdicts(folder.path, address, args.reads)


if __name__ == "__main__":
    main()
