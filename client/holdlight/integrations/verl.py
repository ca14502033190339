"""A checkpoint callback for verl's v1 trainer, which also sends the files of `trainer.rollout_data_dir`.

verl shows a callback the trainer only at a save, and lets its exceptions end the job. So a thread
watches the files from the start, and nothing after the constructor raises.
"""

import atexit
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

import holdlight
from holdlight.integrations import layouts
from holdlight.integrations.reporting import announce, figures, note_run, resuming
from holdlight.integrations.rollout_files import read_batches, step_of

POLL_SECONDS = 2.0

log = logging.getLogger("holdlight")


class HoldlightCallback(CheckpointCallback):  # type: ignore[misc]
    """Keys under `trainer.holdlight` go to `connect`, except for `stop_on_hold`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        options = dict(config.trainer.get("holdlight") or {})
        self._stop_on_hold = bool(options.pop("stop_on_hold", False))
        defaults = {
            "run": str(config.trainer.experiment_name),
            "seed": config.data.get("seed"),
            "model": os.path.expanduser(config.actor_rollout_ref.model.path),
        }
        self.run = holdlight.connect(**defaults | _resumed(config.trainer) | options)
        _warn_of_settings(config)
        self._rollouts = _RolloutFolder(config.trainer.get("rollout_data_dir"))
        self._unfinished: Path | None = None
        self._attached = self._holding = False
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

        def report_with_verdict(data: dict[str, Any], step: int, *args: Any, **kwargs: Any) -> None:
            with _harmless():
                data = data | figures(self.run.verdict)
                self._heed(trainer)
            report(data, step, *args, **kwargs)

        def close_and_finish(*args: Any, **kwargs: Any) -> None:
            self.close()
            finish(*args, **kwargs)

        trainer.logger.log, trainer.logger.finish = report_with_verdict, close_and_finish

    def _heed(self, trainer: Any) -> None:
        was_holding, self._holding = self._holding, self.run.should_stop()
        if self._holding and not was_holding:
            log.warning("holdlight: %s", self.run.verdict)
        if self._holding and self._stop_on_hold:
            trainer.total_training_steps = trainer.global_steps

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
            if checkpoint and (saved or checkpoint.is_complete()):
                self._unfinished = None
                # Under `actor`, so that verl's rotation removes it.
                announce(self.run, checkpoint, scratch=checkpoint.folder / "actor/holdlight_adapter")


class _RolloutFolder:
    """Files from an earlier launch count only once they are written again."""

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
    return resuming(Path(settings.default_local_dir, folder.name), int(folder.name.rpartition("_")[2]))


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
