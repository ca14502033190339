"""Time per step of the reference trainer and of TRL's GRPOTrainer: same model, batch, reward and optimizer.

    python benchmarks/trainer_step.py [--steps 6] [--seeds 0 1 2] [--workloads short long]
    python benchmarks/trainer_step.py --device cuda --random-weights --workloads wide wide-long

Each trainer runs in a process of its own and is timed from outside, from one step's report to the next,
so the first step is warm-up. TRL gets its fastest settings (no gradient checkpointing, float32 on a CPU)
and the same huge pages and attention kernels.
They draw different samples, so compare the reward curves over several seeds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import workloads
from harness import NO_TELEMETRY, heading, progress, row
from holdlight_trainer import sums

TARGET = 1.5


@dataclass(frozen=True)
class Workload:
    prompts: int
    group: int
    new_tokens: int
    worked_examples: int


WORKLOADS = {
    "short": Workload(4, 6, 14, 0),
    "long": Workload(4, 6, 14, 12),
    "wide": Workload(8, 8, 128, 0),
    "wide-long": Workload(8, 8, 128, 60),
}


def trl_config(work: Workload, folder: Path, device: str, **options: object) -> object:
    from trl import GRPOConfig

    fastest = {
        "output_dir": str(folder),
        "per_device_train_batch_size": work.prompts * work.group,
        "num_generations": work.group,
        "max_completion_length": work.new_tokens,
        "lr_scheduler_type": "constant",
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": device == "cpu",
        "bf16": device != "cpu",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOConfig(**fastest | options)


def run_trl(job: dict) -> None:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOTrainer

    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                print(json.dumps({"event": "step", "reward": logs["reward"]}), flush=True)

    torch.backends.cuda.enable_cudnn_sdp(False)
    config = trl_config(
        WORKLOADS[job["workload"]],
        Path(job["out"]),
        job["device"],
        max_steps=job["steps"],
        seed=job["seed"],
        learning_rate=job["learning_rate"],
    )
    reward = workloads.vowel_share if job["random_weights"] else sums.correct
    rows = Dataset.from_list(workloads.read_rows(job["data"]))
    GRPOTrainer(job["model"], reward, config, rows, callbacks=[Report()]).train()


def our_command(job: dict) -> list[str]:
    work = WORKLOADS[job["workload"]]
    flags = {name: job[name] for name in ("model", "data", "out", "steps", "seed", "device", "learning_rate")}
    flags |= {
        "reward": f"{workloads.__file__}:vowel_share"
        if job["random_weights"]
        else f"{sums.__name__}:correct",
        "dtype": "float32" if job["device"] == "cpu" else "bfloat16",
        "prompts_per_step": work.prompts,
        "group_size": work.group,
        "micro_batch": work.prompts * work.group,
        "max_new_tokens": work.new_tokens,
        "save_every": job["steps"],
        "sidecar": "127.0.0.1:0",
    }
    pairs = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return ["-m", "holdlight_trainer", "--json", "--no-save-optimizer", *pairs]


def measure(trainer: str, job: dict) -> tuple[float, list[float]]:
    """Mean seconds per step, and each step's reward."""
    progress(f"{trainer}, {job['workload']}, seed {job['seed']}")
    with tempfile.TemporaryDirectory() as folder:
        examples = WORKLOADS[job["workload"]].worked_examples
        data = workloads.write_sums(Path(folder, "train.jsonl"), 512, examples)
        job = job | {"data": str(data), "out": f"{folder}/out"}
        command = [__file__, "--trl-job", json.dumps(job)] if trainer == "TRL" else our_command(job)
        environment = os.environ | NO_TELEMETRY | {"THP_MEM_ALLOC_ENABLE": "1", "XDG_STATE_HOME": folder}
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, env=environment) as child:
            lines = [(time.perf_counter(), line) for line in child.stdout if b'"event": "step"' in line]
        if child.returncode:
            raise SystemExit(f"{trainer} exited with {child.returncode}")
    return (lines[-1][0] - lines[0][0]) / (len(lines) - 1), [json.loads(line)["reward"] for _, line in lines]


def side_by_side(job: dict, seeds: list[int]) -> None:
    pairs = [[measure(trainer, job | {"seed": seed}) for trainer in ("Holdlight", "TRL")] for seed in seeds]
    per_step, curves = [], []
    for runs in zip(*pairs, strict=True):
        per_step.append(mean(step_seconds for step_seconds, _ in runs))
        rewards = [mean(step) for step in zip(*(curve for _, curve in runs), strict=True)]
        third = max(1, len(rewards) // 3)
        curves.append(f"reward {mean(rewards[:third]):.2f} to {mean(rewards[-third:]):.2f}")
    (ours, theirs), work = per_step, WORKLOADS[job["workload"]]
    row(
        f"{job['workload']}: {work.prompts} × {work.group} completions of up to {work.new_tokens} tokens",
        f"{ours:.2f} s, {curves[0]}",
        f"TRL {theirs:.2f} s, {curves[1]}",
        f"{theirs / ours:.2f}× faster",
        f"{TARGET}×",
        theirs / ours >= TARGET,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--random-weights", action="store_true", help="take only its shape and tokenizer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "long"])
    parser.add_argument("--trl-job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2: the first is warm-up")
    if args.trl_job:
        return run_trl(args.trl_job)
    heading(f"Reference trainer, time per step on {args.device}")
    with tempfile.TemporaryDirectory() as folder:
        if args.random_weights:
            args.model = workloads.save_with_random_weights(args.model, Path(folder))
        for workload in args.workloads:
            side_by_side(vars(args) | {"workload": workload}, args.seeds)
    return None


if __name__ == "__main__":
    main()
