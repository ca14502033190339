"""A checkpoint callback for verl's v1 trainer, which also sends the files of `trainer.rollout_data_dir`.

verl shows a callback the trainer only at a save, and lets its exceptions end the job. So a thread
watches the files from the start, and nothing after the constructor raises.
"""

import atexit
import logging
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

import holdlight
from holdlight.integrations import layouts
from holdlight.integrations.dashboards import READ_STEP, UnplottedReads, latest_figures
from holdlight.integrations.reporting import (
    announce,
    announce_failure,
    method_config,
    note_run,
    resuming,
)
from holdlight.integrations.rollout_files import read_batches, step_of

POLL_SECONDS = 2.0
UNSEEN = "verl's driver cannot see this save; put trainer.default_local_dir on a disk that all nodes share"
# Settings for logging, saving, validating and launching, in which the seeds of one method may differ.
_NOT_THE_METHOD = re.compile(
    r"^(trainer\.(?!total_|critic_warmup)|ray_kwargs|transfer_queue|skip)"
    r"|profiler|\.(checkpoint|trace|prometheus)\.|\.val_|_target_$"
)

log = logging.getLogger("holdlight")


class HoldlightCallback(CheckpointCallback):  # type: ignore[misc]
    """The callback that verl loads. Keys under `trainer.holdlight` go to `connect`, except `stop_on_hold`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        options = dict(config.trainer.get("holdlight") or {})
        self._stop_on_hold = bool(options.pop("stop_on_hold", False))
        options["config"] = method_config(
            OmegaConf.to_container(config), without=_NOT_THE_METHOD, given=options.get("config")
        )
        adapter = config.actor_rollout_ref.model.get("lora_adapter_path")
        steps, every = config.trainer.get("total_training_steps"), config.trainer.save_freq
        defaults = {
            "group": _method(config),
            "reads": math.ceil(steps / every) if steps and every > 0 else None,
            "start": adapter or None,
            "run": str(config.trainer.experiment_name),
            "seed": config.data.get("seed"),
            "model": os.path.expanduser(config.actor_rollout_ref.model.path),
        }
        self.run = holdlight.connect(**defaults | _resumed(config.trainer) | options)
        _warn_of_settings(config)
        self._rollouts = _RolloutFolder(config.trainer.get("rollout_data_dir"))
        self._unfinished: Path | None = None
        self._unplotted = UnplottedReads(self.run)
        self._attached = False
        self._sending, self._ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, name="holdlight-verl", daemon=True).start()
        atexit.register(self.close)

    def on_save(
        self, trainer: Any, global_step: int, checkpoint_dir: str, async_save: bool = False, **_: Any
    ) -> None:
        with _harmless():
            note_run(self.run, Path(checkpoint_dir))
            self._send(saved=True)
            self._unfinished = Path(checkpoint_dir)
            self._send(saved=not async_save)
        with _harmless():
            if not self._attached:
                self._attached = True
                self._attach(trainer)

    def close(self) -> None:
        """Send what is left, and end the run."""
        if self._ended.is_set():
            return
        self._ended.set()
        atexit.unregister(self.close)
        with _harmless():
            self._send(saved=True)
        with _harmless():
            self.run.close()

    def _attach(self, trainer: Any) -> None:
        """The logger is the one thing that verl calls at every step, and at the end."""
        report, finish = trainer.logger.log, trainer.logger.finish

        wandb = {name: each for name, each in trainer.logger.logger.items() if name.endswith("wandb")}
        others = [name for name in trainer.logger.logger if name not in wandb]

        def plot_a_read() -> dict[str, float]:
            """W&B takes no earlier step, so the result goes into its next row, on an axis of its own."""
            if not (read := self._unplotted.take()):
                return {}
            step, figures = read
            report(figures, step, backend=others)
            for logger, name in product(wandb.values(), figures):
                logger.define_metric(name, step_metric=READ_STEP)
            return figures | {READ_STEP: step}

        def report_with_verdict(data: dict[str, Any], step: int, backend: Any = None) -> None:
            row: dict[str, float] = {}
            with _harmless():
                data = data | latest_figures(self.run.verdict)
                if self.run.should_stop() and self._stop_on_hold:
                    trainer.total_training_steps = trainer.global_steps
                if backend is None:
                    row = plot_a_read()
            report(data, step, backend=others if row else backend)
            if row:
                report(data | row, step, backend=list(wandb))

        def close_and_finish(*args: Any, **kwargs: Any) -> None:
            self.close()
            with _harmless():
                for place, row in enumerate(iter(plot_a_read, {}), trainer.global_steps + 1):
                    report(row, place, backend=list(wandb))
            finish(*args, **kwargs)

        trainer.logger.log, trainer.logger.finish = report_with_verdict, close_and_finish

    def _watch(self) -> None:
        while not self._ended.wait(POLL_SECONDS):
            with _harmless():
                self._send(saved=False)

    def _send(self, *, saved: bool) -> None:
        """`saved` is verl's word that the last save is over. Without it, the files have to say so."""
        with self._sending:
            with _harmless():
                self._rollouts.send(self.run)
            checkpoint = layouts.recognise(self._unfinished) if self._unfinished else None
            if self._unfinished and saved and not checkpoint:
                folder, self._unfinished = self._unfinished, None
                announce_failure(self.run, _step_of(folder), folder, UNSEEN)
            if checkpoint and (saved or checkpoint.is_complete()):
                self._unfinished = None
                # Under `actor`, so that verl's rotation removes it.
                announce(self.run, checkpoint, scratch=checkpoint.folder / "actor/holdlight_adapter")


class _RolloutFolder:
    """The folder of verl's rollout dumps. Files from an earlier launch count once they are written again."""

    def __init__(self, folder: str | None) -> None:
        self._folder = Path(folder).absolute() if folder else None
        self._stamps = dict(self._files())
        self._sent: dict[Path, int] = {}

    def send(self, run: holdlight.Run) -> None:
        for file, stamp in sorted(self._files(), key=lambda each: each[1]):
            if self._stamps.get(file) != stamp and (step := step_of(file)) is not None:
                self._stamps[file] = stamp
                for batch in read_batches(file, self._sent.get(file, 0)):
                    if batch.columns:
                        run.rollouts(step, **batch.columns)
                    self._sent[file] = batch.end

    def _files(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        for file in self._folder.glob("*.jsonl") if self._folder else ():
            with suppress(OSError):
                status = file.stat()
                yield file, (status.st_mtime_ns, status.st_size)


def _resumed(settings: Any) -> dict[str, Any]:
    """From the checkpoint that verl is about to load."""
    found = None
    if settings.resume_mode == "auto":
        found = find_latest_ckpt_path(os.path.abspath(settings.default_local_dir))
    elif settings.resume_mode == "resume_path":
        found = settings.resume_from_path
    if not found:
        return {}
    folder = Path(found)
    # Training on from another experiment's checkpoint must not abandon that experiment's later steps.
    return resuming(Path(settings.default_local_dir, folder.name), _step_of(folder))


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("_")[2])


def _method(config: Any) -> str:
    """A name such as "grpo", or "grpo-gspo" where the policy loss is not the usual one."""
    loss = OmegaConf.select(config, "actor_rollout_ref.actor.policy_loss.loss_mode", default="vanilla")
    estimator = str(config.algorithm.adv_estimator)
    return estimator if loss == "vanilla" else f"{estimator}-{loss}"


def _warn_of_settings(config: Any) -> None:
    """Now, and not hours later at the first save."""
    actor = config.actor_rollout_ref.actor
    if config.trainer.save_freq <= 0:
        log.warning("holdlight: only saved checkpoints are read: set trainer.save_freq")
    # Megatron can save `model` in that format too.
    if "hf_model" not in actor.checkpoint.save_contents and actor.get("strategy") != "megatron":
        log.warning("holdlight: checkpoints will have no Hugging Face weights: %s", layouts.VERL.advice)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("holdlight: the verl callback failed; training goes on")
