"""How long a TRL training waits for one evaluation on 128 cases: in its own loop, and with the callback.

    python benchmarks/time_lost.py

Holdlight's figure is all that the trainer's thread spends in the callback from one checkpoint to the next:
each step's rollouts, stop check and log, and the announcement. The save is not counted. An engine that shares
the trainer's processor slows it besides, which this does not measure.
"""

import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOTrainer

import workloads
from harness import heading, progress, row, seconds, serve
from holdlight.integrations.transformers import HoldlightCallback
from holdlight_trainer import sums
from trainer_step import WORKLOADS, trl_config

STEPS, CASES, TARGET = 4, 128, 0.01
WRAPPED_BY_THE_CALLBACK = ("log", "_calculate_rewards")


class Stopwatch:
    total = 0.0

    def count(self, owner: object, names: tuple[str, ...], sign: int) -> None:
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name), sign))

    def _timed(self, method, sign):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = method(*args, **kwargs)
            self.total += sign * (time.perf_counter() - began)
            return result

        return call


def main(folder: Path) -> None:
    rows = workloads.read_rows(workloads.write_sums(folder / "sums.jsonl", 2 * CASES))
    frozen = workloads.write_rows(folder / "frozen.jsonl", rows[:CASES])
    config = trl_config(
        WORKLOADS["short"],
        folder / "out",
        "cpu",
        max_steps=STEPS,
        save_strategy="steps",
        save_steps=STEPS,
        save_only_model=True,
        num_generations_eval=1,
        per_device_eval_batch_size=64,
    )
    training, held_out = Dataset.from_list(rows[CASES:]), Dataset.from_list(rows[:CASES])
    trainer = GRPOTrainer(workloads.MODEL, sums.correct, config, training, held_out)
    trainer.remove_callback(PrinterCallback)
    progress("TRL's own evaluation")
    in_loop = seconds(trainer.evaluate)

    flags = ["--model", workloads.MODEL, "--frozen", frozen, "--grader", "numeric"]
    with serve(folder, *flags, "--max-tokens", sums.MAX_NEW_TOKENS) as sidecar:
        sidecar.wait_to_say("engine ready")
        progress("training with the callback")
        watch = Stopwatch()
        watch.count(trainer, WRAPPED_BY_THE_CALLBACK, -1)
        callback = HoldlightCallback(trainer, sidecar.address, run="benchmark")
        watch.count(trainer, WRAPPED_BY_THE_CALLBACK, +1)
        watch.count(callback, ("on_step_end", "on_save"), +1)
        trainer.add_callback(callback)
        trainer.train()
    heading("Training time lost to evaluation")
    share = watch.total / in_loop
    what = f"one evaluation of {CASES} cases, every {STEPS} steps"
    row(
        what,
        f"{watch.total * 1e3:.1f} ms",
        f"TRL {in_loop:.1f} s",
        f"{share:.2%}",
        "under 1%",
        share < TARGET,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
