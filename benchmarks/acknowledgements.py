"""How long one run's rollouts wait for their acknowledgement while the sidecar does heavy work for another.

python benchmarks/acknowledgements.py [--reads 2000] [--checkpoint-gb 1]
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import holdlight
from harness import HOLDLIGHT, heading, progress, row, seconds, serve

CASES, ROLLOUTS, TARGET_MS = 500, 64, 150
RANDOM = np.random.default_rng(0)
CHANCES = RANDOM.random(CASES)
WORDS = np.array([f"word{number}" for number in range(2000)])


def log_rollouts(run: holdlight.Run, step: int) -> None:
    texts = [" ".join(words) for words in RANDOM.choice(WORDS, (ROLLOUTS, 100))]
    prompts = [f"Question {step}.{number // 8}" for number in range(ROLLOUTS)]
    run.rollouts(step, prompts=prompts, completions=texts, rewards=RANDOM.random(ROLLOUTS))


def submit(run: holdlight.Run, step: int) -> None:
    run.scores(step, case_ids=range(CASES), scores=RANDOM.random(CASES) < CHANCES)


def measure(what: str, bystander: holdlight.Run, work: Callable[[], object]) -> None:
    waits = []
    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(seconds, work)
        while not busy.done():
            log_rollouts(bystander, len(waits))
            waits.append(1000 * seconds(bystander.flush))
            time.sleep(0.005)
    p99 = np.percentile(waits, 99)
    measured = f"median {np.median(waits):.0f} ms, p99 {p99:.0f} ms, of {len(waits):,}"
    row(f"{what} ({busy.result():.1f} s)", measured, target=f"{TARGET_MS} ms", met=p99 < TARGET_MS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reads", type=int, default=2000)
    parser.add_argument("--checkpoint-gb", type=float, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        progress(f"a run of {args.reads:,} reads")
        with serve(folder) as sidecar, holdlight.connect(sidecar.address, run="long") as long:
            for step in range(args.reads):
                log_rollouts(long, step)
                submit(long, step)
            long.flush(None)
        (folder / "saved").mkdir()
        weights = {"weight": np.ones(int(args.checkpoint_gb * 2**28), np.float32)}
        save_file(weights, folder / "saved/model.safetensors")
        heading("Acknowledgements beside heavy work")
        with (
            serve(folder) as sidecar,
            holdlight.connect(sidecar.address, run="bystander") as bystander,
            holdlight.connect(sidecar.address, run="long", resume=long.id, resume_step=args.reads) as long,
        ):
            bystander.flush()
            long.flush()

            def rebuild() -> None:
                submit(long, args.reads + 1)
                long.wait(args.reads + 1)

            def copy() -> None:
                long.checkpoint(args.reads + 2, folder / "saved")
                long.flush()
                while any(
                    each.stat().st_nlink > 1 for each in sidecar.data.glob("checkpoints/*/model.safetensors")
                ):
                    time.sleep(0.02)

            def resume() -> None:
                with holdlight.connect(
                    sidecar.address, run="long", resume=long.id, resume_step=args.reads - 10
                ) as resumed:
                    submit(resumed, args.reads - 9)
                    resumed.wait(args.reads - 9)

            why = [*HOLDLIGHT, "why", "long", "--data", sidecar.data]
            measure(f"{args.reads:,} reads are replayed", bystander, rebuild)
            measure(f"{args.checkpoint_gb:g} GiB of weights are copied", bystander, copy)
            measure(f"{args.reads:,} reads are replayed after a resume", bystander, resume)
            measure("`why` runs", bystander, lambda: subprocess.run(why, capture_output=True, check=True))


if __name__ == "__main__":
    main()
