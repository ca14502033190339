"""What logging rollouts costs the trainer, how fast they become durable, and the disk that they take.

Each logger runs in a process of its own, on the same steps. Holdlight's sidecar has every default on. It
checks each prompt against GSM8K's test set, for which it needs a model: a tiny random one where the engine
is idle, and `--model` where it is reading.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import rollout_text
from harness import GSM8K, NO_TELEMETRY, PEERS_PYTHON, ROOT, heading, progress, row, serve
from holdlight_sidecar.source import open_source

PEERS = ("trackio", "mlflow", "wandb")
PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    chat: bool = False
    sweep: bool = False


USUAL = Workload("512 a step", 512)
WORKLOADS = [
    USUAL,
    Workload("512, chat prompts, in a sweep", 512, chat=True, sweep=True),
    Workload("32 a step", 32),
    Workload("4,096 a step", 4096),
]


@dataclass
class Bench:
    scratch: Path
    rollouts: int

    def measure(self, logger: str, work: Workload, rollouts: int, pause: float, address: str = "") -> dict:
        progress(f"{logger}, {work.name}")
        count = max(rollouts // work.batch, 3)
        steps = self.scratch / f"{count}-{work.batch}-{work.chat}.pickle"
        if not steps.exists():
            steps.write_bytes(pickle.dumps(list(rollout_text.steps(count, work.batch, chat=work.chat))))
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            python = PEERS_PYTHON if logger in PEERS else sys.executable
            command = [python, Path(__file__).with_name("loggers.py"), logger, steps, folder, str(pause)]
            command += [address, *["sweep"] * work.sweep] if address else []
            environment = os.environ | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}
            done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
            if done.returncode:
                raise SystemExit(f"{logger} failed: {done.stderr[-2000:]}")
            measured = json.loads(next(line for line in done.stdout.splitlines() if '"calls"' in line))
            return measured | {"rollouts": count * work.batch, "bytes": size_of(Path(folder))}

    @contextmanager
    def idle_sidecar(self, name: str):
        tiny = self.scratch / "tiny"
        if not tiny.exists():
            script = (
                "import sys, tiny_model; tiny_model.save_tiny_model(sys.argv[1], max_position_embeddings=64)"
            )
            subprocess.run(
                [sys.executable, "-c", script, tiny], cwd=ROOT / "tests", check=True, capture_output=True
            )
        flags = ["--model", tiny, "--frozen", GSM8K, "--engine", "transformers", "--max-tokens", 1]
        with serve(self.scratch / name, *flags) as sidecar:
            while not logged(sidecar, "read_finished"):
                time.sleep(0.2)
            yield sidecar


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())


def logged(sidecar, kind: str) -> int:
    with open_source(sidecar.data) as source:
        return source.query("SELECT seq FROM events WHERE kind = ?", [kind]).num_rows


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"


def compare(
    what: str, ours: float, theirs: dict[str, float], show, target: tuple[str, float] | None, *, more=False
):
    """A row whose ratio is to the first peer, and above 1 where Holdlight is better."""
    first = next(iter(theirs.values()))
    ratio = ours / first if more else first / ours
    peers = "; ".join(f"{name} {show(value)}" for name, value in theirs.items())
    wanted, least = target or ("", 0)
    row(what, show(ours), peers, f"{ratio:.3g}×", wanted, met=ratio >= least)


def acknowledgement(what: str, measured: dict) -> None:
    middle, p99 = np.percentile(measured["acknowledgements"], [50, 99])
    row(f"{what}: median / p99", f"{ms(middle)} / {ms(p99)}", target="p99 150 ms", met=p99 < 0.15)


def trainer(bench: Bench, address: str) -> None:
    heading(f"The trainer's process, per step, with {ms(PAUSE_SECONDS)} between steps")
    for work in WORKLOADS:
        rollouts = min(bench.rollouts, 200 * work.batch)
        ours = bench.measure("holdlight", work, rollouts, PAUSE_SECONDS, address)
        theirs = {"JSONL": bench.measure("jsonl", work, rollouts, PAUSE_SECONDS)}
        for peer in ("trackio", "wandb") if work is USUAL else ():
            theirs[peer] = bench.measure(peer, work, 20 * work.batch, PAUSE_SECONDS)
        targeted = work.batch == USUAL.batch
        calls = {name: median(each["calls"]) for name, each in theirs.items()}
        compare(
            f"Its thread, {work.name}", median(ours["calls"]), calls, ms, ("20×", 20) if targeted else None
        )
        cpu = {name: each["cpu"] for name, each in theirs.items()}
        compare(f"All its CPU, {work.name}", ours["cpu"], cpu, ms, ("2×", 2) if targeted else None)
        acknowledgement(f"Call to acknowledgement, {work.name}", ours)


def ingest(bench: Bench, address: str) -> tuple[int, int]:
    """Returns the rollouts that Holdlight took, and their bytes as JSONL."""
    heading("Rollouts a second, flat out, until all are stored; only Holdlight syncs each commit to disk")
    sent, jsonl_bytes = 0, 0
    for work in WORKLOADS:
        ours = bench.measure("holdlight", work, bench.rollouts, 0, address)
        theirs = {"trackio": bench.measure("trackio", work, bench.rollouts, 0)}
        if work is USUAL:
            theirs["mlflow"] = bench.measure("mlflow", work, bench.rollouts // 4, 0)
        rates = {name: each["rollouts"] / each["seconds"] for name, each in theirs.items()}
        rate = ours["rollouts"] / ours["seconds"]
        target = 2 if work.batch < USUAL.batch else 3
        compare(work.name, rate, rates, "{:,.0f}".format, (f"{target}×", target), more=True)
        sent += ours["rollouts"]
        jsonl_bytes += bench.measure("jsonl", work, bench.rollouts, 0)["bytes"]
    return sent, jsonl_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=102_400, help="in each trial")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the read")
    parser.add_argument("--engine", default="auto", help="for the read")
    parts = ["trainer", "ingest", "read"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), args.rollouts)
        if "trainer" in args.only:
            with bench.idle_sidecar("paced") as sidecar:
                trainer(bench, sidecar.address)
        if "ingest" in args.only:
            with bench.idle_sidecar("flat-out") as sidecar:
                sent, jsonl_bytes = ingest(bench, sidecar.address)
            heading("Disk")
            ours, theirs = size_of(sidecar.data) / sent, {"JSONL": jsonl_bytes / sent}
            compare("Bytes a rollout, over those trials", ours, theirs, "{:,.0f}".format, ("3×", 3))
        if "read" in args.only:
            heading(f"While the engine reads {args.model} on the same cores")
            flags = ["--model", args.model, "--frozen", GSM8K, "--engine", args.engine]
            with serve(bench.scratch / "reading", *flags) as sidecar:
                sidecar.wait_to_say("read started")
                rollouts = min(args.rollouts, 200 * USUAL.batch)
                measured = bench.measure("holdlight", USUAL, rollouts, PAUSE_SECONDS, sidecar.address)
                if logged(sidecar, "read_finished"):
                    raise SystemExit("the read ended before the trial did; choose a larger --model")
            acknowledgement(f"Call to acknowledgement, {USUAL.name}", measured)


if __name__ == "__main__":
    main()
