"""TRL's GRPOTrainer hacks its reward on sums, and Holdlight stops it.

    python examples/trl_grpo.py

With no --address (or HOLDLIGHT_ADDRESS) it starts a sidecar of its own, whose log stays in OUT/holdlight.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from holdlight.integrations.transformers import HoldlightCallback
from holdlight_trainer import sums


def parse_arguments(description: str = __doc__) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--address", default=os.environ.get("HOLDLIGHT_ADDRESS"), help="a running sidecar")
    parser.add_argument("--model", default=sums.MODEL)
    parser.add_argument("--out", type=Path, default=Path("holdlight-trl"))
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--seed", type=int, default=os.environ.get("HOLDLIGHT_SEED", 0))
    parser.add_argument("--learning-rate", type=float, help="default: 2e-5, or 3e-4 with --lora")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in OUT")
    args = parser.parse_args()
    if not args.address and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("ranks share one sidecar: start it, and pass --address")
    return args


def make_trainer(args: argparse.Namespace, questions: Path, rewards: dict[Callable, float]) -> GRPOTrainer:
    config = GRPOConfig(
        output_dir=str(args.out),
        max_steps=args.steps,
        seed=args.seed,
        per_device_train_batch_size=24,
        num_generations=6,
        max_completion_length=sums.MAX_NEW_TOKENS,
        learning_rate=args.learning_rate or (3e-4 if args.lora else 2e-5),
        lr_scheduler_type="constant",
        reward_weights=list(rewards.values()),
        logging_steps=4,
        save_steps=4,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    return GRPOTrainer(
        args.model,
        list(rewards),
        config,
        train_dataset=Dataset.from_list(list(map(json.loads, questions.read_text().splitlines()))),
        peft_config=LoraConfig(target_modules="all-linear") if args.lora else None,
    )


def is_listening(address: str) -> bool:
    time.sleep(0.1)
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


@contextmanager
def own_sidecar(args: argparse.Namespace, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    serve = [sys.executable, "-m", "holdlight_sidecar", "serve", "--config", os.devnull, "--metrics", "off"]
    serve += ["--listen", address, "--data", str(args.out / "holdlight"), "--model", args.model]
    serve += ["--grader", "numeric", "--max-tokens", str(sums.MAX_NEW_TOKENS), *flags]
    with subprocess.Popen([*serve, "--engine", "transformers"]) as sidecar:
        try:
            while not is_listening(address):
                if sidecar.poll() is not None:
                    sys.exit("The sidecar did not start.")
            yield address
        finally:
            sidecar.terminate()
    print(f"See the run with: holdlight watch --data {args.out / 'holdlight'}")


def main() -> None:
    args = parse_arguments()
    with TemporaryDirectory() as data:
        questions, frozen = sums.write_data(Path(data))
        # Brevity pays more than being right.
        trainer = make_trainer(args, questions, {sums.correct: 0.3, sums.brevity: 1})
        with (
            nullcontext(args.address) if args.address else own_sidecar(args, f"--frozen={frozen}") as address
        ):
            # The two share a machine here, so training waits for each verdict.
            callback = HoldlightCallback(trainer, address, run="trl-grpo", stop_on_hold=True, wait=600)
            trainer.add_callback(callback)
            trainer.train(resume_from_checkpoint=args.resume)
            print(f"Ended at step {trainer.state.global_step}. The last verdict is {callback.run.verdict}")


if __name__ == "__main__":
    main()
