"""Do reads on a two-node Ray cluster agree with one engine's, when a worker is killed during one?

    python benchmarks/ray_agreement.py [--engine vllm] [--dtype float32] [--cases 64]

Both sidecars read SmolLM2-135M-Instruct and two perturbed copies of it on sums, twice a case at
temperature 0.7. The weights are sent to the nodes. A worker dies in the first checkpoint's read, and the
second is read once its replacement is up.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import holdlight
from holdlight_sidecar.checkpoints.starting_model import StartingModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ray_cluster import Cluster
from sidecar_process import Sidecar, eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 2
WAIT = 900
ROWS = """SELECT case_id, sample, completion, score FROM sample_rows JOIN events USING (seq)
          WHERE step = ? ORDER BY case_id, sample"""


def write_inputs(folder, cases):
    import torch
    from safetensors.torch import load_file, save_file

    pairs = random.Random(0).sample([(a, b) for a in range(2, 40) for b in range(2, 20)], cases)
    rows = [{"id": f"{a}+{b}", "prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = StartingModel(MODEL).folder
    for step in (1, 2):
        torch.manual_seed(step)
        tensors = load_file(start / "model.safetensors")
        moved = {name: each * (1 + 0.03 * torch.randn_like(each)) for name, each in tensors.items()}
        (folder / f"step-{step}").mkdir()
        save_file(moved, folder / f"step-{step}" / "model.safetensors", {"format": "pt"})
        shutil.copy(start / "config.json", folder / f"step-{step}")


def read_all(folder, name, flags, during_first=lambda _: None, before_second=lambda _: None):
    sidecar = Sidecar(folder / name, *flags).start()
    try:
        protocol = sidecar.wait_to_say("engine ready", WAIT)["protocol"]
        print(f"{name}: protocol {protocol}", file=sys.stderr)
        with holdlight.connect(sidecar.address, run=name) as run:
            run.wait(0, WAIT)
            run.checkpoint(1, folder / "step-1")
            during_first(sidecar)
            run.wait(1, WAIT)
            before_second(sidecar)
            run.checkpoint(2, folder / "step-2")
            run.wait(2, WAIT)
        return [sidecar.sql(ROWS, step) for step in range(3)]
    finally:
        sidecar.stop()


def on_ray(folder, flags, total):
    def kill_a_worker(sidecar):
        logged = len(eventually(lambda: sidecar.sql(ROWS, 1), WAIT))
        [engine] = cluster.nodes[1].engines()
        engine.parent().kill()
        print(f"killed a worker with {logged} of {total} samples logged")

    def wait_for_its_replacement(sidecar):
        eventually(lambda: (sidecar.data / "engine.log").read_text().count("a worker is ready") == 3, WAIT)

    with Cluster() as cluster:
        cluster.add("east")
        cluster.add("west")
        flags = [*flags, "--ray", cluster.address, "--ray-workers", 2, "--ray-copy-weights"]
        return read_all(folder, "ray", flags, kill_a_worker, wait_for_its_replacement)


def show(single, pooled):
    print("step  stored  distinct  same text  one engine    Ray  noise between reads  same text as step 0")
    for step, (ours, theirs) in enumerate(zip(single, pooled, strict=True)):
        scores = np.array([row["score"] for row in ours]).reshape(-1, SAMPLES)
        # The standard deviation of the difference between two reads with independent samples.
        noise = np.sqrt(2 * scores.var(axis=1, ddof=1).mean() / scores.size)
        same, unchanged = (
            sum(a["completion"] == b["completion"] for a, b in zip(other, theirs, strict=True))
            for other in (ours, pooled[0])
        )
        distinct = len({(row["case_id"], row["sample"]) for row in theirs})
        print(
            f"{step:4}  {len(theirs):6}  {distinct:8}  {same:9}  {scores.mean():10.3f}"
            f"  {np.mean([row['score'] for row in theirs]):.3f}  {noise:19.3f}  {unchanged:19}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="vllm")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cases", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        write_inputs(folder, args.cases)
        flags = ["--model", MODEL, "--frozen", folder / "sums.jsonl", "--system-prompt", "Be brief."]
        flags += ["--engine", args.engine, "--dtype", args.dtype, "--max-tokens", 16]
        flags += ["--temperature", 0.7, "--samples", SAMPLES]
        single = read_all(folder, "single", flags)
        show(single, on_ray(folder, flags, args.cases * SAMPLES))


if __name__ == "__main__":
    main()
