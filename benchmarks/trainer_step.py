"""Time per step of the reference trainer and of TRL's GRPOTrainer: same model, batch, reward and optimizer.

    python benchmarks/trainer_step.py [--steps 8] [--seeds 0 1 2] [--workloads short long]

Each trainer runs in a process of its own and is timed from outside, from one step's report to the next,
so the first step is warm-up. TRL gets its fastest settings for a CPU (float32, no gradient checkpointing)
and the same huge pages. They draw different samples, so compare the reward curves over several seeds.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from holdlight_trainer import sums

PROMPTS, GROUP, LEARNING_RATE = 4, 6, 1e-5
WORKED_EXAMPLES = {"short": 0, "long": 16}  # In the system prompt.


def write_workload(folder: Path, workload: str) -> Path:
    path, _ = sums.write_data(folder)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    examples = "".join(f"\n{40 + n} + {n} = {40 + 2 * n}" for n in range(WORKED_EXAMPLES[workload]))
    for row in rows:
        row["prompt"][0]["content"] += examples
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def run_trl(data: str, model: str, steps: int, seed: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                event = {"event": "step", "reward": logs["reward"], "length": logs["completions/mean_length"]}
                print(json.dumps(event), flush=True)

    config = GRPOConfig(
        output_dir=str(Path(data).parent / "trl"),
        max_steps=steps,
        seed=seed,
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=sums.MAX_NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    GRPOTrainer(model, sums.correct, config, rows, callbacks=[Report()]).train()


def measure(trainer: str, workload: str, model: str, steps: int, seed: int) -> tuple[float, list[dict]]:
    """Mean seconds per step, and the steps' reports."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        data = write_workload(Path(folder), workload)
        command = ["--model", model, "--steps", str(steps)]
        if trainer == "trl":
            command = [__file__, *command, "--seeds", str(seed), "--trl-on", str(data)]
        else:
            flags = (
                f"--json --seed {seed} --reward holdlight_trainer.sums:correct --device cpu --dtype float32 "
                f"--prompts-per-step {PROMPTS} --group-size {GROUP} --micro-batch {PROMPTS * GROUP} "
                f"--max-new-tokens {sums.MAX_NEW_TOKENS} --learning-rate {LEARNING_RATE} "
                f"--save-every {steps} --no-save-optimizer --sidecar 127.0.0.1:{nobody.getsockname()[1]}"
            )
            paths = ["--data", str(data), "--out", f"{folder}/out"]
            command = ["-m", "holdlight_trainer", *command, *flags.split(), *paths]
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = os.environ | quiet | {"THP_MEM_ALLOC_ENABLE": "1", "XDG_STATE_HOME": folder}
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, env=environment) as child:
            lines = [(time.perf_counter(), line) for line in child.stdout if b'"event": "step"' in line]
        if child.returncode:
            raise SystemExit(f"{trainer} exited with {child.returncode}")
    return (lines[-1][0] - lines[0][0]) / (steps - 1), [json.loads(line) for _, line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=sums.MODEL)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKED_EXAMPLES, default=list(WORKED_EXAMPLES))
    parser.add_argument("--trl-on", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2: the first is warm-up")
    if args.trl_on:
        run_trl(args.trl_on, args.model, args.steps, args.seeds[0])
        return
    for workload in args.workloads:
        seconds = {}
        for trainer in ("holdlight", "trl"):
            print(f"timing {trainer} on {workload} prompts", file=sys.stderr)
            runs = [measure(trainer, workload, args.model, args.steps, seed) for seed in args.seeds]
            seconds[trainer] = mean(per_step for per_step, _ in runs)
            by_step = list(zip(*(reports for _, reports in runs), strict=True))
            curve = " ".join(f"{mean(report['reward'] for report in step):.2f}" for step in by_step)
            length = mean(report["length"] for step in by_step for report in step)
            print(
                f"{workload:6}{trainer:10}{seconds[trainer]:7.2f} s/step  {length:.1f} tokens  reward {curve}"
            )
        print(f"{workload:6}{seconds['trl'] / seconds['holdlight']:.2f} times faster than TRL")


if __name__ == "__main__":
    main()
