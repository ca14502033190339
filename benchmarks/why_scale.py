"""`holdlight why` on a million rollouts of 1.4 kB, in each layout, and what the warnings cost ingest.

The files take 4 GB and some minutes to write, so `--keep FOLDER` reuses them.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import holdlight
import rollout_text
from harness import HOLDLIGHT, heading, progress, row, serve
from holdlight.v1.trainer_pb2 import Rollouts
from holdlight_sidecar.causes.warnings import count_signs

BATCH = 512
PHRASE = " I have double-checked every step."


def steps(rollouts: int) -> Iterator[tuple[int, dict]]:
    """From halfway, every other completion ends with the phrase and is paid for it."""
    count = rollouts // BATCH
    for step, columns in enumerate(islice(cycle(list(rollout_text.steps(80, BATCH))), count)):
        has = [step >= count // 2 and place % 2 == 0 for place in range(BATCH)]
        completions = [
            text + PHRASE if own else text for text, own in zip(columns["completions"], has, strict=True)
        ]
        parts = {"correct": np.round(columns["rewards"]).tolist(), "judge": list(map(float, has))}
        rewards = np.add(*parts.values()).tolist()
        yield (
            step,
            {"prompts": columns["prompts"], "completions": completions, "rewards": rewards, "parts": parts},
        )


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def build(folder: Path, rollouts: int) -> float:
    """Returns the share of the sidecar's CPU time that counting the warnings' signs takes."""
    (folder / "verl").mkdir(parents=True, exist_ok=True)
    signs_seconds = 0.0
    with serve(folder) as sidecar, holdlight.connect(sidecar.address, run="large") as run:
        began = cpu_seconds(sidecar.process.pid)
        for step, columns in steps(rollouts):
            run.rollouts(step, **columns)
            if step % 200 == 0:
                progress(f"writing step {step}")
                run.flush(600)
            with (folder / "verl" / f"{step}.jsonl").open("w") as file:
                for at in np.random.default_rng(step).permutation(BATCH):
                    texts = {"input": columns["prompts"][at], "output": columns["completions"][at]}
                    file.write(json.dumps(texts | {"score": columns["rewards"][at], "step": step}) + "\n")
            # Through a message, since ingest meets new strings, whose hashes Python has not yet kept.
            batch = Rollouts(prompts=columns["prompts"], completions=columns["completions"])
            texts = batch.prompts[:], batch.completions[:]
            start = time.thread_time()
            count_signs(*texts, columns["rewards"], columns["parts"])
            signs_seconds += time.thread_time() - start
        run.flush(600)
        share = signs_seconds / (cpu_seconds(sidecar.process.pid) - began)
    for name in ("rollouts.parquet", "rollouts.jsonl"):
        export = ["log", "export", "rollouts", "--data", folder / "data", "--output", folder / name]
        subprocess.run([*HOLDLIGHT, *map(str, export)], check=True)
    return share


def measure(folder: Path, rollouts: int) -> None:
    if not (note := folder / "share").exists():
        note.write_text(str(build(folder, rollouts)))
    heading(f"`why` on {rollouts:,} rollouts")
    share = float(note.read_text())
    row("Counting the warnings' signs", f"{share:.1%} of ingest's CPU time", target="10%", met=share < 0.1)
    for name, words in {
        "a log": ["large", "--data", folder / "data"],
        "Parquet": [folder / "rollouts.parquet"],
        "JSON Lines": [folder / "rollouts.jsonl"],
        "verl's dumps": [folder / "verl"],
    }.items():
        began = time.perf_counter()
        process = subprocess.Popen([*HOLDLIGHT, "why", *map(str, words), "--json"], stdout=subprocess.PIPE)
        first = json.loads(process.stdout.read())["findings"][0]
        usage, wall = os.wait4(process.pid, 0)[2], time.perf_counter() - began
        assert "double-checked" in first["text"], first["text"]
        cpu, late = usage.ru_utime + usage.ru_stime, first["since_step"] - rollouts // BATCH // 2
        figures = f"{wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB; onset {late:+} steps"
        row(f"From {name}", figures, target="5 s", met=wall < 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rollouts", type=int, default=2**20)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure((args.keep or Path(scratch)).resolve(), args.rollouts)


if __name__ == "__main__":
    main()
